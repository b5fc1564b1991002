"""Generated pieces in the shapes of OpenAI's completion and chat replies."""

import time
from abc import abstractmethod
from collections import Counter
from itertools import accumulate, islice
from typing import ClassVar, TypeVar

from ekiden.core.sampling import TokenLogprobs
from ekiden.router.generation import Delta, Usage
from ekiden.router.http.openai_requests import ChatBody, CompletionBody, OpenAiBody
from ekiden.router.http.reply import Json, Reply, as_text, event, new_id
from ekiden.router.router import Router

_Body = TypeVar("_Body", bound=OpenAiBody)


class _ChoicesReply(Reply[_Body]):
    _id_prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, router: Router, body: _Body) -> None:
        super().__init__(router, body)
        self._spell, self._with_ids = router.tokenizer.spell, body.return_token_ids
        self._head = {
            "id": new_id(self._id_prefix),
            "object": self._objects[body.stream],
            "created": int(time.time()),
            "model": router.model,
        }

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return self._envelope(deltas) | {"usage": counts}

    def piece(self, delta: Delta) -> bytes:
        if delta.text or delta.finish_reason or delta.logprobs or delta.reasoning or delta.echo or self._with_ids:
            return event(self._envelope([delta]))
        return b""

    def end(self, usage: Usage) -> bytes:
        counts = event(self.whole([], usage)) if self._body.stream_options.include_usage else b""
        return counts + b"data: [DONE]\n\n"

    def _envelope(self, deltas: list[Delta]) -> Json:
        if deltas:
            self._head["system_fingerprint"] = deltas[-1].system_fingerprint
        return {**self._head, "choices": list(map(self._choice, deltas))}

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, **self._content(delta), "finish_reason": delta.finish_reason}
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...


class CompletionReply(_ChoicesReply[CompletionBody]):
    _id_prefix, _objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, router: Router, body: CompletionBody) -> None:
        super().__init__(router, body)
        self._offsets: Counter[int] = Counter()

    def _content(self, delta: Delta) -> Json:
        body, text, ids, content = self._body, delta.text, delta.token_ids, {}
        entries: list[TokenLogprobs | None] = [*delta.logprobs]
        if echo := delta.echo:
            scores = [None, *echo.logprobs]
            if body.prompt_logprobs is not None:
                content["prompt_logprobs"] = list(map(self._ranked, echo.token_ids, scores))
            if body.echo:
                text, ids, entries = echo.text + text, [*echo.token_ids, *ids], scores + entries
        logprobs = None if body.logprobs is None else self._logprobs(delta.index, ids, entries)
        return {"text": text, "logprobs": logprobs, **content}

    def _logprobs(self, choice: int, ids: list[int], entries: list[TokenLogprobs | None]) -> Json:
        tokens = list(map(self._spell, ids))
        *offsets, self._offsets[choice] = accumulate(map(len, tokens), initial=self._offsets[choice])
        tops = list(map(self._by_spelling, ids, entries))
        logprobs = [entry and entry.logprob for entry in entries]
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _by_spelling(self, chosen: int, entry: TokenLogprobs | None) -> Json | None:
        if not entry:
            return None
        top: Json = {}
        for token, logprob in (*islice(entry.top.items(), self._body.logprobs), (chosen, entry.logprob)):
            top.setdefault(self._spell(token), logprob)  # Of tokens that are spelt alike, the likeliest.
        return top

    def _ranked(self, given: int, entry: TokenLogprobs | None) -> Json | None:
        """As vLLM has it. Only the listed alternatives have a rank."""
        if not entry:
            return None
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        listed = {given: entry.logprob} | dict(islice(entry.top.items(), self._body.prompt_logprobs))
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self._spell(token)}
            for token, logprob in listed.items()
        }


class ChatReply(_ChoicesReply[ChatBody]):
    _id_prefix, _objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, router: Router, body: ChatBody) -> None:
        super().__init__(router, body)
        self._opened: set[int] = set()

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            message["role"] = "assistant"
        if delta.reasoning:  # Clients know it by either name.
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}
                | ({"index": index} if self._body.stream else {})
                for index, (id_, name, arguments) in enumerate(delta.calls)
            ]
        logprobs = self._logprobs(delta) if self._body.logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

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
