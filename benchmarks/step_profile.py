"""Show what each kernel takes of some typical steps on a GPU: of streams alone, and of streams beside a prompt."""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.sampling import Sampling
from ekiden.core.settings import EngineSettings
from ekiden.engine.devices import use_device
from ekiden.engine.engine import Engine
from ekiden.engine.plan import plan_workers
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import Step

# The streams, the length of their prompts, and that of one more prompt, whose last whole step is profiled too.
CASES = (1, 1024, 0), (64, 1024, 1024), (250, 700, 0), (15, 8192, 8192)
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


def profile_step(engine: Engine) -> None:
    """A kernel is charged from the end of the one before, as it starts early and waits."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        step = advance(engine)
    with TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    events.sort(key=lambda event: event["ts"])
    costs, end = defaultdict(list), 0.0
    for event in (event for event in events if "spin_kernel" not in event["name"]):
        start, end = end or event["ts"], max(end, event["ts"] + event["dur"])
        costs[f"{event['name']:.48} {event['args']['grid']}"].append(end - start)

    total, prompts = sum(map(sum, costs.values())), [chunk for chunk in step.chunks if chunk[2] > 1]
    pieces = "".join(f", {count} tokens at {start}" for _, start, count, _ in prompts)
    print(f"{len(step.chunks) - len(prompts)} streams{pieces}: {total:.0f} µs")
    for kernel, times in costs.items():
        if sum(times) > _LEAST_SHARE * total:
            print(f"  {sum(times) / total:4.0%} {len(times):3} x {sum(times) / len(times):6.1f} µs  {kernel}")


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
    flags = vars(parser.parse_args())
    engine = start_engine(flags.pop("model"), EngineSettings(draft="none", **flags))
    for case in CASES:
        profile_case(engine, *case)


if __name__ == "__main__":
    main()
