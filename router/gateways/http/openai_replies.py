"""OpenAI's completion and chat replies, whole and streamed."""

import time
from abc import abstractmethod
from collections import Counter, defaultdict
from itertools import islice
from typing import ClassVar, NamedTuple, TypeVar

from ekiden.core.detokenizer import TextDecoder
from ekiden.core.sampling import TokenLogprobs
from ekiden.router.gateways.http.openai_requests import ChatBody, CompletionBody, OpenAiBody
from ekiden.router.gateways.http.reply import Json, Reply, as_text, event, new_id
from ekiden.router.outputs.generation import Delta, Echo, Usage
from ekiden.router.outputs.planner import starts_text
from ekiden.router.router import Router

_Body = TypeVar("_Body", bound=OpenAiBody)


class _PlacedToken(NamedTuple):
    id: int
    offset: int  # Of the character in which it starts.
    first: bool  # Whether it starts a text, and so has lost SentencePiece's leading space.


def _place(token: int, decoder: TextDecoder, start: int = 0) -> _PlacedToken:
    first = decoder.at_start
    decoder.add(token)
    return _PlacedToken(token, start + decoder.offset, first)


class _ChoicesReply(Reply[_Body]):
    _id_prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, router: Router, body: _Body) -> None:
        super().__init__(router, body)
        self._tokenizer, self._with_ids = router.tokenizer, body.return_token_ids
        self._spell = router.tokenizer.spell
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

    def chunk(self, delta: Delta) -> bytes:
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
        self._decoders: dict[int, TextDecoder] = defaultdict(
            lambda: TextDecoder(self._tokenizer, False, self._tokenizer.special_ids)
        )
        self._echo_lengths: Counter[int] = Counter()

    def _content(self, delta: Delta) -> Json:
        body, text, content = self._body, delta.text, {}
        if echo := delta.echo:
            echo = echo._replace(logprobs=list(echo.logprobs))
            if body.prompt_logprobs is not None:
                content["prompt_logprobs"] = list(map(self._ranked, echo.token_ids, [None, *echo.logprobs]))
            if body.echo:
                text = echo.text + text
        logprobs = None if body.logprobs is None else self._logprobs(delta, echo if body.echo else None)
        return {"text": text, "logprobs": logprobs, **content}

    def _logprobs(self, delta: Delta, echo: Echo | None) -> Json:
        tokens: list[_PlacedToken] = []
        entries: list[TokenLogprobs | None] = []
        if echo:
            tokens, entries = self._place_prompt(echo), [None, *echo.logprobs]
            self._echo_lengths[delta.index] = len(echo.text)
        decoder, start = self._decoders[delta.index], self._echo_lengths[delta.index]
        tokens += [_place(token, decoder, start) for token in delta.token_ids]
        entries += delta.logprobs
        return {
            "tokens": [self._spell(token.id, token.first) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": list(map(self._by_spelling, tokens, entries)),
            "text_offset": [token.offset for token in tokens],
        }

    def _place_prompt(self, echo: Echo) -> list[_PlacedToken]:
        if echo.text == self._tokenizer.decode(echo.token_ids):
            decoder = TextDecoder(self._tokenizer, True)
            return [_place(token, decoder) for token in echo.token_ids]
        # The tokenizer has added to the text that was sent, or normalised it.
        offsets = self._tokenizer.token_offsets(echo.text, self._body.add_special_tokens)
        return [
            _PlacedToken(token, offset, not echo.text[offset : offset + 1].isspace())
            for token, offset in zip(echo.token_ids, offsets, strict=True)
        ]

    def _by_spelling(self, chosen: _PlacedToken, entry: TokenLogprobs | None) -> Json | None:
        if not entry:
            return None
        top: Json = {}
        for token, logprob in (*islice(entry.top.items(), self._body.logprobs), (chosen.id, entry.logprob)):
            # Of tokens that are spelt alike, the likeliest. The alternatives keep their spaces, which tell them apart.
            top.setdefault(self._spell(token, chosen.first and token == chosen.id), logprob)
        return top

    def _ranked(self, given: int, entry: TokenLogprobs | None) -> Json | None:
        """Return an entry of `prompt_logprobs`, as vLLM has it. Only the listed alternatives have a rank."""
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
        starts_new_text = body.logprobs and starts_text(request := body.request(), request.prompts[0])
        self._decoders: dict[int, TextDecoder] = defaultdict(
            lambda: TextDecoder(self._tokenizer, starts_new_text, self._tokenizer.special_ids)
        )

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
        content = []
        for token, entry in zip(delta.token_ids, delta.logprobs, strict=True):
            first = _place(token, self._decoders[delta.index]).first
            tops = [self._entry(other, logprob, first and other == token) for other, logprob in entry.top.items()]
            content.append({**self._entry(token, entry.logprob, first), "top_logprobs": tops})
        return {"content": content}

    def _entry(self, token: int, logprob: float, first: bool) -> Json:
        data = self._tokenizer.token_bytes(token, first)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
