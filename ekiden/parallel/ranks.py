"""A TP rank's shard of the model, and the collectives between ranks: all-gather and a batch-invariant all-reduce."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from ekiden.core.errors import StartupError
from ekiden.core.network import confine_nccl, find_interface
from ekiden.kernels.all_reduce import sum_tree

dist: Any = distributed  # Its classes are not typed.
# Ranks wait this long for the slowest to download and load. A dead or frozen one is noticed by its channel instead.
WAIT_FOR_RANKS = timedelta(hours=2)
# Up to this size a one-shot all-reduce (one all-gather) is faster than a two-shot one (all-to-all, then all-gather).
_ONE_SHOT_BYTES = 2**20


class IndivisibleError(StartupError):
    """The model cannot be cut into this many slices."""


@dataclass(frozen=True)
class Ranks:
    """This rank's place in its TP group. Without a backend it only computes shards, as a plan needs."""

    rank: int = 0
    size: int = 1
    backend: Any = None
    tp_slices: int = 0  # Into how many slices all the ranks together cut a sum, if not one each.
    expert_parallel: bool = False  # Whether a slice has some whole experts, and not a part of each.

    @property
    def slices(self) -> int:
        return self.tp_slices or self.size

    @property
    def own_slices(self) -> int:
        return self.slices // self.size

    @classmethod
    def connect(cls, rank: int, size: int, store: Any, local_address: str, nccl: bool) -> "Ranks":
        """Join the process group. NCCL's or gloo's sockets listen only on the interface of `local_address`."""
        store.set_timeout(WAIT_FOR_RANKS)  # NCCL connects at its first collective, under the store's timeout.
        if nccl:
            confine_nccl(find_interface(local_address))
            settings = dist.ProcessGroupNCCL.Options()
            settings._timeout = WAIT_FOR_RANKS
            return cls(rank, size, dist.ProcessGroupNCCL(store, rank, size, settings))
        options: Any = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=local_address)]
        options._timeout = WAIT_FOR_RANKS
        return cls(rank, size, dist.ProcessGroupGloo(store, rank, size, options))

    @property
    def flag(self) -> str:
        """The flag that has set `slices`."""
        return "--tp-slices" if self.own_slices > 1 else "--tp"

    def share(self, count: int, what: str) -> range:
        """This rank's shard of `count` items. `what` names them in the error if they do not divide evenly."""
        if count % self.slices:
            raise IndivisibleError(f"{self.flag} is {self.slices}, which does not divide the model's {what} of {count}")
        return self.padded_share(count)

    def padded_share(self, count: int) -> range:
        """This rank's shard of `count` items, padded: all are equally long, so the last may reach past the end."""
        length = -(-count // self.size)
        return range(self.rank * length, (self.rank + 1) * length)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's `x`, as [ranks, *x.shape]."""
        out = x.new_empty(self.size, *x.shape)
        self.backend._allgather_base(_as_bytes(out), _as_bytes(x)).wait()
        return out

    def all_reduce(self, partials: torch.Tensor) -> torch.Tensor:
        """Sum every rank's [slices, tokens, width] to [tokens, width]. This is batch-invariant, which NCCL's is not.

        The backend only moves bytes. A rank sends the sums of whole subtrees, so no TP size changes a bit.
        """
        if self.size == 1:
            return sum_tree(partials)
        subtrees = list(map(sum_tree, partials.split(len(partials) & -len(partials))))
        if len(subtrees) > 1:
            return sum_tree(self.all_gather(torch.stack(subtrees)).flatten(0, 1))
        (x,) = subtrees
        if x.nbytes * self.size <= _ONE_SHOT_BYTES or x.shape[-1] % self.size:
            return sum_tree(self.all_gather(x))
        parts = torch.empty_like(x)
        self.backend.alltoall_base(_as_bytes(parts), _as_bytes(x), [], []).wait()
        return self.all_gather(sum_tree(parts.view(self.size, -1))).view(x.shape)


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).view(torch.uint8)
