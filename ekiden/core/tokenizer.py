"""Text and conversations to token ids."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import tokenizers
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError, StartupError

_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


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
        self._backend: tokenizers.Tokenizer = self._templates.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        specials = {
            id_: token.content for id_, token in self._backend.get_added_tokens_decoder().items() if token.special
        }
        self.special_ids = frozenset(specials)
        self._special_id = {text: id_ for id_, text in specials.items()}
        longest_first = sorted(specials.values(), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._spellings: dict[int, str] = {}
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self.eos_token_ids = tuple(sorted({*checkpoint.eos_token_ids, self._templates.eos_token_id} - {None}))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def spell(self, token: int) -> str:
        if token not in self._spellings:
            self._spellings[token] = self.decode([token])
        return self._spellings[token]

    def encode(self, text: str, max_tokens: int) -> list[int]:
        """A raw prompt, in which special tokens keep their meaning."""
        self._check("prompt", text, max_tokens)
        # Unlike encode, the batch form lets other threads run.
        return self._backend.encode_batch_fast([text])[0].ids if text else []

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], max_tokens: int, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """A conversation, up to the assistant's turn. A special token typed in a message stays plain text."""
        if not self._templates.chat_template:
            raise InvalidRequestError("messages", "this model has no chat template; send a prompt instead")
        self._check("messages", "".join(text for message in messages for text in message.values()), max_tokens)
        variables = variables or {}
        self._check("chat_template_kwargs", "".join(map(str, variables.values())), max_tokens)
        if reserved := variables.keys() & {"messages", *signature(self._templates.apply_chat_template).parameters}:
            raise InvalidRequestError("chat_template_kwargs", f"{min(reserved)} is not a variable that may be set")
        # A mark inside each typed special token hides it from the search for the template's own.
        mark = secrets.token_hex(8)

        def hide(fields: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: self._special.sub(lambda found: found[0][0] + mark + found[0][1:], value)
                if isinstance(value, str)
                else value
                for key, value in fields.items()
            }

        try:
            text = self._templates.apply_chat_template(
                list(map(hide, messages)), **hide(variables), tokenize=False, add_generation_prompt=True
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidRequestError("messages", f"the model's chat template refused them: {error}") from None
        if mark not in text:
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        pieces = [piece.replace(mark, "") for piece in self._special.split(text)]
        plain = self._plain.encode_batch_fast(pieces[::2], add_special_tokens=False)
        ids = plain[0].ids
        for special, after in zip(pieces[1::2], plain[1:], strict=True):
            ids += [self._special_id[special], *after.ids]
        return ids

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

    def _check(self, field: str, text: str, max_tokens: int) -> None:
        if len(text) > max_tokens * self._longest_token:
            raise InvalidRequestError(field, f"{len(text)} characters exceed the context length of {max_tokens} tokens")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(field, "holds a lone surrogate, which is not valid Unicode") from None
