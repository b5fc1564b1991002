"""A finite row whose squares overflow must leave every norm as NaN, which fails its request, and not as zeros."""

import pytest
import torch

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.mla_rope import RopeLayout, rotate_rows_torch, rotate_rows_triton
from ekiden.kernels.attention.rope import HeadNorm, rotate_and_cache_torch, rotate_and_cache_triton
from ekiden.kernels.mix_residuals import mix_residuals_torch, mix_residuals_triton
from ekiden.kernels.moe.latent_tail import add_projection_torch, add_projection_triton
from ekiden.kernels.norm import add_norm_torch, add_norm_triton
from ekiden.kernels.ssm.gated_norm import gated_norm_torch, gated_norm_triton
from ekiden.kernels.vision import rope as vision_rope
from ekiden.kernels.vision.norm import normalize_torch, normalize_triton
from ekiden.kernels.vision.packed import Packed
from ekiden.kernels.vision.pool import Pooling, pool_patches_torch, pool_patches_triton

ROWS, WIDTH, EPS = 3, 64, 1e-6
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def packed(x):
    return Packed(ROWS, x.new_tensor([ROWS], dtype=torch.int32), (ROWS,))


def residual(x, ones, in_triton):
    return (add_norm_triton if in_triton else add_norm_torch)(x, None, ones[0], EPS)


def gated(x, ones, in_triton):
    return (gated_norm_triton if in_triton else gated_norm_torch)(x, ones, ones[:1], EPS, False)


def mixed(x, ones, in_triton):
    return (mix_residuals_triton if in_triton else mix_residuals_torch)(x[None], ones, ones[0], EPS)


def latent(x, ones, in_triton):
    layout = RopeLayout(WIDTH // 2, True, ones[0, : WIDTH // 2])
    return (rotate_rows_triton if in_triton else rotate_rows_torch)(x[:, None], ones[:, :32].contiguous(), layout)


def tail(x, ones, in_triton):
    out, weight = torch.zeros_like(x), torch.eye(WIDTH, device=x.device)
    (add_projection_triton if in_triton else add_projection_torch)(out, x, weight, ones[0], EPS)
    return out


def patch(x, ones, in_triton):
    norm = ones[0], ones[1], EPS
    return normalize_triton(x, *norm, packed(x)) if in_triton else normalize_torch(x, *norm)


def patch_head(x, ones, in_triton):
    qkv, norm = x.repeat(1, 3), vision_rope.HeadNorm(ones[:2], EPS)
    if in_triton:
        vision_rope.rotate_patches_triton(qkv, ones, packed(x), norm)
    else:
        vision_rope.rotate_patches_torch(qkv, ones, norm)
    return qkv


def pooled(x, _, in_triton):
    return (pool_patches_triton if in_triton else pool_patches_torch)(x, Pooling(EPS), packed(x))


def head(part):
    def queries_and_cache(x, ones, in_triton):
        qkv = torch.cat([x if name == part else ones for name in "qkv"], dim=1)
        pool = x.new_zeros(2, 1, 1, 64, WIDTH)
        indexes = (x.new_tensor(values, dtype=torch.int32) for values in ([[0]], [0] * ROWS, range(ROWS)))
        form = rotate_and_cache_triton if in_triton else rotate_and_cache_torch
        queries = form(qkv, ones, HeadNorm(*ones[:2], EPS, True), KVPages(*pool), TokenPlaces(*indexes, 64), WIDTH)
        return torch.cat([queries[:, 0], *pool[:, 0, 0, :ROWS]], dim=1)

    return queries_and_cache


@pytest.mark.parametrize("in_triton", [False, True], ids=["torch", "triton"])
@pytest.mark.parametrize("norm", [residual, gated, mixed, latent, tail, patch, patch_head, pooled, *map(head, "qkv")])
def test_only_the_row_that_overflows_is_nan(device, norm, in_triton):
    x = torch.randn(ROWS, WIDTH, device=device if in_triton else "cpu")
    x[1, :2] = x.new_tensor([1e19, -1e19]) * 1.5
    assert norm(x, torch.ones_like(x), in_triton).flatten(1).isnan().any(dim=1).tolist() == [False, True, False]
