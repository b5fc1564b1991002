"""One rank's place among those that share a model, and the collectives between them."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from ekiden.core.errors import StartupError
from ekiden.core.network import confine_nccl, find_interface
from ekiden.kernels.all_reduce import sum_ranks

dist: Any = distributed  # Its classes are not typed.
# Ranks wait this long for the slowest to load. A dead or frozen one is noticed by its channel instead.
_WAIT = timedelta(hours=2)
# Up to here one exchange of everything is faster than two of a share each.
_SMALL_BYTES = 2**20


@dataclass(frozen=True)
class Ranks:
    """Without a backend it only says who keeps which share, as a plan needs."""

    rank: int = 0
    size: int = 1
    backend: Any = None

    @classmethod
    def connect(cls, rank: int, size: int, store: Any, own_address: str, nccl: bool) -> "Ranks":
        """Join the others. Whichever the backend, its sockets listen only on the interface of `own_address`."""
        if nccl:
            confine_nccl(find_interface(own_address))
            settings = dist.ProcessGroupNCCL.Options()
            settings._timeout = _WAIT
            return cls(rank, size, dist.ProcessGroupNCCL(store, rank, size, settings))
        options: Any = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=own_address)], _WAIT
        return cls(rank, size, dist.ProcessGroupGloo(store, rank, size, options))

    def share(self, count: int, what: str) -> range:
        if count % self.size:
            raise StartupError(f"--tp is {self.size}, which does not divide the model's {what} of {count}")
        return self.padded_share(count)

    def padded_share(self, count: int) -> range:
        """All are equally long, so the last may reach past the end."""
        length = -(-count // self.size)
        return range(self.rank * length, (self.rank + 1) * length)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """[ranks, *x.shape]"""
        out = x.new_empty(self.size, *x.shape)
        self.backend._allgather_base(_as_bytes(out), _as_bytes(x)).wait()
        return out

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Only bytes are exchanged. Each value is added up in the order of the ranks, whatever the size of `x`."""
        if self.size == 1:
            return x
        if x.nbytes * self.size <= _SMALL_BYTES or x.shape[-1] % self.size:
            return sum_ranks(self.all_gather(x).flatten(1)).view(x.shape)
        parts = torch.empty_like(x)
        self.backend.alltoall_base(_as_bytes(parts), _as_bytes(x), [], []).wait()
        return self.all_gather(sum_ranks(parts.view(self.size, -1))).view(x.shape)


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).view(torch.uint8)
