"""Text and conversations to token ids."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import signature
from itertools import groupby
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError, StartupError

_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_ERROR_LENGTH = 300


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require("tokenizer.json")
        for filename in _FILES:
            checkpoint.find(filename)
        try:
            self._templates = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
        except Exception as error:  # tokenizers raises a bare Exception.
            raise StartupError(f"the tokenizer of {checkpoint.name} cannot be read: {error}") from None
        self.image_token_id: int | None = None
        if checkpoint.has_vision:
            if not isinstance(marker := checkpoint.config.get("image_token_id"), int):
                raise StartupError(f"the config.json of {checkpoint.name} has no image_token_id")
            self.image_token_id = marker
            # The tokenizer's own template may be for text alone.
            if template := checkpoint.read_json("chat_template.json").get("chat_template"):
                self._templates.chat_template = template
        self._backend: tokenizers.Tokenizer = self._templates.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        specials = {id_: token.content for id_, token in added.items() if token.special}
        self.special_ids = frozenset(specials)
        self._special_id = {text: id_ for id_, text in specials.items()}
        longest_first = sorted(specials.values(), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._spellings: dict[int, str] = {}
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self.eos_token_ids = tuple(sorted({*checkpoint.eos_token_ids, self._templates.eos_token_id} - {None}))

    @property
    def chat_template(self) -> str:
        """Its source, or that of all if there are several."""
        return str(self._templates.chat_template or "")

    def to_json(self) -> str:
        return self._backend.to_str()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def spell(self, token: int) -> str:
        if token not in self._spellings:
            self._spellings[token] = self.decode([token])
        return self._spellings[token]

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, in which special tokens keep their meaning."""
        self._check("prompt", text, max_tokens)
        # Unlike encode, the batch form lets other threads run.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids if text else []

    def encode_markup(self, text: str) -> list[int]:
        """A piece of a prompt that no user wrote."""
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int,
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[int]:
        """A conversation, up to the assistant's turn. A special token typed in a message stays plain text.

        A content is text, or a list of texts in which None stands for an image. Each image becomes one token.
        `options` are those of transformers' `apply_chat_template`.
        """
        if not self._templates.chat_template:
            raise InvalidRequestError("messages", "this model has no chat template; send a prompt instead")
        self._check("messages", "".join("".join(filter(None, one["content"])) for one in messages), max_tokens)
        variables = variables or {}
        self._check("tools", json.dumps(options.get("tools"), ensure_ascii=False), max_tokens)
        self._check("chat_template_kwargs", "".join(map(str, variables.values())), max_tokens)
        if reserved := variables.keys() & {"messages", *signature(self._templates.apply_chat_template).parameters}:
            raise InvalidRequestError("chat_template_kwargs", f"{min(reserved)} is not a variable that may be set")
        # A mark inside each typed special token hides it from the search for the template's own.
        mark = secrets.token_hex(8)

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda found: found[0][0] + mark + found[0][1:], value)
            if isinstance(value, list):
                return list(map(hide, value))
            return {hide(key): hide(own) for key, own in value.items()} if isinstance(value, Mapping) else value

        shaped = [{**message, "content": self._shape_content(message["content"])} for message in messages]
        try:
            text = self._templates.apply_chat_template(
                hide(shaped), **hide(variables), **{"add_generation_prompt": True} | hide(options), tokenize=False
            )
        except (TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            cause = str(error)[:_ERROR_LENGTH]
            raise InvalidRequestError("messages", f"the model's chat template refused them: {cause}") from None
        self._check("messages", text, max_tokens)
        if mark not in text:
            return self.encode_markup(text)
        pieces = [piece.replace(mark, "") for piece in self._special.split(text)]
        plain = self._plain.encode_batch_fast(pieces[::2], add_special_tokens=False)
        ids = plain[0].ids
        for special, after in zip(pieces[1::2], plain[1:], strict=True):
            ids += [self._special_id[special], *after.ids]
        return ids

    def _shape_content(self, content: str | Sequence[str | None]) -> str | list[dict[str, str]]:
        """As the model's template wants it. Texts that touch are joined here, or they could spell a special token."""
        parts = [content] if isinstance(content, str) else content
        if self.image_token_id is None:
            return "\n".join(part or "" for part in parts)
        shaped: list[dict[str, str]] = []
        for is_image, run in groupby(parts or [""], lambda part: part is None):
            own = list(run)
            text = "".join(filter(None, own))
            shaped += [{"type": "image"}] * len(own) if is_image else [{"type": "text", "text": text}]
        return shaped

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer.from_str(self.to_json())
        plain.encode_special_tokens = True
        return plain

    def _check(self, field: str, text: str, max_tokens: int) -> None:
        if len(text) > max_tokens * self._longest_token:
            raise InvalidRequestError(field, f"{len(text)} characters exceed the context length of {max_tokens} tokens")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(field, "holds a lone surrogate, which is not valid Unicode") from None
