"""Mamba-2: an SSM layer, with a state of fixed size for each sequence. Each rank has some groups of its heads."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import Rows
from ekiden.kernels.ssm.conv import convolve
from ekiden.kernels.ssm.gated_norm import gated_norm
from ekiden.kernels.ssm.mamba2 import SCAN_TOKENS, SsmParams, StatePages, scan
from ekiden.models.invariance import same_bits
from ekiden.models.layers import Batch, StepSize
from ekiden.models.linear import Linear, RowParallelLinear
from ekiden.models.recurrent import RecurrentMixer, local_rows
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights


class Mamba(RecurrentMixer):
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        heads, head_dim, d_state = config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size
        groups, taps, hidden, ranks = config.n_groups, config.conv_kernel, config.hidden_size, weights.ranks
        if heads % groups or not 2 <= taps <= 16 or config.mamba_hidden_act != "silu":
            raise StartupError("Mamba layers need groups of equally many heads, a conv_kernel from 2 to 16, and silu")
        local_groups, inner = len(ranks.share(groups, "count of Mamba groups")), heads * head_dim
        xBC_sizes = inner, groups * d_state, groups * d_state
        local_heads, local_inner = ranks.padded_share(heads), ranks.padded_share(inner)
        conv_rows = local_rows(ranks, xBC_sizes)

        in_shard = Shard((inner + sum(xBC_sizes) + heads, hidden), local_rows(ranks, (inner, *xBC_sizes, heads)))
        self._in_proj = Linear.fused(weights, {f"{name}.in_proj": in_shard}, config.use_bias)
        self._conv_weight = weights.take({f"{name}.conv1d.weight": Shard((sum(xBC_sizes), 1, taps), conv_rows)})[:, 0]
        self._conv_bias = None
        if config.use_conv_bias:
            self._conv_bias = weights.take({f"{name}.conv1d.bias": Shard((sum(xBC_sizes),), conv_rows)})
        A_log, dt_bias, D = (
            weights.take({f"{name}.{part}": Shard((heads,), local_heads)}, dtype=torch.float32)
            for part in ("A_log", "dt_bias", "D")
        )
        self._ssm = SsmParams(A_log, dt_bias, D, *map(float, config.time_step_limit))
        self._gamma = weights.take({f"{name}.norm.weight": Shard((inner,), local_inner)}).view(local_groups, -1)
        self._out_proj = RowParallelLinear.load(weights, f"{name}.out_proj", hidden, inner, config.use_bias)

        self._ranks, self._eps, self._scan_tokens = ranks, config.rms_norm_eps, SCAN_TOKENS
        self._widths = [len(local_inner), len(conv_rows), len(A_log)]
        self._conv_widths = [size // ranks.slices for size in xBC_sizes]
        windows, states = (taps - 1, sum(self._conv_widths)), (heads // ranks.slices, head_dim, d_state)
        self._declare_state(ranks, windows=windows, states=states)
        self.linears, self.scaling = (self._in_proj, self._out_proj), self._in_proj.scaling

    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> StatePages:
        return StatePages(*self._shaped(pages))

    def write_cache(self, x: Rows, batch: Batch, pages: StatePages) -> tuple[torch.Tensor, torch.Tensor]:
        """Advance the convolution and SSM states. Returns the heads' outputs, and their gates."""
        gates, xBC, dt = self._in_proj(x).split(self._widths, dim=1)
        xBC = convolve(
            xBC, self._conv_weight, self._conv_bias, pages.conv_states, batch.ssm_metadata, self._conv_widths
        )
        return scan(xBC, dt, self._ssm, pages.ssm_states, batch.ssm_metadata, self._scan_tokens), gates

    def __call__(self, x: Rows, batch: Batch, pages: StatePages) -> torch.Tensor:
        return self._ranks.all_reduce(
            self._out_proj(gated_norm(*self.write_cache(x, batch, pages), self._gamma, self._eps))
        )

    def check(self, dtype: torch.dtype) -> list[str]:
        """Compare the scan of several tokens at a time with that of one, which every token takes if they differ."""
        device, count = self._gamma.device, 4 * SCAN_TOKENS
        noise = torch.randn(
            count, sum(self._widths[1:]), generator=torch.Generator(device).manual_seed(0), device=device
        )
        xBC, dt = noise.to(dtype).split(self._widths[1:], dim=1)
        metadata = torch.tensor([[0, count, 0, 0, 0, count]], dtype=torch.int32, device=device)

        def run(tokens: int) -> list[torch.Tensor]:
            states = torch.zeros(1, self._ranks.own_slices, *self._shapes[1], device=device)
            return [scan(xBC.contiguous(), dt, self._ssm, states, metadata, tokens), states]

        agrees = all(map(same_bits, run(SCAN_TOKENS), run(1)))
        self._scan_tokens = SCAN_TOKENS if agrees else 1
        return [] if agrees else ["the Mamba scan"]

    def working_bytes(self, size: StepSize) -> int:
        return (
            0
            if size.on_gpu
            else 4 * (8 * size.tokens * self._widths[1] + 2 * self._ranks.own_slices * self._shapes[1].numel())
        )
