import pytest
import torch

from ekiden.kernels.activation import (
    GEGLU,
    Activation,
    add_bias_triton,
    gate_torch,
    gate_triton,
    sigmoid_gate_torch,
    sigmoid_gate_triton,
    soft_cap_torch,
    soft_cap_triton,
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("gate", "soft_cap"), [(gate_torch, soft_cap_torch), (gate_triton, soft_cap_triton)])
def test_geglu_situ_and_the_soft_cap_follow_their_formulas(device, gate, soft_cap):
    x = torch.randn(5, 144, device=device) * torch.tensor([0.01, 1, 3, 30, 1000], device=device)[:, None]
    gates, up = x.chunk(2, dim=1)
    situ = 4 * (gates / 4).tanh() * gates.sigmoid() * 25 * (up / 25).tanh()
    geglu = torch.nn.functional.gelu(gates, approximate="tanh") * up
    torch.testing.assert_close(gate(x, GEGLU), geglu, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gate(x, Activation(gate_cap=4.0, up_cap=25.0)), situ, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(soft_cap(x.clone(), 30.0), 30 * (x / 30).tanh(), atol=1e-4, rtol=1e-4)


def test_the_sigmoid_gate_agrees_with_its_torch_form(device, half):
    x, wider = torch.randn(5, 72).to(device, half), torch.randn(5, 96).to(device, half)
    for form in sigmoid_gate_torch, sigmoid_gate_triton:
        torch.testing.assert_close(form(x, wider[:, :72]), x * wider[:, :72].sigmoid(), atol=0.02, rtol=0.02)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("gate", [gate_torch, gate_triton])
def test_the_clamped_gate_follows_its_formula_and_hides_no_nan(device, half, gate):
    x = torch.randn(5, 144).to(device, half) * 2
    x[0, 0] = x[1, 80] = torch.nan
    gates, up = x[:, :72].float().clamp(max=1.5), x[:, 72:].float().clamp(-1.5, 1.5)
    actual, expected = gate(x, Activation(1.702, limit=1.5)), gates * (1.702 * gates).sigmoid() * (up + 1)
    torch.testing.assert_close(actual, expected.to(half), atol=0.02, rtol=0.02, equal_nan=True)
    assert actual.isnan().nonzero().tolist() == [[0, 0], [1, 8]]


def test_the_kernel_adds_a_bias_as_pytorch_does(device, half):
    x, bias = torch.randn(5, 2100).to(device, half), torch.randn(2100).to(device, half)
    assert torch.equal(x + bias, add_bias_triton(x, bias))
