"""Gemma 4: Gemma 3's layers, with wider heads where there is no window, and a scale on each layer's output.

The large models add experts or take their keys as values. The small ones have an embedding for each layer, and their
last layers read the KV cache of earlier ones.
"""

from typing import Any

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import gate
from ekiden.kernels.fp8 import Rows, unquantized
from ekiden.kernels.moe.routing import choose_experts
from ekiden.kernels.norm import add_norm
from ekiden.models.attention import Attention
from ekiden.models.experts import GATED_NAMES, Experts
from ekiden.models.gemma3 import Sandwich, layer_config, normalize_gemma_config
from ekiden.models.layers import Batch, GatedMlp, Mlp, Norm, layer_index, read_activation
from ekiden.models.linear import Linear
from ekiden.models.matrices import take_plain
from ekiden.models.model import Model
from ekiden.models.shards import Expected, Part, Shard
from ekiden.models.sublayers import HiddenState, Sublayer
from ekiden.models.vocabulary import Embedding
from ekiden.models.weights import Weights


def gemma4(config: PreTrainedConfig, weights: Weights, name: str) -> tuple[Sublayer, Sublayer]:
    config, index, bias = layer_config(config, name), layer_index(name), config.attention_bias
    borrows = index >= config.num_hidden_layers - config.num_kv_shared_layers
    attention = Attention(
        config, weights, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, head_norm=True, value_norm=True, scale=1.0,
        keys_as_values=config.attention_k_eq_v and config.layer_types[index] == "full_attention", borrows=borrows,
    )  # fmt: skip
    inner = config.intermediate_size * (2 if borrows and config.use_double_wide_mlp else 1)
    mlp = GatedMlp(config, weights, f"{name}.mlp", bias=False, inner=inner)
    return (
        Sandwich(config, weights, name, "input_layernorm", attention, "post_attention_layernorm"),
        _FeedForward(config, weights, name, mlp),
    )


def normalize_gemma4_config(config: PreTrainedConfig) -> None:
    normalize_gemma_config(config)
    if not config.enable_moe_block:
        config.num_experts = config.top_k_experts = config.moe_intermediate_size = 1
    config.num_experts_per_tok = config.top_k_experts


class Gemma4(Model):
    """It keeps each token's inputs for the layers: the mean of an embedding, and of a projection of the usual one."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, *parts: Any, **options: Any) -> None:
        super().__init__(config, weights, *parts, **options)
        for mixer in self.mixers.values():
            self.lender(mixer)  # It refuses a layer that has none.
        self._width, self._padding, self._eps = (
            config.hidden_size_per_layer_input,
            config.pad_token_id,
            config.rms_norm_eps,
        )
        if not self._width:
            return
        size, all_widths = config.vocab_size_per_layer_input, config.num_hidden_layers * self._width
        if size < config.vocab_size:
            raise StartupError("vocab_size_per_layer_input in config.json must be at least vocab_size")
        if self.images and self._padding not in range(size):
            raise StartupError("pad_token_id in config.json must be a token, as it stands for an image's in each layer")
        self._table = Embedding(weights, "model.embed_tokens_per_layer.weight", size, all_widths, self._width**0.5)
        projection = {"model.per_layer_model_projection": Shard((all_widths, self.hidden_size))}
        self._projection = Linear.fused(weights, projection)
        self._gamma = weights.take({"model.per_layer_projection_norm.weight": (self._width,)})
        self.linears.append(self._projection)
        self.values_per_token += (4 + weights.ranks.size) * all_widths

    def embed(self, tokens: torch.Tensor, batch: Batch) -> HiddenState:
        state = super().embed(tokens, batch)
        if self._width:
            own = self._table(tokens.masked_fill(batch.images.rows >= 0, self._padding) if batch.images else tokens)
            projected = self._projection(state.residual).mul_(self.hidden_size**-0.5).view(-1, self._width)
            normed = add_norm(projected, None, self._gamma, self._eps).view_as(own)
            state.kept = normed.add_(own).mul_(2**-0.5).unflatten(1, (-1, self._width))
        return state


class _FeedForward(Sandwich):
    """A layer's second half, and then its own input and its scale."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, mlp: GatedMlp) -> None:
        if config.enable_moe_block:
            super().__init__(
                config, weights, name, None, _Moe(config, weights, name, mlp), "post_feedforward_layernorm"
            )
        else:
            super().__init__(config, weights, name, "pre_feedforward_layernorm", mlp, "post_feedforward_layernorm")
        self._index, self._scale = layer_index(name), weights.take({f"{name}.layer_scalar": (1,)})
        if width := config.hidden_size_per_layer_input:
            self._gate = Linear.fused(weights, {f"{name}.per_layer_input_gate": Shard((width, config.hidden_size))})
            self._out = Linear.fused(weights, {f"{name}.per_layer_projection": Shard((config.hidden_size, width))})
            self._out_norm = Norm(config, weights, f"{name}.post_per_layer_input_norm")
            self._activation, self.linears = read_activation(config), (*self.linears, self._gate, self._out)

    def leave(self, state: HiddenState, output: torch.Tensor) -> None:
        super().leave(state, output)
        if state.kept is not None:
            gate_up = torch.cat([self._gate(state.settle()), state.kept[:, self._index]], dim=1)
            state.update = self._out_norm.of(self._out(gate(gate_up, self._activation)))
        state.settle().mul_(self._scale)


class _Moe(Mlp):
    """Experts beside the MLP. It takes the residual, as each of these and the router has its own norms."""

    scaling = None

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, mlp: GatedMlp) -> None:
        count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self._mlp, self._ranks, self._top_k, self._eps = mlp, weights.ranks, config.top_k_experts, config.rms_norm_eps
        if self._top_k > count:
            raise StartupError(f"config.json sends a token to {self._top_k} experts, and has only {count}")
        self._before_mlp, self._after_mlp, self._before_experts, self._after_experts = (
            Norm(config, weights, f"{name}.{side}_feedforward_layernorm{number}")
            for side, number in (("pre", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2"))
        )
        gamma = Part((hidden,), {f"{name}.router.scale": Expected((hidden,))}, lambda own: own.float() * hidden**-0.5)
        self._router_gamma = weights.take_parts([gamma], torch.float32)
        self._router = Linear(take_plain(weights, {f"{name}.router.proj": Shard((count, hidden))}))
        self._scales = weights.take({f"{name}.router.per_expert_scale": (count,)}, dtype=torch.float32)
        self._experts = Experts(weights, f"{name}.experts", count, hidden, inner, GATED_NAMES, read_activation(config))
        self.linears = *mlp.linears, self._router, *self._experts.linears
        self.values_per_token = self._top_k * self._experts.values_per_assignment + 2 * count + 4 * hidden

    def __call__(self, x: Rows) -> torch.Tensor:
        x = unquantized(x)
        dense = self._after_mlp.of(self._mlp(self._before_mlp(x, None, self._mlp.scaling)))
        ids, shares = choose_experts(self._router(add_norm(x, None, self._router_gamma, self._eps)), self._top_k, True)
        routed = self._experts(self._before_experts(x, None, self._experts.scaling), ids, shares * self._scales[ids])
        return dense.add_(self._after_experts.of(self._ranks.all_reduce(routed)))

    def check(self, dtype: torch.dtype) -> list[str]:
        return self._experts.check(dtype, self._top_k)
