"""Rotary position embeddings, and the scalings that stretch them over longer contexts."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ekiden.core.errors import StartupError


class Rotary:
    def __init__(self, parameters: Mapping[str, Any] | None, width: int, max_positions: int) -> None:
        """Without parameters, nothing turns."""
        self.width = width
        self.max_positions = max_positions
        self._amplitude = 1.0
        if parameters is None:
            self._speeds = torch.zeros(width // 2)
            return
        if not parameters.get("rope_theta"):
            raise StartupError("config.json must give a rope_theta above 0")
        self._speeds = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        if parameters.get("partial_rotary_factor", 1.0) != 1.0:
            raise StartupError("a partial_rotary_factor is not supported")
        match parameters.get("rope_type", "default"):
            case "default" | "dynamic":  # Dynamic scaling starts past max_positions, which is never served.
                pass
            case "linear":
                self._speeds /= parameters["factor"]
            case "llama3":
                self._scale_llama3(parameters)
            case "yarn":
                self._scale_yarn(parameters)
            case other:
                raise StartupError(f"the RoPE scaling {other!r} is not supported; linear, dynamic, llama3 and yarn are")

    def table(self, positions: int) -> torch.Tensor:
        """Each position's cosines, then its sines. Always made on the CPU, so that every worker has the same bits."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self._speeds
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._amplitude

    def _slow_down(self, share: torch.Tensor, factor: float) -> None:
        """Blend each speed with itself divided by `factor`."""
        share = share.clamp(0, 1)
        self._speeds = self._speeds / factor * share + self._speeds * (1 - share)

    def _scale_llama3(self, parameters: Mapping[str, Any]) -> None:
        revolutions = parameters["original_max_position_embeddings"] * self._speeds / (2 * math.pi)
        few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
        self._slow_down((many - revolutions) / (many - few), parameters["factor"])

    def _scale_yarn(self, parameters: Mapping[str, Any]) -> None:
        trained = parameters.get("original_max_position_embeddings") or self.max_positions
        factor = parameters.get("factor") or self.max_positions / trained
        self.max_positions = max(self.max_positions, int(trained * factor))

        def pair_that_makes(revolutions: float) -> float:
            return self.width / 2 * math.log(trained / (2 * math.pi * revolutions), parameters["rope_theta"])

        first, last = (
            pair_that_makes(parameters.get("beta_fast") or 32),
            pair_that_makes(parameters.get("beta_slow") or 1),
        )
        if parameters.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        self._slow_down((torch.arange(self.width // 2) - first) / max(last - first, 1e-3), factor)

        gain = partial(yarn_gain, factor)
        if parameters.get("attention_factor") is not None:
            self._amplitude = parameters["attention_factor"]
        elif parameters.get("mscale") and parameters.get("mscale_all_dim"):
            self._amplitude = gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])
        else:
            self._amplitude = gain(1)


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
