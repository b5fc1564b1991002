"""The `bench` command."""

import json
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from ekiden.bench.figures import Figures, Limits
from ekiden.bench.workloads import DEFAULT_WORKLOADS, FIRST_TOKEN, WORKLOADS, Workload, warm_ups
from ekiden.cli.flags import LOOPBACK, ApiKey, Host, Json, Port, Tls, flag
from ekiden.cli.remote import Remote
from ekiden.core.errors import EkidenError

SAME_BITS = "same-bits"
_NAMES = ", ".join([*WORKLOADS, SAME_BITS])


def bench(
    workloads: Annotated[list[str] | None, typer.Argument(help=f"Any of {_NAMES}. The first five by default.")] = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
    tls: Tls = False,
    api_key: ApiKey = None,
    scale: Annotated[float, flag("scale", "Multiplies each workload's sizes. 0.1 suits a CPU.", min=0, max=100)] = 1.0,
    concurrency: Annotated[int | None, flag("concurrency", "Clients that each wait for their answer.", min=1)] = None,
    rate: Annotated[float | None, flag("rate", "Poisson arrivals per second, in place of clients.", min=0.001)] = None,
    requests: Annotated[int | None, flag("requests", "Requests in all.", min=1)] = None,
    prompt_tokens: Annotated[int | None, flag("prompt-tokens", "Tokens of each prompt.", min=1)] = None,
    output_tokens: Annotated[int | None, flag("output-tokens", "Tokens of each answer.", min=1)] = None,
    shared_prefix: Annotated[int | None, flag("shared-prefix", "Tokens with which all prompts start.", min=0)] = None,
    max_ttft_ms: Annotated[float | None, flag("max-ttft-ms", "For goodput: the longest time to first token.")] = None,
    max_tpot_ms: Annotated[float | None, flag("max-tpot-ms", "For goodput: the longest mean time per token.")] = None,
    vocab: Annotated[int, flag("vocab", "Prompts' token ids stay below this.", min=FIRST_TOKEN + 1)] = 32_000,
    seed: Annotated[int | None, flag("seed", "Repeats the prompts, which a server may then have cached.")] = None,
    as_json: Json = False,
) -> None:
    """Measure any server that has OpenAI's completions route, with random prompts."""
    import uvloop

    from ekiden.bench.client import connect

    given = {
        "concurrency": concurrency, "rate": rate, "requests": requests, "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens, "shared_prefix": shared_prefix,
    }  # fmt: skip
    overrides = {field: value for field, value in given.items() if value is not None}
    names = list(dict.fromkeys(workloads or DEFAULT_WORKLOADS))
    timed = {name: _sized(name, scale, overrides) for name in names if name != SAME_BITS}

    async def run() -> dict[str, Figures]:
        results = {}
        async with connect(Remote(host, port, tls, api_key).url, vocab, seed, api_key) as client:
            for warm_up in warm_ups(list(timed.values())):
                await client.measure(warm_up, Limits())
            for name in names:
                with Console(stderr=True).status(f"Running {name}"):
                    if name == SAME_BITS:
                        results[name] = await client.count_distinct_answers(scale)
                    else:
                        results[name] = await client.measure(timed[name], Limits(max_ttft_ms, max_tpot_ms))
        return results

    results = uvloop.run(run())
    if as_json:
        print(json.dumps(results, indent=2))
        return
    table = Table("", *results)
    for figure in dict.fromkeys(figure for figures in results.values() for figure in figures):
        table.add_row(figure, *(f"{figures[figure]:,.1f}" if figure in figures else "" for figures in results.values()))
    Console().print(table)


def _sized(name: str, scale: float, overrides: dict[str, Any]) -> Workload:
    """Return a workload at a scale, with the sizes that flags replace."""
    if name not in WORKLOADS:
        raise EkidenError(f"there is no workload {name!r}; choose from {_NAMES}")
    workload = WORKLOADS[name].scaled(scale)
    if "concurrency" in overrides:
        workload = replace(workload, rate=None)
    workload = replace(workload, **overrides)
    if workload.shared_prefix and (workload.image_sides or workload.varied):
        raise EkidenError(f"--shared-prefix needs prompts of one length and without images, which {name} does not have")
    if workload.shared_prefix > workload.prompt_tokens:
        raise EkidenError(
            f"--shared-prefix ({workload.shared_prefix}) exceeds the {workload.prompt_tokens} prompt tokens of {name}"
        )
    return workload
