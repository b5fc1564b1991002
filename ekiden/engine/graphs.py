"""CUDA graphs. A step replays one for its layers, and then one for its LM head and sampler.

They are two because a step with prompts has many tokens and few samples, and because a time slice ends between them.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, starmap
from typing import Any, TypeVar, cast

import torch

from ekiden.core.progress import Progress
from ekiden.engine.shapes import BatchShape

_Output = TypeVar("_Output")
_Size = TypeVar("_Size", int, BatchShape)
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
    """A model's CUDA graphs, which share their memory.

    Without `sample_sizes`, no graph follows the layers, so theirs is cut where the time slice should end.
    """

    def __init__(
        self,
        load_padding: Callable[[BatchShape], None],
        run_layers: Callable[[BatchShape, Cut | None], object],
        shapes: Sequence[BatchShape],
        run_head: Callable[[int], torch.Tensor],
        sample_sizes: Sequence[int],
    ) -> None:
        def layers(shape: BatchShape) -> Callable[[Cut], None]:
            def run(cut: Cut) -> None:  # It returns nothing, so that later graphs reuse its output's memory.
                run_layers(shape, None if sample_sizes else cut)

            load_padding(shape)  # Only just before its capture, as batches share their buffer.
            return run

        def head(size: int) -> Callable[[Cut], torch.Tensor]:
            return lambda _: run_head(size)

        shapes, self._sample_sizes = sorted(set(shapes), reverse=True), sample_sizes
        passes: Iterable[Callable[[Cut], Any]] = chain(map(layers, shapes), map(head, reversed(sample_sizes)))
        captured = list(capture(passes, len(shapes) + len(sample_sizes)))
        self._layers = {shape: graphs for shape, (graphs, _) in zip(shapes, captured, strict=False)}
        self._heads = captured[len(shapes) :][::-1]

    def replay_layers(self, shape: BatchShape, near_end: Cut | None) -> None:
        """Replay the layers, and call `near_end` at their cut, or else after them."""
        first, *rest = self._layers[shape]
        first.replay()
        if near_end:
            near_end()
        for graph in rest:
            graph.replay()

    def replay_head(self, samples: int) -> torch.Tensor | None:
        """Replay the head and the sampler, if a graph has that many rows. Its draws are valid until the next replay."""
        if (index := bisect_left(self._sample_sizes, samples)) == len(self._heads):
            return None
        (graph,), drawn = self._heads[index]
        graph.replay()
        return cast(torch.Tensor, drawn)


class Passes:
    """Passes that leave their results in tensors that outlast them. Each replays a graph at the sizes that have one."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Callable[[Any], None], Any, Callable[[Any], None] | None]] = []
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def add(
        self, run: Callable[[_Size], None], sizes: Iterable[_Size], load_padding: Callable[[_Size], None] | None = None
    ) -> None:
        self._wanted += [(run, size, load_padding) for size in sorted(sizes, reverse=True)]

    def capture(self) -> None:
        def prepare(run: Callable[[Any], None], size: Any, load: Callable[[Any], None] | None) -> Callable[[Cut], None]:
            if load:
                load(size)
            return lambda _: run(size)

        captured = capture(starmap(prepare, self._wanted), len(self._wanted)) if self._wanted else ()
        self._graphs = {wanted[:2]: graphs[0] for wanted, (graphs, _) in zip(self._wanted, captured, strict=True)}

    def run(self, run: Callable[[_Size], None], size: _Size) -> None:
        if graph := self._graphs.get((run, size)):
            graph.replay()
        else:
            run(size)
