"""`detail` and `mm_processor_kwargs`: how much of its images and videos a request wants the model to see."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ekiden.core.images import LOW_DETAIL, MODELS_DETAIL, Detail

Count = Annotated[int, Field(gt=0, lt=2**63)] | None
Rate = Annotated[float, Field(gt=0, le=1000)] | None
DetailLevel = Literal["auto", "low", "high", "original"]


def read_level(level: DetailLevel) -> Detail:
    """Convert OpenAI's `detail` of an image."""
    return LOW_DETAIL if level == "low" else MODELS_DETAIL


class Size(BaseModel):
    model_config = ConfigDict(extra="forbid")

    shortest_edge: Count = None
    longest_edge: Count = None


class ProcessorOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    min_pixels: Count = None
    max_pixels: Count = None
    size: Size | None = None
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = None
    do_pan_and_scan: Literal[False] = False
    fps: Rate = None
    num_frames: Count = None
    max_frames: Count = None
    do_sample_frames: Literal[True] = True

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_pixels and self.detail.min_pixels > self.max_pixels:
            raise ValueError("min_pixels must be at most max_pixels")
        if self.fps and self.num_frames:
            raise ValueError("give fps or num_frames, and not both")
        return self

    @property
    def detail(self) -> Detail:
        size = self.size or Size()
        pixels = self.min_pixels or size.shortest_edge or 0, self.max_pixels or 0, size.longest_edge or 0
        return Detail(*pixels, self.fps or 0, self.num_frames or 0, self.max_frames or 0, self.max_soft_tokens or 0)
