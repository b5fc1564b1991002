"""One rank of the collectives' and the latent tail's test: `python -m tests.parallel.tail_rank FOLDER RANK SIZE`."""

import os
import sys
from pathlib import Path

import torch

from ekiden.kernels.all_reduce import sum_tree_torch
from ekiden.models.latent_tail import LatentTail
from ekiden.models.tensor_files import list_tensors
from ekiden.models.weights import CpuWeights
from ekiden.parallel.ranks import Ranks
from tests.tail import CASES, HIDDEN, LATENT, TOKENS, assert_tail_close, parts_of, plain_form


def check_sums(ranks):
    """Both ways of exchanging give a row the bits of the whole tree of sums, also from several slices each."""
    parts = torch.randn(3 * ranks.size, 300, 1024, generator=torch.Generator().manual_seed(0))
    for dtype, slices in (torch.float32, 1), (torch.bfloat16, 2), (torch.bfloat16, 3):
        typed_parts = parts[: slices * ranks.size].to(dtype)
        own, expected = typed_parts.split(slices)[ranks.rank], sum_tree_torch(typed_parts)
        for rows in 1, 7, 300:
            assert torch.equal(ranks.all_reduce(own[:, :rows].clone()), expected[:rows])


def check_tail(ranks, path):
    weights = CpuWeights(torch.bfloat16, list_tensors([path]), ranks)
    for scale, eps in CASES:
        tail = LatentTail(weights, "up", "norm" if eps else None, HIDDEN, LATENT, eps)
        for tokens in TOKENS:
            routed, shared = parts_of(ranks.size, tokens, scale)
            actual = tail(routed[None, ranks.rank].clone(), shared[None, ranks.rank].clone())
            assert actual.is_contiguous()
            assert torch.equal(ranks.all_gather(actual), actual.expand(ranks.size, -1, -1))
            if ranks.rank == 0:
                assert_tail_close(actual, plain_form(routed, shared, path, eps))


if __name__ == "__main__":
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    group = Ranks.connect(rank, size, torch.distributed.FileStore(str(folder / "store"), size), "127.0.0.1", nccl=False)
    check_sums(group)
    check_tail(group, folder / "tail.safetensors")
    group.all_gather(torch.zeros(1))  # Nobody leaves while the first still compares.
    os._exit(0)  # As real ranks end. A thread of gloo that frees a tensor while Python finalises would abort.
