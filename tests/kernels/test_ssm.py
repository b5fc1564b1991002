import pytest
import torch

from ekiden.kernels.ssm.conv import convolve_torch, convolve_triton
from ekiden.kernels.ssm.gated_norm import gated_norm_torch, gated_norm_triton
from ekiden.kernels.ssm.mamba2 import SsmParams, scan_torch, scan_triton

HEADS, HEAD_DIM, D_STATE, GROUPS, TAPS = 4, 40, 12, 2, 4
CHANNELS = HEADS * HEAD_DIM + 2 * GROUPS * D_STATE
# One token, padding, a snapshot among the first tokens before drafts, and one at the end of more than a tile.
RUNS = [(0, 1, 3, 5, 0, 1), (0, 0, 6, 6, 0, 0), (1, 5, 0, 4, 2, 3), (6, 19, 1, 2, 19, 19)]


@pytest.fixture(params=[1, 2], ids="{} slices".format)
def layer(request, device, half):
    """Gives a function that runs both kernels, or both torch forms, on a pool with a gap between its slots."""
    taps, bias = torch.randn(CHANNELS, TAPS).to(device, half), torch.randn(CHANNELS).to(device, half)
    ssm = SsmParams(*torch.randn(3, HEADS, device=device), 1e-4, 3.0)

    def run(forms, projected, pool, runs):
        widths = [width // request.param for width in (HEADS * HEAD_DIM, GROUPS * D_STATE, GROUPS * D_STATE)]
        by_slice = pool[:, :-8].unflatten(1, (request.param, -1))
        conv_states, states = by_slice.tensor_split([(TAPS - 1) * sum(widths)], dim=2)
        runs = torch.tensor(runs, dtype=torch.int32, device=device)
        xBC = forms[0](projected[:, :CHANNELS], taps, bias, conv_states.unflatten(2, (TAPS - 1, -1)), runs, widths)
        return forms[1](xBC, projected[:, CHANNELS:], ssm, states.unflatten(2, (-1, HEAD_DIM, D_STATE)), runs)

    return run


@pytest.fixture
def inputs(device, half):
    projected = torch.randn(25, CHANNELS + HEADS).to(device, half)
    projected[:, CHANNELS:] *= 6
    return projected, torch.randn(7, (TAPS - 1) * CHANNELS + HEADS * HEAD_DIM * D_STATE + 8, device=device)


def test_the_kernels_agree_with_their_torch_forms_and_touch_only_their_slots(layer, inputs):
    projected, before = inputs
    ours, theirs = before.clone(), before.clone()
    out = layer((convolve_triton, scan_triton), projected, ours, RUNS)
    expected = layer((convolve_torch, scan_torch), projected, theirs, RUNS)
    torch.testing.assert_close(out, expected, atol=0.05, rtol=0.02)
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)
    assert (ours == before).all(dim=1).tolist() == [False] * 5 + [True] * 2


@pytest.mark.parametrize("forms", [(convolve_triton, scan_triton), (convolve_torch, scan_torch)])
def test_chunks_change_no_bit_and_a_snapshot_is_the_state_at_its_token(layer, inputs, forms):
    projected, whole = inputs
    pieces = whole.clone()
    expected = layer(forms, projected, whole, [(0, 25, 0, 1, 3, 25)])
    outs = [layer(forms, part, pieces, [(0, len(part), 0, 1, 0, len(part))]) for part in projected[:3].split([1, 2])]
    assert torch.equal(pieces[0, :-8], whole[1, :-8])
    outs += [layer(forms, part, pieces, [(0, len(part), 0, 1, 0, len(part))]) for part in projected[3:].split([1, 21])]
    assert torch.equal(torch.cat(outs), expected)
    assert torch.equal(pieces[0], whole[0])


@pytest.mark.parametrize("forms", [(convolve_triton, scan_triton), (convolve_torch, scan_torch)])
def test_drafts_get_their_outputs_and_leave_the_state_before_them(layer, inputs, forms):
    projected, drafting = inputs
    plain = drafting.clone()
    out = layer(forms, projected[:9], drafting, [(0, 9, 0, 1, 0, 2)])
    expected = [layer(forms, projected[:2], plain, [(0, 2, 0, 1, 0, 2)])]
    assert torch.equal(drafting, plain)
    expected.append(layer(forms, projected[2:9], plain, [(0, 7, 0, 1, 0, 7)]))
    assert torch.equal(out, torch.cat(expected))


@pytest.mark.parametrize("gates_first", [False, True])
def test_the_gated_norm_agrees_with_its_torch_form(device, half, gates_first):
    x, wider, gamma = (torch.randn(shape).to(device, half) for shape in ((5, 144), (5, 200), (3, 48)))
    arguments = x, wider[:, :144], gamma, 1e-5, gates_first
    torch.testing.assert_close(gated_norm_triton(*arguments), gated_norm_torch(*arguments), atol=0.02, rtol=0.02)
