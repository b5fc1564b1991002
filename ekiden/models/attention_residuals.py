"""Attention residuals, as in Kimi K3. Layers form blocks, and the residual sums only the outputs of its own block.

The embedding counts as the first block. Each sublayer takes a learned mix of the finished blocks and the residual.
"""

from typing import Any

import torch
from transformers import PreTrainedConfig

from ekiden.kernels.fp8 import Rows
from ekiden.kernels.mix_residuals import mix_residuals
from ekiden.models.layers import Batch, Mixer, Mlp, Norm, layer_index
from ekiden.models.model import Model
from ekiden.models.shards import Expected, Part
from ekiden.models.sublayers import HiddenState, Sublayer
from ekiden.models.weights import Weights


class _Mix:
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, layers_begun: int) -> None:
        self.blocks, self._eps = -(-layers_begun // config.attn_res_block_size), config.rms_norm_eps
        shape = (config.hidden_size,)
        sources = {f"{name}_{part}.weight": Expected(shape, squeezed=True) for part in ("proj", "norm")}
        query = Part(shape, sources, lambda query, gamma: query.float().flatten() * gamma.float())
        self._query = weights.take_parts([query], torch.float32)

    def __call__(self, state: HiddenState) -> torch.Tensor:
        assert state.kept is not None
        residual = state.settle()
        return mix_residuals(state.kept[: self.blocks], residual, self._query, self._eps) if self.blocks else residual


class MixingSublayer(Sublayer):
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, body: Mixer | Mlp) -> None:
        super().__init__(None, body)
        index, is_mlp = layer_index(name), not isinstance(body, Mixer)
        mix, norm = ("mlp", "post_attention") if is_mlp else ("self_attention", "input")
        self._mix = _Mix(config, weights, f"{name}.{mix}_res", index + is_mlp)
        self._input_norm = Norm(config, weights, f"{name}.{norm}_layernorm")
        self._starts_block = not is_mlp and index % config.attn_res_block_size == 0

    def enter(self, state: HiddenState) -> Rows:
        return self._input_norm(self._mix(state), None, self.body.scaling)

    def leave(self, state: HiddenState, output: torch.Tensor) -> None:
        if self._starts_block:
            assert state.kept is not None
            state.kept[self._mix.blocks], state.residual = state.residual, output
        else:
            state.update = output


class MixingModel(Model):
    def __init__(self, config: PreTrainedConfig, weights: Weights, *parts: Any, **options: Any) -> None:
        super().__init__(config, weights, *parts, **options)
        self._mix = _Mix(config, weights, "model.output_attn_res", config.num_hidden_layers)
        self.values_per_token += (self._mix.blocks + 2) * self.hidden_size

    def embed(self, tokens: torch.Tensor, batch: Batch) -> HiddenState:
        state = super().embed(tokens, batch)
        state.kept = state.residual.new_empty(self._mix.blocks, *state.residual.shape)
        return state

    def final_norm(self, state: HiddenState) -> torch.Tensor:
        state.residual = self._mix(state)
        return super().final_norm(state)
