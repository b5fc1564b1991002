"""Forward passes captured as CUDA graphs, one for each padded count of tokens."""

from collections.abc import Callable, Iterable

import torch

from ekiden.models.layers import Batch


class Graphs:
    def __init__(self, forward: Callable[[Batch], torch.Tensor], batches: Iterable[Batch]) -> None:
        """Capture on the current stream. With the largest batch first, the others fit into its memory."""
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        memory = None
        for batch in batches:
            forward(batch)  # Nothing can be compiled during a capture.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory, capture_error_mode="thread_local")
            output = forward(batch)
            graph.capture_end()
            memory = graph.pool()
            self._graphs[len(output)] = graph, output

    def replay(self, batch: Batch) -> torch.Tensor:
        """The output is valid until the next replay."""
        graph, output = self._graphs[len(batch.places.rows)]
        graph.replay()
        if batch.near_end:
            batch.near_end.record()
        return output
