"""Forces the accepted length of drafts in the processes that have this folder on their PYTHONPATH.

The drafter runs and the model verifies as ever, but the answers are wrong. It is for measuring random weights.
"""

import os

import torch

from ekiden.engine.sampler import Sampler
from ekiden.kernels.sampling.sample import Draws

_LENGTH = float(os.environ["SYNTHETIC_ACCEPTANCE_LENGTH"])  # With the model's own token, as in vLLM.
_DRAFTS = int(os.environ["SYNTHETIC_DRAFTS"])
_append = Sampler._append


def _append_after_forcing(sampler: Sampler, drawn: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Make the drafts equal to the model's tokens or not, on the device, which must count as the host will."""
    if sampler._later_samples is not None:  # The probe of the numerics has no drafts.
        depth = (_DRAFTS - sampler._later_samples[: len(draws.rows)]).clamp_(min=0)
        is_right = depth + drawn[0] % 100 / 100 < _LENGTH - 1  # Random weights draw evenly.
        sampler._state.tokens[draws.rows, draws.positions] = drawn[0].where(is_right, drawn[0] ^ 1)
    return _append(sampler, drawn, draws)


Sampler._append = _append_after_forcing  # type: ignore[assignment]
