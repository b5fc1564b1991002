"""The check at start that a kernel's forms are batch-invariant, on this device and with this compiler.

A kernel chooses among forms, such as tile sizes, by the size of the batch. Its last form takes any batch, and is the
reference. If another gives other bits, the layer is pinned to the reference, which costs speed and changes no bit.
"""

from collections.abc import Callable

import torch

from ekiden.core.errors import StartupError

# Another order of summation changes only about one rounded output in a thousand.
_OUTPUTS = 2**17
_MAX_ROWS = 1024


def sample_rows(weight_shape: torch.Size, dtype: torch.dtype, device: torch.device, least: int = 64) -> torch.Tensor:
    """Make random inputs for a GEMM with such a weight: enough of them to show any difference."""
    columns, depth = weight_shape
    rows = min(max(_OUTPUTS // columns, least), _MAX_ROWS)
    return torch.randn(rows, depth, generator=torch.Generator(device).manual_seed(0), device=device).to(dtype)


def pin_form(kernel: str, run: Callable[[torch.Tensor, int], torch.Tensor], forms: int, x: torch.Tensor) -> int | None:
    """Return the reference form if any other differs from it, or None if `run(x, form)` may use them all."""
    reference = forms - 1
    expected = run(x, reference).roll(1, 0)  # So a row must also keep its bits in another place of its tile.
    agrees = [same_bits(run(x.roll(1, 0), form), expected) for form in range(forms)]
    if not agrees[reference]:
        raise no_invariant_form(kernel)
    return None if all(agrees) else reference


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are bitwise equal. Unlike `torch.equal`, this is true of a NaN and itself."""
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def no_invariant_form(kernel: str) -> StartupError:
    return StartupError(f"on this GPU and Triton, no form of {kernel} gives a token the same bits in every batch")
