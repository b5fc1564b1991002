"""Forward passes captured as CUDA graphs, one for each padded count of tokens."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch

from ekiden.core.progress import Progress
from ekiden.models.layers import Batch

_Output = TypeVar("_Output")


def capture(passes: Iterable[Callable[[], _Output]], count: int) -> Iterator[tuple[torch.cuda.CUDAGraph, _Output]]:
    """On the current stream. With the largest pass first, the others fit into its memory."""
    memory = None
    for run in Progress(passes, "capturing graphs", count):
        run()  # Nothing can be compiled during a capture.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(memory, capture_error_mode="thread_local")
        output = run()
        graph.capture_end()
        memory = graph.pool()
        yield graph, output


class Graphs:
    def __init__(self, forward: Callable[[Batch], torch.Tensor], batches: Iterable[Batch], count: int) -> None:
        """Each batch is made just before its capture, as they share their buffer."""
        captured = capture((partial(forward, batch) for batch in batches), count)
        self._graphs = {len(output): (graph, output) for graph, output in captured}

    def replay(self, batch: Batch) -> torch.Tensor:
        """The output is valid until the next replay."""
        graph, output = self._graphs[len(batch.places.rows)]
        graph.replay()
        if batch.near_end:
            batch.near_end.record()
        return output
