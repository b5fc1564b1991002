"""EAGLE-3: a Llama layer over three of the target's hidden states, whose LM head has only the commonest tokens.

It reads the authors' layout, which SpecForge, AngelSlim and ModelOpt keep, and that of speculators.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import Rows, Scaling, unquantized
from ekiden.kernels.norm import add_norm
from ekiden.models.attention import Attention
from ekiden.models.drafters.head import NO_LOGIT, DraftHead
from ekiden.models.layers import GatedMlp, Norm
from ekiden.models.linear import Linear
from ekiden.models.model import Model
from ekiden.models.registry import parse_config
from ekiden.models.shards import Expected, Part, Shard
from ekiden.models.sublayers import HiddenState, Sublayer
from ekiden.models.vocabulary import Embedding, LmHead, Vocabulary
from ekiden.models.weights import Weights

_LAYER = "layers.0"
_LAYER_FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "max_position_embeddings", "rope_theta", "rope_scaling",
    "rope_parameters",
)  # fmt: skip


def is_eagle3(config: Mapping[str, Any]) -> bool:
    named = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    return "draft_vocab_size" in config or "eagle3" in named.lower()


class Eagle3(DraftHead):
    def __init__(self, checkpoint: Checkpoint, stored: Collection[str], weights: Weights, target: Model) -> None:
        """`stored` names the checkpoint's tensors, if they are known: a config does not tell of the optional ones."""
        fields = checkpoint.config | (checkpoint.config.get("eagle_config") or {})
        layer = fields.get("transformer_layer_config") or fields
        sizes = {name: layer[name] for name in _LAYER_FIELDS if layer.get(name) is not None}
        config = parse_config(checkpoint.name, sizes | {"model_type": "llama", "vocab_size": target.vocab_size})
        hidden, bias = config.hidden_size, config.attention_bias
        theirs = fields.get("target_hidden_size") or hidden, layer.get("vocab_size") or target.vocab_size
        if theirs != (target.hidden_size, target.vocab_size):
            raise StartupError(
                f"{checkpoint.name} drafts for a model of width {theirs[0]} with {theirs[1]} tokens, and this one has "
                f"{target.hidden_size} and {target.vocab_size}"
            )
        if config.num_hidden_layers != 1 or not fields.get("use_aux_hidden_state", True):
            raise StartupError(f"{checkpoint.name} is not supported: a head must be one layer over auxiliary states")

        norm = partial(Norm, config, weights)
        attention = Attention(
            config, weights, f"{_LAYER}.self_attn", qkv_bias=bias, out_bias=bias, input_width=2 * hidden,
            head_norm=f"{_LAYER}.self_attn.q_norm.weight" in stored,
        )  # fmt: skip
        mlp = GatedMlp(config, weights, f"{_LAYER}.mlp", bias=config.mlp_bias)
        self._input_norm, self._hidden_norm = norm(f"{_LAYER}.input_layernorm"), norm(f"{_LAYER}.hidden_norm")
        sublayers = [Sublayer(self._join, attention), Sublayer(norm(f"{_LAYER}.post_attention_layernorm"), mlp)]
        head_size = fields.get("draft_vocab_size") or target.vocab_size
        has_head = head_size != target.vocab_size or "lm_head.weight" in stored
        has_embedding = hidden != target.hidden_size or "embed_tokens.weight" in stored
        vocabulary = Vocabulary(
            Embedding(weights, "embed_tokens.weight", target.vocab_size, hidden)
            if has_embedding
            else target.vocabulary.embed,
            LmHead.load(weights, head_size, hidden) if has_head else target.vocabulary.head,
        )
        super().__init__(config, weights, vocabulary, sublayers, "norm")

        self.taps = tuple(target.layer_starts[index] for index in _tapped_layers(checkpoint, target))
        tapped_width, self._eps = len(self.taps) * target.hidden_size, config.rms_norm_eps
        self._fc = Linear.fused(weights, {"fc": Shard((hidden, tapped_width))})
        self.linears.append(self._fc)
        self._whole_norm = (
            weights.take({"input_norm.weight": (tapped_width,)}) if fields.get("norm_before_fc") else None
        )
        parts = range(len(self.taps) if fields.get("fc_norm") else 0)
        self._part_norms = [weights.take({f"fc_norm.{index}.weight": (target.hidden_size,)}) for index in parts]
        self._norms_residual = fields.get("norm_before_residual", "speculators_model_type" in fields)
        self._norms_output = fields.get("norm_output")
        self._target_ids = None
        if head_size != target.vocab_size or "d2t" in stored:
            to_ids = partial(_target_ids, vocab_size=target.vocab_size)
            d2t = Part((head_size,), {"d2t": Expected((head_size,), ("I64", "I32"))}, to_ids)
            self._target_ids = weights.take_parts([d2t], torch.int64)

    def combine(self, tapped: torch.Tensor) -> torch.Tensor:
        if self._whole_norm is not None:
            tapped = add_norm(tapped, None, self._whole_norm, self._eps)
        if self._part_norms:
            parts = zip(tapped.chunk(len(self.taps), dim=1), self._part_norms, strict=True)
            tapped = torch.cat([add_norm(part.contiguous(), None, gamma, self._eps) for part, gamma in parts], dim=1)
        return self._fc(tapped)

    def enter(self, hidden: torch.Tensor, next_tokens: torch.Tensor, positions: torch.Tensor) -> HiddenState:
        return HiddenState(hidden, self.vocabulary.embed(next_tokens))

    def leave(self, state: HiddenState) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self.final_norm(state)
        return normed, normed if self._norms_output else state.residual

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Its logits in the places of the target's tokens, so that each meets the target's noise."""
        own = super().logits(hidden)
        if self._target_ids is None:
            return own
        return own.new_full((len(own), self.vocab_size), NO_LOGIT).index_copy_(1, self._target_ids, own)

    def _join(self, hidden: torch.Tensor, embeddings: torch.Tensor | None, _: Scaling | None) -> Rows:
        """Stand in for the first norm: attention takes the embeddings beside the hidden states, not their sum."""
        assert embeddings is not None
        normed = unquantized(self._hidden_norm(hidden, None, None))
        if self._norms_residual:
            hidden.copy_(normed)
        return torch.cat([unquantized(self._input_norm(embeddings, None, None)), normed], dim=1)


def _tapped_layers(checkpoint: Checkpoint, target: Model) -> list[int]:
    """The target's layers whose inputs it reads. In `eagle_config`, trainers name the layers before those."""
    count, key = len(target.layer_starts) - 1, "eagle_aux_hidden_state_layer_ids"
    outputs = (checkpoint.config.get("eagle_config") or {}).get(key) or ()
    layers = checkpoint.config.get(key) or [layer + 1 for layer in outputs] or [2, count // 2, count - 3]
    if len(set(layers)) < len(layers) or not set(layers) <= set(range(count + 1)):
        raise StartupError(f"{checkpoint.name} reads the layers {layers} of its target, and this one has {count}")
    return sorted(layers)


def _target_ids(offsets: torch.Tensor, vocab_size: int) -> torch.Tensor:
    return (offsets + torch.arange(len(offsets))).clamp(0, vocab_size - 1)
