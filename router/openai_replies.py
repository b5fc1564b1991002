"""Generated pieces in the shapes of OpenAI's completion and chat replies."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from itertools import accumulate
from typing import Any, ClassVar

from ekiden.core.tokenizer import Tokenizer
from ekiden.router.generation import Delta, Usage

Json = dict[str, Any]


class Reply(ABC):
    _id_prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, model: str, tokenizer: Tokenizer, *, stream: bool, logprobs: bool, token_ids: bool) -> None:
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._objects[stream],
            "created": int(time.time()),
            "model": model,
        }
        self._spell = tokenizer.spell
        self._stream, self._with_logprobs, self._with_ids = stream, logprobs, token_ids

    def shows(self, delta: Delta) -> bool:
        return bool(delta.text or delta.finish_reason or self._with_logprobs or self._with_ids)

    def body(self, deltas: list[Delta], usage: Usage | None = None) -> Json:
        body = {**self._head, "choices": [self._choice(delta) for delta in deltas]}
        if usage:
            body["usage"] = {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            }
        return body

    def _choice(self, delta: Delta) -> Json:
        choice = {
            "index": delta.index,
            **self._content(delta),
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionReply(Reply):
    _id_prefix, _objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, model: str, tokenizer: Tokenizer, **options: bool) -> None:
        super().__init__(model, tokenizer, **options)
        self._offsets: Counter[int] = Counter()

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        tokens = list(map(self._spell, delta.token_ids))
        *offsets, self._offsets[delta.index] = accumulate(map(len, tokens), initial=self._offsets[delta.index])
        tops: list[dict[str, float]] = [{} for _ in tokens]
        for top, chosen, entry in zip(tops, delta.token_ids, delta.logprobs, strict=True):
            for token, logprob in (*entry.top.items(), (chosen, entry.logprob)):
                top.setdefault(self._spell(token), logprob)  # Of tokens that are spelt alike, the likeliest.
        logprobs = [entry.logprob for entry in delta.logprobs]
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


class ChatReply(Reply):
    _id_prefix, _objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: str, tokenizer: Tokenizer, **options: bool) -> None:
        super().__init__(model, tokenizer, **options)
        self._opened: set[int] = set()

    def _content(self, delta: Delta) -> Json:
        if delta.index in self._opened:
            return {"delta": {"content": delta.text}}
        self._opened.add(delta.index)
        return {"delta" if self._stream else "message": {"role": "assistant", "content": delta.text}}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "content": [
                {**self._entry(token, entry.logprob), "top_logprobs": [self._entry(*top) for top in entry.top.items()]}
                for token, entry in zip(delta.token_ids, delta.logprobs, strict=True)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        whole_characters = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if whole_characters else None}
