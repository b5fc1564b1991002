from itertools import pairwise

import pytest
import torch

from ekiden.kernels.ssm import delta_hopper, delta_rule
from ekiden.kernels.ssm.delta_chunks import CHUNK_TOKENS, solve_chunks, solved_bytes
from ekiden.kernels.ssm.delta_rule import DeltaPages, DeltaParams, delta_rule_torch, delta_rule_triton

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, LENGTH = 2, 4, 24, 20, 70
KEYS, VALUES = KEY_HEADS * KEY_DIM, HEADS * VALUE_DIM
STATE = HEADS * KEY_DIM * VALUE_DIM
LIVE, SNAPSHOT = 1, 2
each_form = pytest.mark.parametrize("form", ["triton", "torch"])
# A head's decays for each token, their floor, and the TP slices.
PLAIN, KDA, KDA_WITH_FLOOR = (1, 0.0, 1), (KEY_DIM, 0.0, 2), (KEY_DIM, -5.0, 1)


class Sequence:
    def __init__(self, device, dtype, decays, floor, slices):
        self.gates, self.slices = HEADS * (1 + decays), slices
        self.qkv, self.ba = (torch.randn(LENGTH, width).to(device, dtype) for width in (2 * KEYS + VALUES, self.gates))
        self.ba[50:60, -1] = 20  # Such decays overflow if they are divided out.
        self.qkv[20:40], self.ba[20:40, :HEADS] = self.qkv[20], 9  # Equal keys are the worst case for the inverse.
        a_log, dt_bias = (torch.rand(size, device=device) * -4 for size in (HEADS, HEADS * decays))
        a_log[-1] = 0
        self.params = DeltaParams(a_log, dt_bias, floor)

    def new_pool(self):
        return torch.zeros(4, STATE + CHUNK_TOKENS * (KEYS + VALUES + self.gates) + 8, device=self.qkv.device)

    def pages(self, pool):
        states, inputs = pool[:, :-8].unflatten(1, (self.slices, -1)).tensor_split([STATE // self.slices], dim=2)
        return DeltaPages(None, states.unflatten(2, (-1, KEY_DIM, VALUE_DIM)), inputs.unflatten(2, (CHUNK_TOKENS, -1)))

    def run(self, form, pool, start, end, drafts=0):
        """Returns the outputs of these tokens, which lie after others and before padding."""
        pages, kept = self.pages(pool), end - start - drafts
        runs = [[0] * 6, [3, end - start, LIVE, SNAPSHOT, max(0, (start + kept) // 64 * 64 - start), kept]]
        runs, positions = (torch.tensor(one).to(pool.device, torch.int32) for one in (runs, range(start - 3, end + 1)))
        qkv, ba = (torch.cat([one[:3], one[start:end], one[:1]]) for one in (self.qkv, self.ba))
        if form == "torch":
            return delta_rule_torch(qkv, ba, self.params, pages.states, runs)[3:-1]
        return delta_rule_triton(qkv, ba, self.params, pages, runs, positions)[3:-1]


@pytest.mark.parametrize(("is_half", "kind"), [(False, PLAIN), (True, PLAIN), (False, KDA), (True, KDA_WITH_FLOOR)])
def test_the_chunked_kernel_agrees_with_the_recurrence_and_touches_only_its_slots(device, half, is_half, kind):
    sequence = Sequence(device, half if is_half else torch.float32, *kind)
    ours, theirs = sequence.new_pool(), sequence.new_pool()
    tolerance = {"atol": 0.01, "rtol": 0.02} if is_half else {"atol": 2e-5, "rtol": 1e-4}
    out = sequence.run("triton", ours, 0, LENGTH)
    torch.testing.assert_close(out, sequence.run("torch", theirs, 0, LENGTH), **tolerance)
    torch.testing.assert_close(ours[SNAPSHOT], theirs[SNAPSHOT], **tolerance)
    assert ours.any(dim=1).tolist() == [False, True, True, False]
    assert not ours[:, -8:].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_form
@pytest.mark.parametrize("kind", [PLAIN, KDA])
def test_chunks_and_rejected_drafts_change_no_bit_even_if_a_draft_is_not_finite(device, half, form, kind):
    sequence = Sequence(device, half, *kind)
    whole, pieces = sequence.new_pool(), sequence.new_pool()
    expected = sequence.run(form, whole, 0, LENGTH)
    for start, end in pairwise([0, 1, 2, 14, 16, 17, 50, 63, 65, 66]):
        right = sequence.qkv[end + 1].clone()
        sequence.qkv[end + 1, KEYS] = torch.inf
        out = sequence.run(form, pieces, start, end + 3, drafts=3)
        sequence.qkv[end + 1] = right
        assert torch.equal(out[:-2], expected[start : end + 1])
        assert out[-2:, : VALUES // KEY_HEADS].isnan().all()
    assert torch.equal(pieces[SNAPSHOT], whole[SNAPSHOT])
    pieces[LIVE] = whole[SNAPSHOT]
    assert torch.equal(sequence.run(form, pieces, 64, LENGTH), expected[64:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_form
@pytest.mark.parametrize("column", [0, KEYS], ids=["query", "key"])
def test_a_head_that_overflows_its_norm_gives_nan(device, form, column):
    sequence = Sequence(device, torch.float32, *PLAIN)
    sequence.qkv[2, column] = 1e30
    assert sequence.run(form, sequence.new_pool(), 0, 3).isnan().any(dim=1).tolist() == [False, False, True]


def test_the_runs_of_a_step_keep_their_chunks_apart_within_the_planned_memory(device, half, monkeypatch):
    sequence, spans, solved = Sequence(device, half, *PLAIN), [(15, 16), (15, 17), (15, 33)], []
    pool = sequence.new_pool()
    expected = sequence.run("triton", sequence.new_pool(), 0, 33)
    sequence.run("triton", pool, 0, 15)
    pool[:] = pool[LIVE].clone()
    runs = [[0, 1, 0, 0, 0, 1], [1, 2, 1, 0, 0, 2], [3, 18, 2, 0, 0, 18], [0] * 6]
    positions = torch.cat([torch.arange(*span) for span in spans]).to(device)
    monkeypatch.setattr(delta_rule, "solve_chunks", lambda *inputs: solved.extend(solve_chunks(*inputs)) or (*solved,))
    inputs = sequence.qkv[positions], sequence.ba[positions], sequence.params, sequence.pages(pool)
    out = delta_rule_triton(*inputs, torch.tensor(runs, device=device).int(), positions.int())
    assert torch.equal(out, expected[positions])
    assert sum(tensor.nbytes for tensor in solved) <= solved_bytes(len(positions), len(runs), HEADS, KEY_DIM, half)


@pytest.mark.gpu
@pytest.mark.parametrize(("decays", "slices"), [(1, 1), (128, 2)])
def test_hoppers_kernel_has_the_bits_of_the_plain_one(device, monkeypatch, decays, slices):
    heads, gates, counts = 16, 16 * (1 + decays), [1, 1, 4, 16, 17, 1, 300, 1500]
    params = DeltaParams(*(torch.rand(size, device=device) * -4 for size in (heads, heads * decays)))
    qkv, ba = (torch.randn(sum(counts), width, device=device).bfloat16() for width in (32 * 128, gates))
    sizes = heads * 128 * 128 // slices, CHUNK_TOKENS * (24 * 128 + gates) // slices

    def run():
        pool, starts, outputs = torch.zeros(17, slices, sum(sizes), device=device), [0] * len(counts), []
        states, inputs = pool.split(sizes, dim=2)
        pages = DeltaPages(None, states.unflatten(2, (-1, 128, 128)), inputs.unflatten(2, (CHUNK_TOKENS, -1)))
        for step in range(17):
            runs, positions = [], []
            for index, (start, count) in enumerate(zip(starts, counts, strict=True)):
                starts[index] += (kept := 1 if count == 4 else count)
                snapshot_after = max(0, starts[index] // 64 * 64 - start)
                runs.append([len(positions), count, 1 + index, 9 + index, snapshot_after, kept])
                positions += range(start, start + count)
            lists = (torch.tensor(one, device=device).int() for one in (runs + [[0] * 6] * (step * 9), positions))
            outputs.append(delta_rule_triton(qkv, ba, params, pages, *lists))
        return torch.cat([pool.flatten(), *map(torch.flatten, outputs)])

    with monkeypatch.context() as patch:
        patch.delattr(delta_rule, "_advance")
        on_hopper = run()
    monkeypatch.setattr(delta_hopper, "suits", lambda *_: False)
    assert torch.equal(run(), on_hopper)
