"""Kimi's tokenizer, built from its tiktoken vocabulary. The code that its checkpoints bring for that is never run."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from ekiden.core.checkpoint import TIKTOKEN_FILE, Checkpoint

# The split and the count of added tokens are in no data file, so they hold only for the class of this name.
_CLASS = "TikTokenTokenizer"
_ADDED_TOKENS = 256
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*"))
_SPLIT = "|".join(
    [r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)
_ROLES = "bos_token", "eos_token", "pad_token", "unk_token"


class _Converter(TikTokenConverter):  # type: ignore[misc]
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Read the file without the tiktoken package. Each line has a token in Base64, and its rank."""
        lines = map(bytes.split, filter(None, Path(tiktoken_url).read_bytes().splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError(f"{TIKTOKEN_FILE} lacks some of its tokens")
        return ranks


def has_only_tiktoken(checkpoint: Checkpoint) -> bool:
    """Whether the vocabulary is Kimi's, and no tokenizer.json has been made of it."""
    if checkpoint.find("tokenizer.json"):
        return False
    return checkpoint.read_json("tokenizer_config.json").get("tokenizer_class") == _CLASS


def read_tiktoken(checkpoint: Checkpoint, path: Path) -> PreTrainedTokenizerFast:
    """`from_pretrained` would read the file too, but split text as GPT-4 does."""
    config = checkpoint.read_json("tokenizer_config.json")
    backend: Tokenizer = _Converter(str(path), _SPLIT).converted()
    backend.add_tokens(_added_tokens(config, backend.get_vocab_size()))
    roles = {role: config[role] for role in _ROLES if config.get(role)}
    roles = {role: token["content"] if isinstance(token, dict) else token for role, token in roles.items()}
    file = checkpoint.find("chat_template.jinja")
    template = file.read_text("utf-8") if file else config.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def _added_tokens(config: dict[str, Any], first: int) -> list[AddedToken]:
    """Return the tokens that follow the file's. The config names only some, and the rest must keep their places."""
    named = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    # The config's ids are the only sign of a file that is cut off between two lines.
    if min(named, default=first) != first or max(named, default=first) >= first + _ADDED_TOKENS:
        raise ValueError(f"the added tokens of tokenizer_config.json do not follow the {first} of {TIKTOKEN_FILE}")
    reserved = {id_: {"content": f"<|reserved_token_{id_}|>"} for id_ in range(first, first + _ADDED_TOKENS)}
    return [
        AddedToken(token["content"], normalized=False, special=token.get("special", True))
        for token in (reserved | named).values()
    ]
