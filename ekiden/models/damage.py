"""Refuses values that no trained model has, as a flipped bit or a failed conversion leaves them."""

import math

import torch

from ekiden.core.errors import StartupError
from ekiden.models.tensor_files import StoredTensor

# No trained weight comes near this. One that does would overflow a norm in every request.
LARGEST_WEIGHT = 2.0**40
_BOUNDS = "_min", "_max"  # Of Gemma 4's clipped layers, which are infinite unless they were set.
_DIVISOR = "global_scale"  # NVFP4's, which is the larger the smaller the weights are.


def check_values(values: torch.Tensor, stored: StoredTensor) -> float:
    """Return the largest magnitude, and refuse one that this tensor should not have."""
    if not (found := largest(values[~values.isinf()] if stored.name.endswith(_BOUNDS) else values)) < math.inf:
        raise StartupError(f"{stored} holds a value that is not finite")
    if found >= LARGEST_WEIGHT and not stored.name.endswith((*_BOUNDS, _DIVISOR)):
        raise StartupError(f"{stored} holds a value of {found:.0e}, so the file is damaged")
    return found


def largest(values: torch.Tensor) -> float:
    """The largest magnitude, or NaN. It uses reductions, which need no memory of the tensor's size."""
    if not (values.numel() and values.is_floating_point()):
        return 0.0
    if values.dtype is torch.float8_e4m3fn:  # Its NaNs are the greatest byte of each sign, and the rest are small.
        return 0.0 if values.view(torch.int8).amax() < 0x7F and values.view(torch.uint8).amax() < 0xFF else math.nan
    return float(torch.maximum(-values.amin(), values.amax()))
