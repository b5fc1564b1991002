"""A cluster of every role behind a key, which logs JSON and sends its spans to an OTLP receiver."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.servers import served

KEY = "sesame"


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []  # Each with its service's name.

    def Export(self, request, context):
        for batch in request.resource_spans:
            (service,) = (one.value.string_value for one in batch.resource.attributes if one.key == "service.name")
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def watched(checkpoint, tmp_path_factory):
    server, receiver = grpc.server(ThreadPoolExecutor(1)), Receiver()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    flags = "--api-key", KEY, "--log-format", "json", "--log-level", "debug", "--max-step-tokens", 100
    with served(checkpoint("qwen3-vl"), tmp_path_factory.mktemp("watched"), *flags, **variables) as cluster:
        cluster.receiver, cluster.key, cluster.http.headers["Authorization"] = receiver, KEY, f"Bearer {KEY}"
        yield cluster
        assert "Traceback" not in cluster.log.read_text()
    server.stop(None)
