"""The `run-batch` command."""

import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer
from typer.core import TyperCommand

from ekiden.cli.flags import ApiKey, flag
from ekiden.core.errors import EkidenError
from ekiden.core.vllm_names import SHORT_FLAGS

if TYPE_CHECKING:
    from ekiden.cli.batch_output import BatchOutput


class BatchCommand(TyperCommand):
    """Keeps the flags that it does not know for `ekiden serve`."""

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [self._respell(word) for word in args])

    def _respell(self, word: str) -> str:
        """Write vLLM's short flags in full, or the o in `-cc.mode` would be `-o`, and its own flags with dashes."""
        flag, equals, value = word.partition("=")
        base, dot, key = flag.partition(".")
        if dot and base in SHORT_FLAGS:
            flag = f"--{SHORT_FLAGS[base]}.{key}"
        elif flag.startswith("--") and any(flag.replace("_", "-") in param.opts for param in self.params):
            flag = flag.replace("_", "-")
        return flag + equals + value


def run_batch(
    context: typer.Context,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", envvar="EKIDEN_INPUT_FILE", help="Requests, in OpenAI's batch JSONL.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", envvar="EKIDEN_OUTPUT_FILE", help="Results. A rerun adds the rest.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL [FLAGS]", help="A hub name or a folder, and any flags of `ekiden serve`."),
    ] = None,
    model: Annotated[str | None, flag("model", "MODEL, as vLLM's run-batch takes it.", hidden=True)] = None,
    url: Annotated[str | None, flag("url", "A running router to use, as http://HOST:8000. It needs no MODEL.")] = None,
    api_key: ApiKey = None,
    concurrency: Annotated[
        int | None, flag("concurrency", "Requests at once. By default, enough to fill the cluster.", min=1, max=16384)
    ] = None,
    retry_seconds: Annotated[
        int, flag("retry-seconds", "How long a cluster may take no request before the batch stops.", min=1, max=10**9)
    ] = 120,
) -> None:
    """Answer a file of requests. Stopped and run again, it goes on where it was."""
    import asyncio

    from ekiden.cli.batch_cluster import Server, check_serve_arguments, private_cluster
    from ekiden.cli.batch_input import BadLine, BatchInput
    from ekiden.cli.batch_output import open_output
    from ekiden.cli.batch_progress import showing_progress
    from ekiden.cli.batch_runner import BatchRunner

    arguments = list(arguments or ())
    source = context.get_parameter_source("model")
    if model and source and source.name == "COMMANDLINE":  # `serve` reads the variable itself.
        arguments.insert(0, model)
    if url:
        url, model = _router_url(url), _model_at_url(arguments)
    elif not (arguments or model):
        raise EkidenError("give a MODEL to start a cluster, or the --url of a running one")
    else:
        check_serve_arguments(arguments)

    batch = BatchInput(input_file.expanduser())
    with open_output(output_file.expanduser(), batch) as output:
        if output.num_done:
            _say(f"{output.path} already has {output.num_done:,} of {batch.num_lines:,} results")
        if not batch.has_requests(output.done):
            for line in batch.pending(output.done):
                if isinstance(line.content, BadLine):
                    output.write_error(line, line.content.code, line.content.problem)
            _summarize(output, batch.num_lines)
            return
        if not url:
            _say("Starting a cluster")
        with nullcontext(Server(url, api_key)) if url else private_cluster(arguments) as server:
            runner, started, resumed = BatchRunner(server, output, retry_seconds), time.monotonic(), output.num_done
            try:
                with showing_progress(output, batch.num_lines):
                    asyncio.run(runner.run(batch.pending(output.done), model if url else None, concurrency))
            finally:
                if num_run := output.num_done - resumed:
                    seconds = time.monotonic() - started
                    _say(f"Ran {num_run:,} lines in {seconds:,.1f} s: {runner.output_tokens / seconds:,.0f} tokens/s")
                    _summarize(output, batch.num_lines)


def _router_url(url: str) -> str:
    """Return a router's URL without the /v1 that OpenAI's clients need."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or "@" in parts.netloc:
        raise EkidenError("--url must be a router's address, such as http://127.0.0.1:8000, with no query or password")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _model_at_url(arguments: list[str]) -> str | None:
    """Return MODEL, if it is given. A running cluster can take no flags."""
    if extra := [argument for argument in arguments if argument.startswith("-")] or arguments[1:]:
        raise EkidenError(f"{extra[0]} cannot go with --url, as that cluster is already running")
    return next(iter(arguments), None)


def _summarize(output: "BatchOutput", num_lines: int) -> None:
    _say(f"{output.path}: {output.num_done - output.num_failed:,} succeeded, {output.num_failed:,} failed")
    if output.first_failure:
        _say(f"The first failure is {output.first_failure}")
    if num_left := num_lines - output.num_done:
        _say(f"Run the same command again for the other {num_left:,}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
