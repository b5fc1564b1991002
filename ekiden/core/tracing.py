"""OpenTelemetry traces and request ids, in every service. A span's parent is always passed, and never global."""

import asyncio
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ekiden.core.errors import EkidenError, StartupError
from ekiden.protos.internal_pb2 import Trace

if TYPE_CHECKING:
    from opentelemetry import trace as otel
    from opentelemetry.sdk.trace import TracerProvider

log = logging.getLogger(__name__)

Value = str | int | float | bool


def read_trace(headers: Mapping[str, str]) -> Trace:
    """Continue a client's trace from its headers, and keep its request id if that is fit for a log."""
    given, parent, state = (headers.get(name, "") for name in ("x-request-id", "traceparent", "tracestate"))
    id_ = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else f"req_{secrets.token_hex(12)}"
    return Trace(request_id=id_, traceparent=parent[:128], tracestate=state[:512])


def about(trace: Trace) -> dict[str, str]:
    """Return the request id and the trace id, as the `extra` of a log record."""
    found = re.match(r"\w\w-([\da-f]{32})-", trace.traceparent)
    return {"request_id": trace.request_id} | ({"trace_id": found[1]} if found else {})


class Span:
    def __init__(self, trace: Trace, exported: "otel.Span | None" = None) -> None:
        self.trace = trace  # The parent for its child spans.
        self.attributes: dict[str, Value] = {}
        self._exported = exported

    def note(self, event: str, **attributes: Value) -> None:
        """Add an event to the span."""
        if self._exported:
            self._exported.add_event(event, attributes)


class Tracer:
    """Makes spans, and exports them over OTLP if OpenTelemetry's variables name an endpoint.

    A span is also a line of the debug log.
    """

    def __init__(self, role: str, instance: str) -> None:
        self._provider = _open_provider(f"ekiden-{role}", instance) if _otlp_setting("ENDPOINT") else None
        self._tracer = self._provider.get_tracer("ekiden") if self._provider else None

    def flush(self) -> None:
        if self._provider:
            self._provider.force_flush()

    @contextmanager
    def span(self, name: str, parent: Trace) -> Iterator[Span]:
        span, started = self._start(name, parent), time.monotonic()
        try:
            yield span
        except asyncio.CancelledError:
            span.attributes.setdefault("end", "cancelled")
            raise
        except Exception as error:  # Its message may quote a prompt.
            span.attributes["error.type"] = type(error).__name__
            span.attributes.setdefault("end", "refused" if isinstance(error, EkidenError) else "failed")
            raise
        finally:
            if log.isEnabledFor(logging.DEBUG):
                seconds = time.monotonic() - started
                log.debug("%s took %.3f s: %s", name, seconds, span.attributes, extra=about(span.trace))
            if exported := span._exported:
                _end(exported, span.attributes)

    def _start(self, name: str, parent: Trace) -> Span:
        if not self._tracer:
            return Span(parent)
        from opentelemetry import context, trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator, carrier = TraceContextTextMapPropagator(), dict[str, str]()
        parent_context = propagator.extract(
            {"traceparent": parent.traceparent, "tracestate": parent.tracestate}, context.Context()
        )
        exported = self._tracer.start_span(
            name, parent_context, trace.SpanKind.SERVER, {"request_id": parent.request_id}
        )
        propagator.inject(carrier, trace.set_span_in_context(exported, parent_context))
        return Span(Trace(request_id=parent.request_id, **carrier), exported)


def _end(span: "otel.Span", attributes: Mapping[str, Value]) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attributes(attributes)
    if "error.type" in attributes:
        span.set_status(StatusCode.ERROR)
    span.end()


def _otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _open_provider(service: str, instance: str) -> "TracerProvider":
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if (protocol := _otlp_setting("PROTOCOL").strip() or "grpc") not in ("grpc", "http/protobuf"):
        raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol}, and must be grpc or http/protobuf")
    provider = TracerProvider(resource=Resource.create({"service.name": service, "service.instance.id": instance}))
    provider.add_span_processor(BatchSpanProcessor(OverGrpc() if protocol == "grpc" else OverHttp()))
    return provider
