"""Linear attention by the gated delta rule, with a state of fixed size for each sequence. A rank has some heads."""

from abc import ABC
from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import sigmoid_gate
from ekiden.kernels.fp8 import Rows
from ekiden.kernels.norm import add_norm
from ekiden.kernels.ssm.conv import convolve
from ekiden.kernels.ssm.delta_chunks import CHUNK_TOKENS, solved_bytes
from ekiden.kernels.ssm.delta_rule import DeltaPages, DeltaParams, delta_rule
from ekiden.kernels.ssm.gated_norm import gated_norm
from ekiden.models.layers import Batch, StepSize, check_activation
from ekiden.models.linear import Linear, RowParallelLinear
from ekiden.models.recurrent import RecurrentMixer, local_rows
from ekiden.models.shards import Expected, Part, Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import Ranks


class _DeltaMixer(RecurrentMixer, ABC):
    """A short convolution over queries, keys and values, and then the delta rule."""

    def __init__(
        self, ranks: Ranks, conv_weight: torch.Tensor, params: DeltaParams, key_dim: int, value_dim: int
    ) -> None:
        taps = conv_weight.shape[2]
        channels, heads, decays = (len(own) // ranks.own_slices for own in (conv_weight, params.A_log, params.dt_bias))
        if not 2 <= taps <= 16 or key_dim > 256:
            raise StartupError("linear attention needs keys of up to 256 values, and a convolution of 2 to 16 tokens")
        keys, values = (channels - heads * value_dim) // 2, heads * value_dim
        self._ranks, self._params = ranks, params
        self._conv_weight, self._conv_widths = conv_weight[:, 0], (keys, keys, values)
        self._declare_state(
            ranks,
            windows=(taps - 1, channels),
            states=(heads, key_dim, value_dim),
            inputs=(CHUNK_TOKENS, keys + values + heads + decays),
        )

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> DeltaPages:
        return DeltaPages(*self._shaped(pages))

    def working_bytes(self, size: StepSize) -> int:
        rows = size.tokens * (len(self._conv_weight) + len(self._params.dt_bias))
        if not size.on_gpu:
            return 4 * (8 * rows + 3 * self._ranks.own_slices * self._shapes[1].numel())
        heads, width = len(self._params.A_log), max(self._shapes[1][1:])
        return 4 * rows + solved_bytes(size.tokens, size.requests, heads, width, self._conv_weight.dtype)

    def _advance(self, qkv: torch.Tensor, ba: torch.Tensor, batch: Batch, pages: DeltaPages) -> torch.Tensor:
        qkv = convolve(qkv, self._conv_weight, None, pages.conv_states, batch.ssm_metadata, self._conv_widths)
        return delta_rule(qkv, ba, self._params, pages, batch.ssm_metadata, batch.positions)


class GatedDeltaNet(_DeltaMixer):
    """Qwen3.5's, in which a head's whole state decays alike."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        check_activation(config)
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        key_dim, value_dim, hidden = config.linear_key_head_dim, config.linear_value_head_dim, config.hidden_size
        if heads % key_heads:
            raise StartupError("linear attention needs equally many value heads for each key head")
        self._eps = config.rms_norm_eps
        weights.ranks.share(key_heads, "count of linear attention's key heads")
        local_heads, local_values = weights.ranks.padded_share(heads), weights.ranks.padded_share(heads * value_dim)
        sizes = key_heads * key_dim, key_heads * key_dim, heads * value_dim
        qkv_rows, by_head = local_rows(weights.ranks, sizes), Shard((heads, hidden), local_heads)

        qkv, z = Shard((sum(sizes), hidden), qkv_rows), Shard((sizes[2], hidden), local_values)
        self._qkvz = Linear.fused(weights, {f"{name}.in_proj_qkv": qkv, f"{name}.in_proj_z": z})
        self._ba = Linear.fused(weights, {f"{name}.in_proj_b": by_head, f"{name}.in_proj_a": by_head})
        conv = weights.take({f"{name}.conv1d.weight": Shard((sum(sizes), 1, config.linear_conv_kernel_dim), qkv_rows)})
        a_log, dt_bias = (
            weights.take({f"{name}.{part}": Shard((heads,), local_heads)}, dtype=torch.float32)
            for part in ("A_log", "dt_bias")
        )
        super().__init__(weights.ranks, conv, DeltaParams(a_log, dt_bias), key_dim, value_dim)
        for_each_head = Shard((value_dim,), tuple(range(value_dim)) * len(local_heads))
        self._gamma = weights.take({f"{name}.norm.weight": for_each_head}).view(len(local_heads), -1)
        self._out = RowParallelLinear.load(weights, f"{name}.out_proj", hidden, sizes[2])
        self.linears, self.scaling = (self._qkvz, self._ba, self._out), self._qkvz.scaling

    def write_cache(self, x: Rows, batch: Batch, pages: DeltaPages) -> tuple[torch.Tensor, torch.Tensor]:
        """Advance the states. Returns the heads' outputs, and their gates."""
        qkv, z = self._qkvz(x).tensor_split([len(self._conv_weight)], dim=1)
        return self._advance(qkv, self._ba(x), batch, pages), z

    def __call__(self, x: Rows, batch: Batch, pages: DeltaPages) -> torch.Tensor:
        normed = gated_norm(*self.write_cache(x, batch, pages), self._gamma, self._eps, gates_first=False)
        return self._ranks.all_reduce(self._out(normed))


class KimiDeltaAttention(_DeltaMixer):
    """KDA, in which each row of a head's state decays at its own rate. Decays and gates have a low rank."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        heads, width, hidden = config.linear_num_heads, config.linear_head_dim, config.hidden_size
        options = getattr(config, "linear_attn_config", None) or {}
        own_heads = weights.ranks.share(heads, "count of linear attention's heads")
        rows = weights.ranks.padded_share(size := heads * width)

        def linear(module: str, shard: Shard) -> Linear:
            return Linear.fused(weights, {f"{name}.{module}": shard})

        def low_rank(module: str) -> list[Linear]:
            down = linear(f"{module}_a_proj", Shard((width, hidden)))
            return [down, linear(f"{module}_b_proj", Shard((size, width), rows))]

        wide, taps = Shard((size, hidden), rows), Shard((size, 1, config.linear_conv_kernel_dim), rows)
        self._qkv = Linear.fused(weights, {f"{name}.{part}_proj": wide for part in "qkv"})
        b_rows = own_heads if len(own_heads) > 1 else 2 * [*own_heads]  # oneDNN sums a lone row in another order.
        self._b, self._decays = linear("b_proj", Shard((heads, hidden), b_rows)), low_rank("f")
        self._gates = [linear("g_proj", wide)] if options.get("use_full_rank_gate") else low_rank("g")
        # Kimi K3's has more values than there are heads.
        stored = {f"{name}.A_log": Expected((heads,), squeezed=True, padded=True)}
        a_log = Part((len(own_heads),), stored, lambda all: all.flatten()[own_heads.start : own_heads.stop])
        if not isinstance(floor := options.get("gate_lower_bound") or 0, int | float) or floor > 0:
            raise StartupError(f"gate_lower_bound in config.json is {floor!r}, and must be below 0")
        params = DeltaParams(
            weights.take_parts([a_log], torch.float32),
            weights.take({f"{name}.dt_bias": Shard((size,), rows)}, dtype=torch.float32),
            float(floor),
        )
        conv = weights.take({f"{name}.{part}_conv1d.weight": taps for part in "qkv"})
        super().__init__(weights.ranks, conv, params, width, width)
        self._gamma, self._eps = weights.take({f"{name}.o_norm.weight": (width,)}), config.rms_norm_eps
        self._out = RowParallelLinear.load(weights, f"{name}.o_proj", hidden, size)
        self.linears, self.scaling = (self._qkv, self._b, *self._decays, *self._gates, self._out), self._qkv.scaling

    def write_cache(self, x: Rows, batch: Batch, pages: DeltaPages) -> torch.Tensor:
        """Advance the states. Returns the heads' outputs."""
        ba = torch.cat([self._b(x)[:, : len(self._params.A_log)], _through(self._decays, x)], dim=1)
        return self._advance(self._qkv(x), ba, batch, pages)

    def __call__(self, x: Rows, batch: Batch, pages: DeltaPages) -> torch.Tensor:
        out = self.write_cache(x, batch, pages)
        normed = add_norm(out.view(-1, len(self._gamma)), None, self._gamma, self._eps).view_as(out)
        return self._ranks.all_reduce(self._out(sigmoid_gate(normed, _through(self._gates, x))))


def _through(linears: Sequence[Linear], x: Rows) -> torch.Tensor:
    return linears[-1](_through(linears[:-1], x) if len(linears) > 1 else x)
