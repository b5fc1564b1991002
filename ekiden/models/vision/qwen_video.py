"""Which frames of a video Qwen's towers see, at what size, and how they are placed in time.

The tower takes a few frames at once as a tile. The rules are those of transformers' video processors, which need
torchvision.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import round_up
from ekiden.core.errors import StartupError
from ekiden.core.images import Detail
from ekiden.core.video_header import VideoHeader
from ekiden.models.vision.patches import Fit, Resizer
from ekiden.models.vision.qwen_resizer import QwenResizer

_TOKEN = "<|video_pad|>"
_WRAPPED_TOKEN = f"<|vision_start|>{_TOKEN}<|vision_end|>"
_DEFAULT_TOKENS, _DEFAULT_IMAGES = 16384, 16  # Without a flag, a video has the lesser of these.
_SAMPLING = {"fps": 2, "num_frames": 0, "min_frames": 4, "max_frames": 768}


class _QwenVideoResizer(ABC):
    _DEFAULTS: ClassVar[Mapping[str, int]]

    def __init__(
        self, config: PreTrainedConfig, pictures: Resizer, settings: Mapping[str, Any], max_tokens: int | None
    ) -> None:
        assert isinstance(pictures, QwenResizer)
        self._vision, self._pictures = config.vision_config, pictures
        self._group, self._token_pixels = self._vision.temporal_patch_size, pictures.side**2
        given = {key: value for key, value in {**settings, **(settings.get("size") or {})}.items() if value}
        self._settings = {**_SAMPLING, **self._DEFAULTS, **given}
        for key in given.keys() & {"image_mean", "image_std"}:
            if not np.allclose(given[key], getattr(pictures.processor, key)):
                raise StartupError(f"the processors of videos and of images must have the same {key}")
        self.max_tokens = max_tokens or min(_DEFAULT_TOKENS, _DEFAULT_IMAGES * pictures.max_tokens)

    def fit(self, video: VideoHeader, detail: Detail) -> Fit:
        settings = self._settings
        most = min(settings["max_frames"], detail.max_frames or video.frames, self.max_tokens * self._group)
        count = detail.num_frames or (0 if detail.fps else settings["num_frames"])
        by_rate = max(video.frames / video.fps * (detail.fps or settings["fps"]), settings["min_frames"])
        sampled = self._sample(video.frames, count, by_rate, min(most, video.frames))
        frames = (*sampled, *sampled[-1:] * (-len(sampled) % self._group))
        tiles = len(frames) // self._group
        width, height, min_pixels, max_pixels = self._bounds(video, detail, len(sampled))
        share = Fraction(self.max_tokens * self._token_pixels, tiles)
        max_pixels = min(max_pixels, Fraction(detail.max_pixels) or share, share)
        fit = self._pictures.fit_between(width, height, min_pixels, max_pixels)
        return self._place(fit._replace(tiles=tiles, frames=frames), video, len(sampled))

    @abstractmethod
    def _sample(self, total: int, count: int, by_rate: float, most: int) -> list[int]:
        """Choose at most `most` frames: `count` if that is given, or else about `by_rate`."""

    @abstractmethod
    def _bounds(self, video: VideoHeader, detail: Detail, count: int) -> tuple[int, int, Fraction, Fraction]:
        """Return the size to start from, and the fewest and most pixels for each of `count` frames."""

    @abstractmethod
    def _place(self, fit: Fit, video: VideoHeader, count: int) -> Fit:
        """Give the tiles their text and their times."""

    def _edges(self, detail: Detail) -> tuple[int, int]:
        longest = self._settings["longest_edge"]
        return detail.min_pixels or self._settings["shortest_edge"], min(longest, detail.longest_edge or longest)


class Qwen2VideoResizer(_QwenVideoResizer):
    """Qwen2.5-VL: `size` bounds each frame, and the time is on M-RoPE's first axis."""

    _DEFAULTS: ClassVar = {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2, "max_video_tokens": 128000}

    def __init__(
        self, config: PreTrainedConfig, pictures: Resizer, settings: Mapping[str, Any], max_tokens: int | None
    ) -> None:
        older = {"shortest_edge": settings.get("min_pixels"), "longest_edge": settings.get("max_pixels")}
        size = (settings.get("size") or {}) | {edge: pixels for edge, pixels in older.items() if pixels}
        super().__init__(config, pictures, {**settings, "size": size}, max_tokens)

    def _sample(self, total: int, count: int, by_rate: float, most: int) -> list[int]:
        group = self._group
        wanted = max(group, round(count / group) * group) if count else by_rate
        count = int(min(wanted, most) // group * group) or most
        # In float32, whose rounding decides some frames.
        return torch.arange(0, total, total / count, dtype=torch.float32)[:count].int().tolist()

    def _bounds(self, video: VideoHeader, detail: Detail, count: int) -> tuple[int, int, Fraction, Fraction]:
        least, most = self._edges(detail)
        if self._settings.get("cap_pixels_per_frame"):
            total = int(self._settings["max_video_tokens"] * self._token_pixels * 0.9)
            most = max(min(most, total * self._group // count), int(least * 1.05))
        return video.width, video.height, Fraction(least), Fraction(most)

    def _place(self, fit: Fit, video: VideoHeader, count: int) -> Fit:
        tile_seconds = np.float32(self._group / (count / video.frames * video.fps))
        times = np.arange(fit.tiles, dtype=np.float32) * (self._vision.tokens_per_second * tile_seconds)
        return fit._replace(text=_TOKEN * fit.tiles, times=tuple(times.astype(int).tolist()))


class Qwen3VideoResizer(_QwenVideoResizer):
    """Qwen3-VL: `size` bounds all frames together, and each tile follows its time as text."""

    _DEFAULTS: ClassVar = {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2, "max_video_tokens": 768}

    def _sample(self, total: int, count: int, by_rate: float, most: int) -> list[int]:
        return list(map(round, np.linspace(0, total - 1, int(min(count or by_rate, most))).tolist()))

    def _bounds(self, video: VideoHeader, detail: Detail, count: int) -> tuple[int, int, Fraction, Fraction]:
        least, most = self._edges(detail)
        if self._settings.get("cap_pixels_per_frame"):
            cap = self._settings["max_video_tokens"] * self._token_pixels
            most = max(min(cap, most // count), int(least * 1.05)) * count
        scale, padded = max(1, self._pictures.side / min(video.width, video.height)), round_up(count, self._group)
        return int(video.width * scale), int(video.height * scale), Fraction(least, padded), Fraction(most, padded)

    def _place(self, fit: Fit, video: VideoHeader, count: int) -> Fit:
        seconds = np.reshape(fit.frames, (fit.tiles, -1))[:, [0, -1]] / video.fps
        text = "".join(f"<{middle:.1f} seconds>{_WRAPPED_TOKEN}" for middle in seconds.mean(axis=1))
        return fit._replace(text=text, replaces=_WRAPPED_TOKEN)
