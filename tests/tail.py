"""The latent tail's cases, at Kimi K3's sizes, and its plain form."""

import torch
from safetensors.torch import load_file, save_file

HIDDEN, LATENT, TOKENS = 7168, 3584, (1, 5, 8, 16, 5)
# The scale of the routed part, and the norm's epsilon. In the first that part is nearly nothing. The last has no norm.
CASES = (0.01, 0.1), (1.0, 1e-5), (0.25, 0.0)


def write_tail(path):
    torch.manual_seed(0)
    tensors = {"up.weight": torch.randn(HIDDEN, LATENT) / LATENT**0.5, "norm.weight": 1 + 0.2 * torch.randn(LATENT)}
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path)
    return path


def parts_of(ranks, tokens, scale):
    """Every rank's routed and shared output."""
    generator = torch.Generator().manual_seed(tokens)
    routed, shared = (torch.randn(ranks, tokens, width, generator=generator) for width in (LATENT, HIDDEN))
    return (routed * scale).bfloat16(), shared.bfloat16()


def plain_form(routed, shared, path, eps):
    stored, latent = load_file(path), routed.float().sum(dim=0)
    if eps:
        latent = torch.nn.functional.rms_norm(latent, (LATENT,), stored["norm.weight"].float(), eps)
    return latent @ stored["up.weight"].float().T + shared.float().sum(dim=0)


def assert_tail_close(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected, atol=0.08, rtol=0.03)
