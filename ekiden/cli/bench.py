"""The `bench` command."""

import json
from dataclasses import replace
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ekiden.bench.workloads import FIRST_TOKEN, WORKLOADS, Limits
from ekiden.cli.flags import LOOPBACK, ApiKey, Host, Json, Port, Tls, flag
from ekiden.cli.remote import Remote
from ekiden.core.errors import EkidenError


def bench(
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(WORKLOADS)}. All by default.")
    ] = None,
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
    shared_prefix: Annotated[int, flag("shared-prefix", "Tokens with which all prompts start.", min=0)] = 0,
    max_ttft_ms: Annotated[float | None, flag("max-ttft-ms", "For goodput: the longest time to a first token.")] = None,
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
    chosen = {}
    for name in workloads or WORKLOADS:
        if name not in WORKLOADS:
            raise EkidenError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
        chosen[name] = replace(WORKLOADS[name].scaled(scale), **{key: value for key, value in given.items() if value})  # type: ignore[arg-type]
        if shared_prefix > chosen[name].prompt_tokens:
            raise EkidenError(f"--shared-prefix exceeds the {chosen[name].prompt_tokens} prompt tokens of {name}")

    async def run() -> dict[str, dict[str, float]]:
        results = {}
        async with connect(Remote(host, port, tls, api_key).url, vocab, seed, api_key) as client:
            for name, workload in chosen.items():
                with Console(stderr=True).status(f"Running {name}"):
                    results[name] = await client.measure(workload, Limits(max_ttft_ms, max_tpot_ms))
        return results

    results = uvloop.run(run())
    if as_json:
        print(json.dumps(results, indent=2))
        return
    table = Table("", *results)
    for figure in next(iter(results.values())):
        table.add_row(figure, *(f"{result[figure]:,.1f}" for result in results.values()))
    Console().print(table)
