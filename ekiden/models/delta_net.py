"""Gated DeltaNet: linear attention, with a state of fixed size for each sequence. Each rank has some of its heads."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import Rows
from ekiden.kernels.ssm.delta_rule import CHUNK_TOKENS, DeltaPages, DeltaParams, delta_rule
from ekiden.kernels.ssm.gated_norm import gated_norm
from ekiden.kernels.ssm.mamba2 import convolve
from ekiden.models.layers import Batch, StepSize, check_activation
from ekiden.models.linear import Linear
from ekiden.models.recurrent import RecurrentMixer, local_rows
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


class GatedDeltaNet(RecurrentMixer):
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        check_activation(config)
        key_heads, heads, taps = (
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_conv_kernel_dim,
        )
        key_dim, value_dim, hidden = config.linear_key_head_dim, config.linear_value_head_dim, config.hidden_size
        if heads % key_heads or not 2 <= taps <= 16 or key_dim > 256:
            raise StartupError(
                "linear attention needs equally many value heads for each key head, keys of up to 256 values, and a "
                "linear_conv_kernel_dim from 2 to 16"
            )
        self._ranks, self._eps = weights.ranks, config.rms_norm_eps
        local_keys = len(weights.ranks.share(key_heads, "count of linear attention's key heads")) * key_dim
        local_heads, local_values = weights.ranks.padded_share(heads), weights.ranks.padded_share(heads * value_dim)
        sizes = key_heads * key_dim, key_heads * key_dim, heads * value_dim
        qkv_rows, by_head = local_rows(weights.ranks, sizes), Shard((heads, hidden), local_heads)

        qkv, z = Shard((sum(sizes), hidden), qkv_rows), Shard((sizes[2], hidden), local_values)
        self._qkvz = Linear.fused(weights, {f"{name}.in_proj_qkv": qkv, f"{name}.in_proj_z": z})
        self._ba = Linear.fused(weights, {f"{name}.in_proj_b": by_head, f"{name}.in_proj_a": by_head})
        self._conv_weight = weights.take({f"{name}.conv1d.weight": Shard((sum(sizes), 1, taps), qkv_rows)})[:, 0]
        self._params = DeltaParams(
            *(
                weights.take({f"{name}.{part}": Shard((heads,), local_heads)}, dtype=torch.float32)
                for part in DeltaParams._fields
            )
        )
        for_each_head = Shard((value_dim,), tuple(range(value_dim)) * len(local_heads))
        self._gamma = weights.take({f"{name}.norm.weight": for_each_head}).view(len(local_heads), -1)
        self._out = Linear.fused(weights, {f"{name}.out_proj": Shard((hidden, sizes[2]), None, local_values)})
        self.linears, self.scaling = (self._qkvz, self._ba, self._out), self._qkvz.scaling
        self._declare_state(
            windows=(taps - 1, len(qkv_rows)),
            states=(len(local_heads), key_dim, value_dim),
            inputs=(CHUNK_TOKENS, local_keys + len(local_values) + 2 * len(local_heads)),
        )

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> DeltaPages:
        return DeltaPages(*self._shaped(pages))

    def write_cache(self, x: Rows, batch: Batch, pages: DeltaPages) -> tuple[torch.Tensor, torch.Tensor]:
        """Advance the states. Returns the heads' outputs, and their gates."""
        qkv, z = self._qkvz(x).tensor_split([len(self._conv_weight)], dim=1)
        qkv = convolve(qkv, self._conv_weight, None, pages.conv_states, batch.ssm_metadata)
        return delta_rule(qkv, self._ba(x), self._params, pages, batch.ssm_metadata, batch.positions), z

    def __call__(self, x: Rows, batch: Batch, pages: DeltaPages) -> torch.Tensor:
        normed = gated_norm(*self.write_cache(x, batch, pages), self._gamma, self._eps, gates_first=False)
        return self._ranks.all_reduce(self._out(normed))

    def working_bytes(self, size: StepSize) -> int:
        return 0 if size.on_gpu else 4 * (8 * size.tokens * len(self._conv_weight) + 3 * self._shapes[1].numel())
