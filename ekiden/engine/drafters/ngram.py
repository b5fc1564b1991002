"""The n-gram drafter, which copies from the sequence itself."""

from bisect import bisect_left

from ekiden.engine.drafters.drafter import Drafter
from ekiden.engine.inputs import Inputs
from ekiden.engine.request_state import RequestState
from ekiden.engine.shapes import StepShapes
from ekiden.kernels.attention.metadata import Chunks, Ints
from ekiden.kernels.sampling.ngram import look_up


class NgramDrafter(Drafter):
    """It costs so little that it proposes a token for every sample, which shows when drafts would be right."""

    def __init__(self, shapes: StepShapes, state: RequestState, inputs: Inputs) -> None:
        super().__init__()
        self._shapes, self._state, self._inputs = shapes, state, inputs
        self.passes.add(self._look_up, shapes.sample_sizes)

    def propose(self, chunks: Chunks, samples: Ints, follows_drafts: bool) -> None:
        if count := int(samples.sum()):
            sizes = self._shapes.sample_sizes
            index = bisect_left(sizes, count)
            self.passes.run(self._look_up, sizes[index] if index < len(sizes) else count)

    def _look_up(self, count: int) -> None:
        draws = self._inputs.draws(count)
        look_up(self._state.tokens, draws.rows, draws.positions, self._shapes.max_drafts + 1)
