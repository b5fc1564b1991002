import pytest
import torch

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.rope import HeadNorm, rotate_and_cache_torch, rotate_and_cache_triton
from ekiden.kernels.mix_residuals import mix_residuals_torch, mix_residuals_triton
from ekiden.kernels.norm import add_norm_torch, add_norm_triton


@pytest.mark.parametrize("adding", [False, True])
def test_both_forms_of_the_norm_agree(device, half, adding):
    residual, update = torch.randn(2, 5, 576).to(half)
    weight, on_device = torch.randn(576).to(half), residual.to(device, copy=True)
    expected = add_norm_torch(residual, update if adding else None, weight, 1e-5)
    actual = add_norm_triton(on_device, update.to(device) if adding else None, weight.to(device), 1e-5)
    torch.testing.assert_close(actual.cpu(), expected)
    assert torch.equal(on_device.cpu(), residual)


@pytest.mark.parametrize("mix", [mix_residuals_torch, mix_residuals_triton])
def test_residuals_are_mixed_by_a_softmax_of_their_normed_scores(device, half, mix):
    values, query = torch.randn(4, 5, 72).to(device, half), torch.randn(72, device=device) / 4
    shares = (torch.nn.functional.rms_norm(values.float(), [72], eps=1e-5) @ query).softmax(dim=0)
    torch.testing.assert_close(
        mix(values[1:], values[0], query, 1e-5), (shares[..., None] * values).sum(dim=0).to(half)
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "span", "normed"),
    [(9, 3, 64, 64, ""), (16, 2, 80, 20, "qk"), (4, 2, 256, 64, "qk"), (4, 1, 512, 512, "qkv"), (4, 0, 32, 32, "qkv")],
)
def test_both_forms_of_rope_give_the_same_queries_and_cache(device, half, heads, kv_heads, width, span, normed):
    qkv, cos_sin = torch.randn(4, (heads + 2 * kv_heads) * width).to(half), torch.randn(4, 2, width // 2)
    cos_sin[:, :, span // 2 :] = torch.tensor([[1], [0]])
    gammas = torch.randn(2, width).to(half)
    indexes = [[3, 1, 0], [2, 0, 4]], [0, 0, 1, 1], [63, 64, 0, 130]

    def run(form, on):
        pool = torch.zeros(5, 2, kv_heads, 64, width, dtype=half, device=on)
        places = TokenPlaces(*(torch.tensor(values, dtype=torch.int32, device=on) for values in indexes), 64)
        norm = HeadNorm(*gammas.to(on), 1e-6, "v" in normed) if normed else None
        queries = form(qkv.to(on), cos_sin.flatten(1).to(on), norm, KVPages(pool[:, 0], pool[:, 1]), places, span)
        return queries.cpu(), pool.cpu()

    torch.testing.assert_close(run(rotate_and_cache_triton, device), run(rotate_and_cache_torch, "cpu"))
