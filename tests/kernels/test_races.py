"""A race in a kernel spoils a result too seldom for a test of values to catch it, so these read the compiled code."""

import re

import pytest
import torch

from ekiden.kernels.gemm import kernel
from ekiden.kernels.moe import latent_tail
from ekiden.models.linear import Linear, choose_forms
from tests.matrices import random_matrix

pytestmark = pytest.mark.gpu


def assert_each_dot_is_awaited(function, computes_its_operand):
    compiled = (binary.asm["ptx"] for binary in function.device_caches[0][0].values())
    texts = [ptx for ptx in compiled if re.search(computes_its_operand, ptx)]
    assert texts
    assert not any(re.search(r"wgmma\.wait_group\.sync\.aligned [1-9]", ptx) for ptx in texts)


@pytest.mark.parametrize(
    ("form", "instruction"), [("nvfp4", r"mul\.bf16x2"), ("int4-128", r"sub\.bf16x2"), ("fp8", r"\.e4m3x2")]
)
def test_no_dot_is_in_flight_while_the_next_weights_are_unpacked(device, half, form, instruction):
    assert not choose_forms([Linear(random_matrix(form, 256, 2048, half, device))], half, range(0))
    assert_each_dot_is_awaited(kernel._gemm, instruction)


def test_no_dot_is_in_flight_while_the_next_latents_are_scaled(device, half):
    out, latent, weight = torch.randn(3, 512, 512, device=device).to(half)
    latent_tail.add_projection(out, latent, weight, weight[0], 1e-5)
    assert_each_dot_is_awaited(latent_tail._add_projection, "rsqrt")
