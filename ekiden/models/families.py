"""The families of language models, by their model_type."""

from collections.abc import Callable, Set
from typing import NamedTuple

from transformers import PreTrainedConfig

from ekiden.models.deepseek import deepseek_v3, deepseek_v32, glm_moe_dsa
from ekiden.models.drafters.mtp import AFTER_THE_LAYERS, UNDER_MTP, MtpLayout
from ekiden.models.gemma3 import gemma3, normalize_gemma3_config
from ekiden.models.gemma4 import Gemma4, gemma4, normalize_gemma4_config
from ekiden.models.glm4_moe import glm4_moe
from ekiden.models.gpt_oss import gpt_oss
from ekiden.models.kimi_linear import kimi_linear, kimi_model, normalize_kimi_linear_config
from ekiden.models.llama import llama
from ekiden.models.minimax_m2 import minimax_m2, normalize_minimax_m2_config
from ekiden.models.mistral import mistral
from ekiden.models.mixtral import mixtral
from ekiden.models.model import Model
from ekiden.models.nemotron_h import nemotron_h, normalize_nemotron_h_config
from ekiden.models.qwen2 import qwen2
from ekiden.models.qwen3 import qwen3
from ekiden.models.qwen3_5 import normalize_qwen3_5_config, qwen3_5, qwen3_5_moe
from ekiden.models.qwen3_moe import qwen3_moe
from ekiden.models.sublayers import Architecture


class Family(NamedTuple):
    layers: Architecture
    normalize: Callable[[PreTrainedConfig], None] = lambda _: None  # Adds the fields that the shared layers read.
    layer_types: Set[str] = frozenset()  # Those that it has beside attention.
    partial_rope: bool = False
    mtp: MtpLayout | None = None
    model: Callable[..., Model] = Model  # If a pass begins or ends in a way of its own.


_QWEN3_5 = Family(qwen3_5, normalize_qwen3_5_config, {"linear_attention"}, partial_rope=True, mtp=UNDER_MTP)
FAMILIES = {
    "llama": Family(llama),
    "mistral": Family(mistral),
    "ministral": Family(mistral),
    "qwen2": Family(qwen2),
    "qwen3": Family(qwen3),
    "qwen3_moe": Family(qwen3_moe),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(layers=qwen3_5_moe),
    "mixtral": Family(mixtral),
    "deepseek_v3": Family(deepseek_v3, mtp=AFTER_THE_LAYERS),
    "deepseek_v32": Family(deepseek_v32, mtp=AFTER_THE_LAYERS),
    "gemma3_text": Family(gemma3, normalize_gemma3_config),
    "gemma4_text": Family(gemma4, normalize_gemma4_config, model=Gemma4),
    "glm4_moe": Family(glm4_moe, partial_rope=True, mtp=AFTER_THE_LAYERS),
    "glm_moe_dsa": Family(glm_moe_dsa, mtp=AFTER_THE_LAYERS),
    "gpt_oss": Family(gpt_oss),
    "kimi_linear": Family(kimi_linear, normalize_kimi_linear_config, {"linear_attention"}, model=kimi_model),
    "minimax_m2": Family(minimax_m2, normalize_minimax_m2_config, partial_rope=True),
    "nemotron_h": Family(nemotron_h, normalize_nemotron_h_config, {"linear_attention", "mlp", "moe"}),
}
