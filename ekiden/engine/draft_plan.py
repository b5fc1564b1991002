"""What a drafter adds to a worker's plan: its weights, its working memory, and its part of each block."""

from dataclasses import replace
from typing import NamedTuple

from ekiden.cache.layout import CacheLayout
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.engine.shapes import StepShapes
from ekiden.models.drafters.head import DraftHead
from ekiden.models.drafters.registry import build_drafter, open_drafter
from ekiden.models.model import Model
from ekiden.models.weights import Weights

_MOST_CHOSEN_DRAFTS = 7


class Models(NamedTuple):
    target: Model
    drafter: Model | None = None

    @property
    def layout(self) -> CacheLayout:
        return replace(self.target.layout, draft_specs=self.drafter.layout.specs if self.drafter else ())

    def draft_bytes(self, shapes: StepShapes) -> int:
        """The drafter's share of the reserve. Unlike the target's, its weights are not shared between workers."""
        if not (drafter := self.drafter):
            return 0
        logits = shapes.padded(shapes.max_samples) * max(drafter.vocab_size, self.target.vocab_size)
        values = logits * (3 if drafter.weights.ranks.size == 1 else 6)
        if isinstance(drafter, DraftHead):  # Of a whole step it computes only keys and values, eagerly or in a graph.
            inputs = 2 * len(drafter.taps) * self.target.hidden_size + 10 * drafter.hidden_size
            values += 2 * shapes.padded(shapes.max_step_tokens) * inputs
            values += (shapes.max_requests + 1) * (shapes.max_drafts + 1) * (drafter.state_size or drafter.hidden_size)
            shapes = replace(shapes, max_step_tokens=max(1, shapes.max_samples))
        item_bytes = drafter.weights.dtype.itemsize if shapes.on_gpu else 4
        return drafter.weights.nbytes + shapes.forward_bytes(drafter) + values * item_bytes


def with_drafter(target: Model, checkpoint: Checkpoint, draft: str) -> Models:
    """Add the drafter's model, if it has one, to a target that is built on weights that only have sizes."""
    if not (own := open_drafter(draft, checkpoint)):
        return Models(target)
    return Models(target, build_drafter(own, type(target.weights)(target.weights.dtype, target.weights.ranks), target))


def locate_drafter(target: Model, checkpoint: Checkpoint, draft: str) -> None:
    """Refuse a drafter whose files do not match its config. A checkpoint that is only a config passes."""
    if (own := open_drafter(draft, checkpoint)) and own.weight_files(required=False):
        build_drafter(own, Weights(target.weights.dtype, target.weights.ranks), target).weights.locate(own)


def most_drafts(settings: EngineSettings) -> int:
    return 0 if settings.draft == "none" else settings.draft_tokens or _MOST_CHOSEN_DRAFTS
