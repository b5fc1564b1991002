"""Logprobs of the sampled token and of the top tokens.

One program sums one row, and ties go to the lower id, so it is batch-invariant.
"""

import torch
import triton
import triton.language as tl

from ekiden.kernels.sampling.top_k_top_p import load_logits


def logprobs(logits: torch.Tensor, chosen: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return ids and logprobs, [rows, 1 + top]: the chosen token, then the likeliest in order."""
    return (logprobs_triton if logits.is_cuda else logprobs_torch)(logits, chosen, top)


def logprobs_torch(logits: torch.Tensor, chosen: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    remaining = logits.to(torch.float32, copy=True)
    ids = [chosen.long().unsqueeze(1)]
    for _ in range(top):
        ids.append(remaining.argmax(dim=1, keepdim=True))
        remaining.scatter_(1, ids[-1], -torch.inf)
    all_ids = torch.cat(ids, dim=1)
    return all_ids.int(), logits.float().log_softmax(dim=1).gather(1, all_ids)


def logprobs_triton(logits: torch.Tensor, chosen: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, vocab = logits.shape
    ids = logits.new_empty(rows, 1 + top, dtype=torch.int32)
    values = logits.new_empty(rows, 1 + top, dtype=torch.float32)
    _logprobs[(rows,)](logits, chosen, ids, values, top, vocab, 8192, num_warps=16)
    return ids, values


@triton.jit
def _next_best(row: tl.tensor, last: float, last_id: int, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Find the logit and id that follow `last` and `last_id` in the ranking."""
    best, best_ids = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = load_logits(row, ids, VOCAB)
        better = (x > best) & ((x < last) | ((x == last) & (ids > last_id)))
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    max_logit = tl.max(best)
    return max_logit, tl.min(tl.where(best == max_logit, best_ids, VOCAB - 1))


@triton.jit(do_not_specialize=["top"])
def _logprobs(
    logits: tl.tensor,
    chosen: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    top: int,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    max_logit, best_id = _next_best(row, float("inf"), -1, VOCAB, TILE)
    exp_sum = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB, TILE):
        exp_sum += tl.exp(load_logits(row, start + tl.arange(0, TILE), VOCAB) - max_logit)
    log_sum = tl.log(tl.sum(exp_sum))

    offset = tl.program_id(0) * (1 + top)
    token = tl.load(chosen + tl.program_id(0))
    tl.store(ids + offset, token)
    tl.store(values + offset, tl.load(row + token).to(tl.float32) - max_logit - log_sum)
    best = max_logit
    for rank in range(top):
        if rank > 0:
            best, best_id = _next_best(row, best, best_id, VOCAB, TILE)
        tl.store(ids + offset + 1 + rank, best_id)
        tl.store(values + offset + 1 + rank, best - max_logit - log_sum)
