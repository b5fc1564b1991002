import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ekiden.kernels.sampling.logprobs import logprobs_torch, logprobs_triton
from ekiden.kernels.sampling.sample import Draws, mix, sample_torch, sample_triton
from ekiden.kernels.sampling.top_k_top_p import find_thresholds
from tests.distributions import assert_follows

# Temperature, top-k, top-p, min-p.
SETTINGS = [(1, 0, 1, 0), (0.5, 0, 1, 0), (1.5, 7, 1, 0), (1, 0, 0.8, 0), (1, 0, 1, 0.1), (0.8, 12, 0.9, 0.02)]


def draws(settings, device="cpu"):
    """The tables are in reverse order."""
    positions = torch.arange(len(settings), dtype=torch.int32, device=device)
    table = torch.tensor(settings, dtype=torch.float32, device=device).flip(0)
    return Draws(-(positions.long() % 3), table, positions.flip(0), positions)


def expected_distribution(logits, temperature, top_k, top_p, min_p):
    scores = logits[None].double() / temperature
    for warper in TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warper(None, scores)
    return scores[0].softmax(dim=0)


def test_the_noise_is_splitmix64():
    outputs = mix(np.array([1234567], np.uint64), np.arange(3, dtype=np.uint64))
    assert outputs.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_torch_form_draws_from_the_distribution_that_transformers_defines(settings):
    logits = torch.randn(50) * 1.5
    chosen = sample_torch(logits.expand(6000, -1), draws([settings] * 6000))[0]
    assert_follows(chosen, expected_distribution(logits, *settings))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS)
def test_the_kernel_draws_from_the_distribution_that_transformers_defines(device, settings):
    logits = torch.randn(9001) * 3
    chosen = sample_triton(logits.to(device).repeat(100_000, 1), draws([settings] * 100_000, device))[0]
    assert_follows(chosen, expected_distribution(logits, *settings))


def test_both_forms_draw_the_same_tokens(device, half):
    settings = [*SETTINGS, (0, 0, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1), (100, 9000, 0.999, 0)] * 2
    logits = (torch.randn(len(settings), 9001) * 3).to(half)
    hidden = logits.clone().index_fill_(1, torch.arange(5, 50), -torch.inf)
    chosen = sample_triton(hidden.to(device), draws(settings, device), logits.to(device))
    assert chosen.tolist() == sample_torch(hidden, draws(settings), logits).tolist()


@pytest.mark.parametrize("shape", ["peaked", "flat", "mostly ties", "few allowed", "the best in one lane"])
def test_the_thresholds_keep_what_transformers_keeps_wherever_the_candidates_suffice_or_not(device, shape):
    logits = torch.randn(20_000, generator=torch.Generator().manual_seed(0)) * (0.3 if shape == "flat" else 4)
    if shape == "mostly ties":
        logits[10:] = logits.min()
    elif shape == "few allowed":
        logits[7:] = -torch.inf
    elif shape == "the best in one lane":
        logits[5::8192] += 30
    settings = [(1, 2, 1, 0), (0.7, 50, 0.9, 0), (1, 0, 0.9, 0), (1, 9000, 1, 0)]
    drawn = draws(settings, device)
    thresholds = find_thresholds(logits.to(device).repeat(len(settings), 1), drawn.settings, drawn.rows)
    for threshold, row in zip(thresholds.tolist(), settings, strict=True):
        lowest_kept = logits[expected_distribution(logits, *row) > 0].min()
        kept = int(((logits >= threshold) & logits.isfinite()).sum())
        assert kept == pytest.approx(int((logits >= lowest_kept).sum()), rel=2e-4), "float32 may round a long sum"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [(0, 0, 1, 0), (1, 5, 0.9, 0.1)])
def test_a_logit_that_is_not_finite_invalidates_its_row_alone_which_still_gives_a_valid_id(device, settings):
    logits, settings = torch.randn(6, 9001), [settings] * 6
    expected = sample_torch(logits, draws(settings))[0, 1]
    logits[0], logits[2] = torch.nan, -torch.inf
    logits[3, 9000], logits[4, 4096], logits[5, 7] = torch.nan, torch.inf, -torch.inf
    for chosen, invalid in (
        sample_triton(logits.to(device), draws(settings, device)),
        sample_torch(logits, draws(settings)),
    ):
        assert chosen[1] == expected
        assert invalid.tolist() == [1, 0, 1, 1, 1, 1]
        assert all(0 <= token < 9001 for token in chosen.tolist())


def test_masking_tokens_invalidates_no_row_and_hides_no_nan(device):
    raw, settings = torch.randn(2, 9001), [(1, 0, 1, 0)] * 2
    raw[1, 5000] = torch.nan
    hidden = raw.clone().index_fill_(1, torch.arange(10, 9001), -torch.inf)
    on_device = sample_triton(hidden.to(device), draws(settings, device), raw.to(device))
    for chosen, invalid in on_device, sample_torch(hidden, draws(settings), raw):
        assert (int(chosen[0]) < 10, invalid.tolist()) == (True, [0, 1])


@pytest.mark.parametrize("top", [0, 5])
def test_logprobs_rank_ties_by_id(device, half, top):
    logits, chosen = torch.randn(2, 9001).to(half), torch.tensor([7, 9000], dtype=torch.int32)
    logits[:, [8500, 3, 308]] = 9
    ranked = logits.float().sort(dim=1, descending=True, stable=True).indices[:, :top]
    expected_ids = torch.cat([chosen[:, None], ranked], dim=1)
    for ids, values in logprobs_triton(logits.to(device), chosen.to(device), top), logprobs_torch(logits, chosen, top):
        assert ids.tolist() == expected_ids.tolist()
        torch.testing.assert_close(values.cpu(), logits.float().log_softmax(dim=1).gather(1, expected_ids))
