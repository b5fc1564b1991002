import pytest
import torch

from ekiden.kernels.activation import sigmoid_gate_torch, sigmoid_gate_triton
from ekiden.kernels.moe.clamped_gate import clamped_gate_torch, clamped_gate_triton


@pytest.mark.parametrize("gates", [1, 72])
def test_the_sigmoid_gate_agrees_with_its_torch_form(device, half, gates):
    x, wider = torch.randn(5, 72).to(device, half), torch.randn(5, 96).to(device, half)
    for form in sigmoid_gate_torch, sigmoid_gate_triton:
        torch.testing.assert_close(form(x, wider[:, :gates]), x * wider[:, :gates].sigmoid(), atol=0.02, rtol=0.02)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_clamped_gate_agrees_with_its_torch_form_and_hides_no_nan(device, half):
    x, biases = (torch.randn(rows, 144).to(device, half) * 2 for rows in (5, 3))
    x[0, 0] = x[1, 80] = torch.nan
    arguments = x, biases, torch.tensor([2, 0, 1, 2, 2], dtype=torch.int32, device=device), 1.702, 1.5
    actual = clamped_gate_triton(*arguments)
    torch.testing.assert_close(actual, clamped_gate_torch(*arguments), atol=0.02, rtol=0.02, equal_nan=True)
    assert actual.isnan().nonzero().tolist() == [[0, 0], [1, 8]]
