"""Show what each kernel takes of some typical steps on a GPU: of streams, alone and beside a prompt, or of pictures."""

import argparse
import io
import json
import random
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image

from ekiden.bench.photos import photo
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.images import MODELS_DETAIL
from ekiden.core.sampling import Sampling
from ekiden.core.settings import EngineSettings
from ekiden.encoder_service.plan import plan_encoder
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.engine.devices import use_device
from ekiden.engine.engine import Engine
from ekiden.engine.plan import plan_workers
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step

# The streams, the length of their prompts, and that of one more prompt, whose last whole step is profiled too.
CASES = (1, 1024, 0), (64, 1024, 1024), (250, 700, 0), (15, 8192, 8192)
PICTURE_SIDES = 1024, 1800
_WARM_PICTURES = 5  # By then the card's power limit has set its clock.
_LEAST_SHARE = 0.006
_HEAD_START_CYCLES = 60_000_000  # In which the host queues the whole step.


def start_engine(model: str, settings: EngineSettings) -> Engine:
    checkpoint = Checkpoint(model)
    (plan,) = plan_workers(checkpoint, settings, [True])
    engine = Engine(checkpoint, plan)
    use_device(plan.device)
    return engine


def advance(engine: Engine) -> Step:
    step = engine.scheduler.schedule()
    engine.scheduler.commit(engine.runner.launch(step).wait())
    return step


def print_kernels(run: Callable[[], str]) -> None:
    """Profile `run`, which returns a title. A kernel is charged from the end of the one before, as it starts early."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        title = run()
    with TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    events.sort(key=lambda event: event["ts"])
    costs, end = defaultdict(list), 0.0
    for event in (event for event in events if "spin_kernel" not in event["name"]):
        start, end = end or event["ts"], max(end, event["ts"] + event["dur"])
        costs[f"{event['name']:.48} {event['args']['grid']}"].append(end - start)

    total = sum(map(sum, costs.values()))
    print(f"{title}: {total:.0f} µs")
    for kernel, times in costs.items():
        if sum(times) > _LEAST_SHARE * total:
            print(f"  {sum(times) / total:4.0%} {len(times):3} x {sum(times) / len(times):6.1f} µs  {kernel}")


def profile_step(engine: Engine) -> None:
    def run() -> str:
        chunks = advance(engine).chunks
        pieces = [f"{count} tokens at {start}" for _, start, count, _ in chunks if count > 1]
        return ", ".join([f"{len(chunks) - len(pieces)} streams", *pieces])

    print_kernels(run)


def start_encoder(model: str) -> EncoderRunner:
    checkpoint = Checkpoint(model)
    runner = EncoderRunner(checkpoint, plan_encoder(checkpoint, EngineSettings("cuda"), neighbours=1))
    use_device(runner.plan.device)
    return runner


def profile_picture(runner: EncoderRunner, side: int) -> None:
    tower = runner.tower
    patches = tower.prepare(Image.open(io.BytesIO(photo(side, side))), tower.resizer.fit(side, side, MODELS_DETAIL))

    def run() -> str:
        runner.encode([[patches]])
        return f"A picture of {side} x {side} pixels"

    for _ in range(_WARM_PICTURES):
        run()
    print_kernels(run)


def profile_case(engine: Engine, streams: int, length: int, prompt: int) -> None:
    def add(tokens: int) -> Sequence:
        sequence = Sequence(random.choices(range(1000), k=tokens), tokens, Sampling(2000, temperature=0.7))
        engine.scheduler.add(sequence)
        return sequence

    sequences = [add(length) for _ in range(streams)]
    while advance(engine).prompt_tokens:  # Until all have begun that the KV cache holds.
        pass
    profile_step(engine)
    if prompt:
        step_tokens = engine.scheduler.step_tokens
        sequences.append(add(max(prompt, step_tokens)))
        for _ in range(prompt // step_tokens - 1):
            advance(engine)
        profile_step(engine)
    for sequence in sequences:
        engine.scheduler.remove(sequence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tp-slices", type=int)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--tower", action="store_true", help="profile the vision tower instead")
    flags = vars(parser.parse_args())
    model = flags.pop("model")
    if flags.pop("tower"):
        runner = start_encoder(model)
        for side in PICTURE_SIDES:
            profile_picture(runner, side)
    else:
        engine = start_engine(model, EngineSettings(draft="none", **flags))
        for case in CASES:
            profile_case(engine, *case)


if __name__ == "__main__":
    main()
