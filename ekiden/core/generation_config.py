"""The defaults of sampling in a checkpoint's generation config, read as transformers reads them."""

from collections.abc import Mapping
from typing import Any

from ekiden.core.errors import StartupError

_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
# Settings that would change the answer and cannot be honoured, with the value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None,
    "min_length": 0, "min_new_tokens": 0, "penalty_alpha": 0, "guidance_scale": 1, "begin_suppress_tokens": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}  # fmt: skip
_BANNED = -100


def read_sampling_defaults(config: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Return the fields of `SamplingParams` that the config sets, and refuse one that asks for what they cannot."""

    def refuse(key: str) -> StartupError:
        return StartupError(
            f"the generation config of {model} sets {key} to {config[key]!r:.100}, which is not supported. "
            "Serve a copy of the folder without it"
        )

    for key, neutral in _UNSUPPORTED.items():
        if config.get(key) not in (None, neutral):
            raise refuse(key)
    defaults = {name: config[name] for name in _SAME_NAMES if config.get(name) is not None}
    biases = {
        "sequence_bias": config.get("sequence_bias") or (),
        "bad_words_ids": [(ids, _BANNED) for ids in config.get("bad_words_ids") or ()],
        "suppress_tokens": [([id_], _BANNED) for id_ in config.get("suppress_tokens") or ()],
    }
    for key, entries in biases.items():
        for entry in entries:
            match entry:
                case [[int(id_)], bias] if isinstance(bias, int | float):
                    defaults.setdefault("logit_bias", {})[id_] = min(max(bias, _BANNED), -_BANNED)
                case _:
                    raise refuse(key)
    if config.get("stop_strings"):
        defaults["stop"] = config["stop_strings"]
    return defaults | ({"temperature": 0.0} if config.get("do_sample") is False else {})
