"""Rotary position embeddings (RoPE), and the scalings that stretch them over longer contexts: linear, llama3, YaRN."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ekiden.core.errors import StartupError


def rotary_width(parameters: Mapping[str, Any], head_width: int) -> int:
    """How many of a head's values rotate."""
    width = int(head_width * parameters.get("partial_rotary_factor", 1.0))
    if width % 2 or not 0 < width <= head_width:
        raise StartupError(f"the partial_rotary_factor in config.json leaves {width} values, and RoPE needs pairs")
    return width


class Rotary:
    """Those with the same arguments are equal, so that their layers share a table."""

    def __init__(self, parameters: Mapping[str, Any] | None, head_width: int, max_positions: int) -> None:
        """Compute the inverse frequencies. Without parameters, nothing rotates."""
        self._arguments = repr((sorted((parameters or {}).items()), head_width, max_positions))
        self.max_positions, self.head_width, self._attention_factor = max_positions, head_width, 1.0
        self.width, self._inv_freq = 0, torch.zeros(0)  # How many of a head's values rotate, and how fast.
        self.span = head_width  # Of a head's first values, this many form pairs, of one from each half.
        if parameters is None:
            return
        self.width = width = rotary_width(parameters, head_width)
        if not parameters.get("rope_theta"):
            raise StartupError("config.json must give a rope_theta above 0")
        # Proportional RoPE is a whole head's, with its slowest pairs at rest.
        self.span = head_width if parameters.get("rope_type") == "proportional" else width
        self._inv_freq = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / self.span)
        match parameters.get("rope_type", "default"):
            case "default" | "dynamic":  # Dynamic scaling starts past max_positions, which is never served.
                pass
            case "linear" | "proportional":
                self._inv_freq /= parameters.get("factor", 1)
            case "llama3":
                self._scale_llama3(parameters)
            case "yarn":
                self._scale_yarn(parameters)
            case other:
                raise StartupError(f"the RoPE scaling {other!r} is not supported; linear, dynamic, llama3 and yarn are")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rotary) and self._arguments == other._arguments

    def __hash__(self) -> int:
        return hash(self._arguments)

    def table(self, positions: int) -> torch.Tensor:
        """Build the RoPE cache: each position's cosines, then its sines.

        It is always made on the CPU, so that every worker has the same bits.
        """
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self._inv_freq
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._attention_factor

    def widen(self, cos_sin: torch.Tensor) -> torch.Tensor:
        """Extend rows of the table to a whole head, with an angle of 0 for the pairs that do not rotate."""
        if self.width == self.head_width:
            return cos_sin
        (cos, sin), size = cos_sin.tensor_split(2, dim=1), (len(cos_sin), (self.head_width - self.width) // 2)
        return torch.cat([cos, cos.new_ones(size), sin, sin.new_zeros(size)], dim=1)

    def _interpolate(self, ramp: torch.Tensor, factor: float) -> None:
        """Blend each frequency with itself divided by `factor`, as far as `ramp` says."""
        ramp = ramp.clamp(0, 1)
        self._inv_freq = self._inv_freq / factor * ramp + self._inv_freq * (1 - ramp)

    def _scale_llama3(self, parameters: Mapping[str, Any]) -> None:
        rotations = parameters["original_max_position_embeddings"] * self._inv_freq / (2 * math.pi)
        low_freq, high_freq = parameters["low_freq_factor"], parameters["high_freq_factor"]
        self._interpolate((high_freq - rotations) / (high_freq - low_freq), parameters["factor"])

    def _scale_yarn(self, parameters: Mapping[str, Any]) -> None:
        original_length = parameters.get("original_max_position_embeddings") or self.max_positions
        factor = parameters.get("factor") or self.max_positions / original_length
        self.max_positions = max(self.max_positions, int(original_length * factor))

        def correction_dim(rotations: float) -> float:
            return self.width / 2 * math.log(original_length / (2 * math.pi * rotations), parameters["rope_theta"])

        first, last = (
            correction_dim(parameters.get("beta_fast") or 32),
            correction_dim(parameters.get("beta_slow") or 1),
        )
        if parameters.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        self._interpolate((torch.arange(self.width // 2) - first) / max(last - first, 1e-3), factor)

        mscale = partial(yarn_mscale, factor)
        if parameters.get("attention_factor") is not None:
            self._attention_factor = parameters["attention_factor"]
        elif parameters.get("mscale") and parameters.get("mscale_all_dim"):
            self._attention_factor = mscale(parameters["mscale"]) / mscale(parameters["mscale_all_dim"])
        else:
            self._attention_factor = mscale(1)


def yarn_mscale(factor: float, coefficient: float) -> float:
    """Return YaRN's magnitude correction for a context stretched by `factor`."""
    return 1 + 0.1 * coefficient * math.log(max(factor, 1))
