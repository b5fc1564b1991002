"""`ekiden plan`: which GPUs each worker takes and where its memory goes, or how many workers a load needs."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console

from ekiden.cli.flags import Config, Json, Model, Revision, Workers, flag, with_flag_groups
from ekiden.core.errors import StartupError
from ekiden.core.settings import EngineSettings

if TYPE_CHECKING:
    from ekiden.cli.sizing import Pool


def _sizing_flag(name: str, help: str, **limits: float) -> Any:
    return flag(name, help, rich_help_panel="Sizing", **limits)


@with_flag_groups
def plan(
    settings: EngineSettings,
    wanted: Workers,
    model: Model,
    card: Annotated[
        str, _sizing_flag("card", "Plan for GPUs of this kind, such as H100, and not this machine's.")
    ] = "",
    rate: Annotated[
        float | None, _sizing_flag("rate", "Choose the workers for this many requests a second.", min=1e-6, max=1e6)
    ] = None,
    prompt_tokens: Annotated[int, _sizing_flag("prompt-tokens", "A prompt's mean length.", min=1)] = 1024,
    output_tokens: Annotated[int, _sizing_flag("output-tokens", "An answer's mean length.", min=1)] = 256,
    ttft_ms: Annotated[float, _sizing_flag("ttft-ms", "The target for the mean time to first token.", min=0)] = 1000,
    itl_ms: Annotated[float, _sizing_flag("itl-ms", "The target for the mean time between tokens.", min=0)] = 50,
    as_json: Json = False,
    revision: Revision = None,
    config: Config = None,
) -> None:
    """Show each worker's GPUs and memory, from config.json alone. With --rate, choose the workers."""
    from ekiden.cli.sizing import Load, find_card, on_card, size_cluster
    from ekiden.cli.worker_layout import describe, lay_out, memory_table
    from ekiden.core.checkpoint import Checkpoint

    checkpoint, estimate = Checkpoint(model, download_weights=False, revision=revision), {}
    if rate is not None:
        if not (card and rate > 0 and ttft_ms > 0 and itl_ms > 0):
            raise StartupError("--rate needs --card, such as H100, and a rate and targets above 0")
        if (wanted.prefill, wanted.decode) != (1, 1):
            raise StartupError("--rate chooses the number of workers, so leave out --prefill and --decode")
        load = Load(rate, prompt_tokens, output_tokens, ttft_ms / 1e3, itl_ms / 1e3)
        prefill, decode = size_cluster(checkpoint, settings, find_card(card), load)
        wanted = wanted._replace(prefill=prefill.workers, decode=decode.workers)
        settings = replace(settings, prefill_tp=prefill.tp, decode_tp=decode.tp)
        estimate = {"prefill": {"ttft_ms": prefill.seconds * 1e3}, "decode": {"itl_ms": decode.seconds * 1e3}}
    settings = on_card(settings, find_card(card)) if card else settings
    placed = lay_out(checkpoint, settings, wanted.roles(checkpoint), any_number_of_gpus=bool(card))
    if as_json:
        by_role: dict[str, Any] = {}
        for role, own in {worker.role: worker.plan for worker in placed}.items():
            gpus = [list(worker.gpus) for worker in placed if worker.role == role]
            by_role[role] = describe(own) | {"workers": len(gpus), "gpus": gpus} | estimate.get(role, {})
        print(json.dumps(by_role, indent=2))
        return
    Console().print(memory_table(placed))
    if rate is not None:
        print(_advice(prefill, decode))


def _advice(prefill: "Pool", decode: "Pool") -> str:
    return (
        f"--prefill {prefill.workers} --prefill-tp {prefill.tp} --decode {decode.workers} --decode-tp {decode.tp}\n"
        f"gives an estimated {prefill.seconds * 1e3:.0f} ms to the first token, and {decode.seconds * 1e3:.1f} ms "
        "between tokens."
    )
