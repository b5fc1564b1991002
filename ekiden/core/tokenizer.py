"""Text and conversations to token ids and back, as transformers' AutoTokenizer does it for the same folder."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import chain
from typing import Any

import tokenizers
import transformers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ekiden.core import harmony, xtml
from ekiden.core.chat_template import BOUNDARY_VARIABLE, ChatTemplate, Message
from ekiden.core.checkpoint import TIKTOKEN_FILE, TOKENIZER_FILES, Checkpoint
from ekiden.core.errors import ContextLengthError, InvalidRequestError, StartupError
from ekiden.core.images import Kind
from ekiden.core.tiktoken_file import has_only_tiktoken, read_tiktoken
from ekiden.core.typed_tokens import TypedTokens, any_of

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
# For these model types, AutoTokenizer ignores the class that a checkpoint names.
_OWN_QWEN_CLASS = "qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"
_NO_CLASS = "mistral", "ministral", "mixtral", "glm4_moe", "minimax_m2", "kimi_k25", "kimi_linear"
# What ends a turn where that is not the tokenizer's end token: in Gemma 3, Gemma 4 and Kimi K3.
# After its calls, Gemma 4 goes on to open their results.
_TURN_ENDS = ("<end_of_turn>",), ("<turn|>", "<|tool_response>"), (xtml.END_OF_MESSAGE,)


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        loaded = _load(checkpoint)
        self.image_token_id: int | None = None
        self.placeholders: dict[Kind, int] = {}  # The token that stands for each kind of file that the model takes.
        if checkpoint.has_vision:
            # Gemma 3's template writes the token that begins an image, not the one that is repeated.
            key = "boi_token_index" if checkpoint.config.get("model_type") == "gemma3" else "image_token_id"
            if not isinstance(marker := checkpoint.config.get(key), int):
                raise StartupError(f"the config.json of {checkpoint.name} has no {key}")
            self.image_token_id = self.placeholders["image"] = marker
        if checkpoint.has_video:
            self.placeholders["video"] = checkpoint.config["video_token_id"]
        self.template = ChatTemplate(checkpoint, loaded)
        self._backend: tokenizers.Tokenizer = loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        specials = {id_: token.content for id_, token in added.items() if token.special}
        self.special_ids = frozenset(specials)
        self._unk_id = loaded.unk_token_id
        self.special_pattern = any_of(specials.values())
        # Kimi K3's tags are not marked as special, and yet its encoder lets no added token be typed.
        self._untypable = self.added_tokens.keys() if self.template.is_xtml else set(specials.values())
        self._typed = TypedTokens(self._untypable)
        self.has_byte_fallback = bool(getattr(self._backend.model, "byte_fallback", False))
        self._token_bytes: dict[tuple[int, bool], bytes] = {}
        self._longest_token = max(map(len, self._backend.get_vocab()))
        # transformers' generate heeds only the checkpoint's end tokens. The tokenizer's stands in where there are none.
        tokenizer_eos = () if loaded.eos_token_id is None else (loaded.eos_token_id,)
        self.completion_eos_token_ids = checkpoint.eos_token_ids or tokenizer_eos
        # A conversation or a grammar must also end with the assistant's turn, which many fine-tunes forget to list.
        turn_end: tuple[int, ...] = tokenizer_eos if tokenizer_eos and self._ends_turns_with(loaded.eos_token) else ()
        if self.template.is_harmony:
            turn_end = self.added_tokens[harmony.RETURN], self.added_tokens[harmony.CALL]
        for tokens in _TURN_ENDS:
            if self.added_tokens.keys() >= set(tokens) and self._ends_turns_with(tokens[0]):
                turn_end += tuple(self.added_tokens[token] for token in tokens)
        self.eos_token_ids = tuple(sorted({*self.completion_eos_token_ids, *turn_end}))

    @property
    def chat_template(self) -> str:
        """The chat template's source, or that of all if there are several."""
        return self.template.source

    def to_json(self) -> str:
        return self._backend.to_str()

    def prepare_for_chat(self) -> None:
        """Load now what the first typed special token would, as that holds the GIL for up to a second."""
        if self.chat_template:
            _ = self._aliased

    def decode(self, ids: Sequence[int]) -> str:
        # Unlike decode, the batch form lets other threads run.
        return self._backend.decode_batch([ids], skip_special_tokens=False)[0]

    def has_token(self, token: int) -> bool:
        """Whether the tokenizer knows the id. A model's vocabulary is often padded beyond its tokenizer's."""
        return self._backend.id_to_token(token) is not None

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """Return the UTF-8 that the token adds to a text. SentencePiece drops the space before a text's `first`."""
        if (token, first) not in self._token_bytes:
            self._token_bytes[token, first] = self._find_bytes(token, first)
        return self._token_bytes[token, first]

    def spell(self, token: int, first: bool = False) -> str:
        """Return `token_bytes` as text, with U+FFFD for a part of a character."""
        return self.token_bytes(token, first).decode(errors="replace")

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Encode a raw prompt, in which special tokens keep their meaning."""
        self.check_text("prompt", text, max_tokens)
        # Unlike encode, the batch form lets other threads run.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids if text else []

    def encode_markup(self, text: str) -> list[int]:
        """Encode a piece of a prompt that no user wrote."""
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def token_offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return where in a raw prompt each of its tokens starts. A token that `encode` adds takes no room."""
        offsets, reached = [], 0
        for start, end in self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets:
            # Some tokenizers leave a token's leading space out of its span.
            offsets.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return offsets

    def encode_chat(
        self,
        messages: Sequence[Message],
        max_tokens: int,
        variables: Mapping[str, Any] | None = None,
        today: date | None = None,
        **options: Any,
    ) -> list[int]:
        """Encode what `ChatTemplate.render` gives. A special token typed in any of its arguments stays plain text."""
        mark, boundary = _secret_mark(), _secret_mark()
        messages, variables, options = self._typed.hide([list(messages), variables, options], mark)
        marked = self.template.render(messages, variables, today, **options, **{BOUNDARY_VARIABLE: boundary})
        text = marked.replace(mark, "")
        self.check_text("messages", text.replace(boundary, ""), max_tokens)
        if text == marked:
            return _encode_pieces(self._backend, text.split(boundary))
        aliased, prefix, real_ids = self._aliased
        text = self._typed.pattern.sub(lambda found: prefix + found[0], marked).replace(mark, "")
        ids = _encode_pieces(aliased, text.split(boundary))
        if forged := self.special_ids.intersection(ids) - real_ids.keys() - {self._unk_id}:
            raise InvalidRequestError("messages", f"this tokenizer cannot take {self.spell(min(forged))} as text")
        return [real_ids.get(id_, id_) for id_ in ids]

    def check_text(self, field: str, text: str, max_tokens: int) -> None:
        """Refuse text that is not Unicode, or too long to be worth encoding."""
        if len(text) > max_tokens * self._longest_token:
            raise ContextLengthError(field, max_tokens, -(-len(text) // self._longest_token), whole=False)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(field, "holds a lone surrogate, which is not valid Unicode") from None

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, str, dict[int, int]]:
        """A copy that knows special tokens only behind a secret prefix; that prefix; the real ids of its added tokens.

        It encodes a prompt in one piece. Cut at the special tokens, each piece would get SentencePiece's leading space.
        """
        spec, prefix = json.loads(self.to_json()), secrets.token_hex(16)
        for token in spec["added_tokens"]:
            token["content"] = prefix * (token["content"] in self._untypable) + token["content"]
        aliased = tokenizers.Tokenizer.from_str(json.dumps(spec))
        real_ids = {token["content"]: token["id"] for token in spec["added_tokens"]}
        added = aliased.get_added_tokens_decoder()
        return aliased, prefix, {id_: real_ids[token.content] for id_, token in added.items()}

    def _find_bytes(self, token: int, first: bool) -> bytes:
        alone = self.decode([token])
        if "\N{REPLACEMENT CHARACTER}" in alone and (piece := self._backend.id_to_token(token)):
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if _BYTE_OF_SYMBOL.keys() >= set(piece):
                return bytes(map(_BYTE_OF_SYMBOL.__getitem__, piece))
        return (alone if first else self.decode([token, token])[len(alone) :]).encode()

    def _ends_turns_with(self, token: str) -> bool:
        answer = "unmistakable"
        for shape in str, lambda text: [{"type": "text", "text": text}]:
            messages = [{"role": "user", "content": shape("a")}, {"role": "assistant", "content": shape(answer)}]
            with suppress(InvalidRequestError):
                if token in self.template.render(messages, add_generation_prompt=False).partition(answer)[2]:
                    return True
        return False


def _secret_mark() -> str:
    """Return a text that no user can guess. It is digits, which a template's filters leave alone."""
    return str(10**19 + secrets.randbelow(10**19))


def _encode_pieces(backend: tokenizers.Tokenizer, pieces: list[str]) -> list[int]:
    return list(chain.from_iterable(piece.ids for piece in backend.encode_batch_fast(pieces, add_special_tokens=False)))


def _load(checkpoint: Checkpoint) -> PreTrainedTokenizerFast:
    is_tiktoken = has_only_tiktoken(checkpoint)
    vocabulary = checkpoint.require(TIKTOKEN_FILE if is_tiktoken else "tokenizer.json")
    for filename in TOKENIZER_FILES:
        checkpoint.find(filename)
    try:
        if is_tiktoken:
            return read_tiktoken(checkpoint, vocabulary)
        return _tokenizer_class(checkpoint).from_pretrained(checkpoint.folder)
    except Exception as error:  # tokenizers raises a bare Exception.
        raise StartupError(f"the tokenizer of {checkpoint.name} cannot be read: {error}") from None


def _tokenizer_class(checkpoint: Checkpoint) -> Any:
    """The class that AutoTokenizer picks for the architectures that are served. AutoTokenizer itself imports torch."""
    model_type = checkpoint.config.get("model_type", "")
    declared = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class")
    name = (declared or checkpoint.config.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type in _OWN_QWEN_CLASS or (model_type.startswith("qwen") and not name):
        name = "Qwen3_5Tokenizer" if model_type.startswith("qwen3_5") else "Qwen2Tokenizer"
    if model_type.startswith("gemma3") and not name:
        name = "GemmaTokenizer"
    if model_type in _NO_CLASS or (name == "LlamaTokenizer" and _is_byte_level(checkpoint)):
        return PreTrainedTokenizerFast
    found = getattr(transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedTokenizerFast) else PreTrainedTokenizerFast


def _is_byte_level(checkpoint: Checkpoint) -> bool:
    """Whether the tokenizer is byte-level BPE.

    DeepSeek's are, though they name Llama's class, which would make SentencePiece of them.
    """
    spec = checkpoint.read_json("tokenizer.json")
    return '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
