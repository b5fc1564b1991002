"""Mamba-2: a mixer that keeps a state of fixed size for each sequence. Each rank has some groups of its heads."""

from collections.abc import Sequence
from itertools import chain

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheGroup, Segment
from ekiden.core.errors import StartupError
from ekiden.kernels.ssm.gated_norm import gated_norm
from ekiden.kernels.ssm.mamba2 import SsmParams, StatePages, convolve, scan
from ekiden.models.layers import Batch, Mixer, StepSize
from ekiden.models.linear import Linear
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks


class Mamba(Mixer):
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        heads, width, depth = config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size
        groups, taps, hidden, ranks = config.n_groups, config.conv_kernel, config.hidden_size, weights.ranks
        if heads % groups or not 2 <= taps <= 16 or config.mamba_hidden_act != "silu":
            raise StartupError("Mamba layers need groups of equally many heads, a conv_kernel from 2 to 16, and silu")
        own_groups, inner = len(ranks.share(groups, "count of Mamba groups")), heads * width
        mixed = inner, groups * depth, groups * depth
        own_heads, own_inner, own_mixed = ranks.padded_share(heads), ranks.padded_share(inner), _shares(ranks, mixed)

        inputs = Shard((inner + sum(mixed) + heads, hidden), _shares(ranks, (inner, *mixed, heads)))
        self._in = Linear.fused(weights, {f"{name}.in_proj": inputs}, config.use_bias)
        self._taps = weights.take({f"{name}.conv1d.weight": Shard((sum(mixed), 1, taps), own_mixed)})[:, 0]
        self._bias = None
        if config.use_conv_bias:
            self._bias = weights.take({f"{name}.conv1d.bias": Shard((sum(mixed),), own_mixed)})
        rates, bias, D = (
            weights.take({f"{name}.{part}": Shard((heads,), own_heads)}, dtype=torch.float32)
            for part in ("A_log", "dt_bias", "D")
        )
        self._dynamics = SsmParams(rates, bias, D, *map(float, config.time_step_limit))
        self._gain = weights.take({f"{name}.norm.weight": Shard((inner,), own_inner)}).view(own_groups, -1)
        outputs = Shard((hidden, inner), None, own_inner)
        self._out = Linear.fused(weights, {f"{name}.out_proj": outputs}, config.use_bias)

        self._ranks, self._eps, self._widths = ranks, config.rms_norm_eps, [len(own_inner), len(own_mixed), len(rates)]
        self._shapes = torch.Size([taps - 1, len(own_mixed)]), torch.Size([len(own_heads), width, depth])
        self.linears = self._in, self._out
        segments = tuple(map(Segment, StatePages._fields, (shape.numel() for shape in self._shapes)))
        self.cache = [CacheGroup("state", 1, segments, torch.float32.itemsize, per_sequence=True)]

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> StatePages:
        shaped = (one[:, : shape.numel()].unflatten(1, shape) for one, shape in zip(pages, self._shapes, strict=True))
        return StatePages(*shaped)

    def write_cache(self, x: torch.Tensor, batch: Batch, pages: StatePages) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the heads' outputs, and their gates."""
        assert batch.ssm_metadata is not None
        gates, mixed, steps = self._in(x).split(self._widths, dim=1)
        mixed = convolve(mixed, self._taps, self._bias, pages.windows, batch.ssm_metadata)
        return scan(mixed, steps, self._dynamics, pages.states, batch.ssm_metadata), gates

    def __call__(self, x: torch.Tensor, batch: Batch, pages: StatePages) -> torch.Tensor:
        return self._ranks.all_reduce(self._out(gated_norm(*self.write_cache(x, batch, pages), self._gain, self._eps)))

    def working_bytes(self, size: StepSize) -> int:
        return 0 if size.on_gpu else 4 * (8 * size.tokens * self._widths[1] + 2 * self._shapes[1].numel())


def _shares(ranks: Ranks, sizes: Sequence[int]) -> Sequence[int]:
    """This rank's rows of a tensor that holds parts of these sizes end to end."""
    if ranks.size == 1:
        return range(sum(sizes))
    own = ((sum(sizes[:index]), ranks.padded_share(size)) for index, size in enumerate(sizes))
    return tuple(chain(*(range(start + share.start, start + share.stop) for start, share in own)))
