"""The host's time for a step of streams on a GPU: to schedule it, launch it and commit it, but not to wait for it."""

import argparse
import statistics
import time

from step_profile import start_engine

from ekiden.core.sampling import Sampling
from ekiden.core.settings import EngineSettings
from ekiden.engine.engine import Engine
from ekiden.scheduler.sequence import Sequence

PROMPT_TOKENS, OUTPUT_TOKENS = 1024, 128


def host_seconds(engine: Engine, streams: int) -> float:
    """Return the median over the steps in which every stream gets a token."""
    scheduler, times = engine.scheduler, []
    for index in range(streams):
        scheduler.add(
            Sequence([index] * PROMPT_TOKENS, PROMPT_TOKENS, Sampling(OUTPUT_TOKENS + streams, temperature=1))
        )
    while True:
        start = time.perf_counter()
        if not (step := scheduler.schedule()):
            return statistics.median(times)
        launched = engine.runner.launch(step)
        launching = time.perf_counter() - start
        if launched.finished:
            launched.finished.synchronize()
        start = time.perf_counter()
        scheduler.commit(launched.wait())
        if [count for _, _, count, _ in step.chunks] == [1] * streams:
            times.append(launching + time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    engine = start_engine(parser.parse_args().model, EngineSettings())
    for streams in 1, 64:
        print(f"{streams} streams: {host_seconds(engine, streams) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
