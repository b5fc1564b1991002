"""What a router on one core streams to 256 clients, in front of a decode worker that only pretends.

A router that lags sends several tokens in a chunk. Offer few enough to see the cost of a chunk for every token.
"""

import argparse

import psutil
from pretend import pretending
from servers import Server, measure

from ekiden.bench.workloads import Workload
from ekiden.core.checkpoint import Checkpoint

CLIENTS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its config and tokenizer are used")
    parser.add_argument("--offered", type=int, default=80_000, help="tokens that the worker makes per second")
    arguments = parser.parse_args()
    streams = Workload(CLIENTS, CLIENTS, prompt_tokens=128, output_tokens=arguments.offered * 10 // CLIENTS)
    with pretending(Checkpoint(arguments.model), CLIENTS / arguments.offered, 2**20, one_core=True) as pretence:
        clock = psutil.Process(pretence.router_pid).cpu_times
        before = sum(clock()[:2])
        figures = measure(Server(pretence.url, 0), streams, seed=0)
        seconds = sum(clock()[:2]) - before
    print(f"{streams.requests * streams.output_tokens / seconds:,.0f} tokens per CPU second; the clients saw {figures}")


if __name__ == "__main__":
    main()
