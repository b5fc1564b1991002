"""Forward passes captured as CUDA graphs, one for each padded number of tokens."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from ekiden.core.progress import Progress
from ekiden.models.layers import Batch

_Output = TypeVar("_Output")
Cut = Callable[[], None]


def capture(
    passes: Iterable[Callable[[Cut], _Output]], count: int
) -> Iterator[tuple[list[torch.cuda.CUDAGraph], _Output]]:
    """Capture each pass on the current stream, and yield its CUDA graphs and its output.

    With the largest pass first, the others fit into its memory. A pass that calls its argument is cut there, and
    becomes two graphs.
    """
    graphs: list[torch.cuda.CUDAGraph] = []

    def begin() -> None:
        memory = graphs[0].pool() if graphs else None
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(memory, capture_error_mode="thread_local")

    def cut() -> None:
        graphs[-1].capture_end()
        begin()

    for run in Progress(passes, "capturing graphs", count):
        run(lambda: None)  # Nothing can be compiled during a capture.
        first = len(graphs)
        begin()
        output = run(cut)
        graphs[-1].capture_end()
        yield graphs[first:], output


class Graphs:
    """A model's CUDA graphs, by padded size.

    With `cuts`, a pass is two graphs, and `replay` calls `near_end` between them. Without, it calls it at the end.
    """

    def __init__(
        self,
        run: Callable[[Batch, Cut | None], torch.Tensor | None],
        padding: Callable[[int], Batch],
        sizes: Iterable[int],
        cuts: bool,
    ) -> None:
        def make_pass(size: int) -> Callable[[Cut], torch.Tensor | None]:
            batch = padding(size)  # Only just before its capture, as batches share their buffer.
            return lambda cut: run(batch, cut if cuts else None)

        largest_first = sorted(sizes, reverse=True)
        self._graphs = dict(zip(largest_first, capture(map(make_pass, largest_first), len(largest_first)), strict=True))

    def replay(self, batch: Batch, near_end: Cut | None) -> torch.Tensor | None:
        """Replay the graphs of the batch's size. The output is valid until the next replay."""
        (first, *rest), output = self._graphs[len(batch.rows)]
        first.replay()
        if near_end:
            near_end()
        for graph in rest:
            graph.replay()
        return output
