"""OpenAI's completion and chat replies, whole and streamed."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import ClassVar

from ekiden.core.detokenizer import TextDecoder
from ekiden.core.sampling import TokenLogprobs
from ekiden.router.gateways.http.json_pieces import Lazy
from ekiden.router.gateways.http.reply import Json, Pieces, Reply, ReplyOptions, as_text, event, new_id
from ekiden.router.outputs.generation import Delta, Echo, Usage
from ekiden.router.router import Router

_SCALARS = 256  # In a batch.


class _ChoicesReply(Reply):
    _id_prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._tokenizer, self._spell = router.tokenizer, router.tokenizer.spell
        self._decoders: dict[int, TextDecoder] = {}  # They place each choice's tokens in its text, for logprobs.
        self._head = {
            "id": new_id(self._id_prefix),
            "object": self._objects[options.stream],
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
        if deltas:
            self._head["system_fingerprint"] = deltas[-1].system_fingerprint
        return {**self._head, "choices": Lazy(map(self._choice, deltas), 1), "usage": counts}

    def chunk(self, delta: Delta) -> Pieces:
        with_ids = self._options.token_ids
        if not (delta.text or delta.finish_reason or delta.logprobs or delta.reasoning or delta.echo or with_ids):
            return ()
        self._head["system_fingerprint"] = delta.system_fingerprint
        return event({**self._head, "choices": [self._choice(delta)]})

    def end(self, usage: Usage) -> Pieces:
        return chain(event(self.whole([], usage)) if self._options.include_usage else (), [b"data: [DONE]\n\n"])

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, **self._content(delta), "finish_reason": delta.finish_reason}
        if self._options.token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _decoder(self, index: int, starts_text: bool) -> TextDecoder:
        if index not in self._decoders:
            self._decoders[index] = TextDecoder(self._tokenizer, starts_text, self._tokenizer.special_ids)
        return self._decoders[index]

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...


class CompletionReply(_ChoicesReply):
    _id_prefix, _objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._echo_lengths: Counter[int] = Counter()

    def _content(self, delta: Delta) -> Json:
        options, echo = self._options, delta.echo if self._options.echo else None
        logprobs = None if options.logprobs is None else self._logprobs(delta, echo)
        content = {"text": echo.text + delta.text if echo else delta.text, "logprobs": logprobs}
        if delta.echo and options.prompt_logprobs is not None:
            return content | {"prompt_logprobs": Lazy(map(self._ranked, delta.echo.token_ids, _entries(delta.echo)))}
        return content

    def _logprobs(self, delta: Delta, echo: Echo | None) -> Json:
        if echo:
            self._echo_lengths[delta.index] = len(echo.text)
        decoder, start = self._decoder(delta.index, False), self._echo_lengths[delta.index]
        offsets = list[int]()  # Making the list of tokens fills it, before its own turn comes.

        def spell_tokens() -> Iterator[str]:
            yield from map(self._spell, echo.token_ids, map(bool, echo.firsts)) if echo else ()
            for token in delta.token_ids:
                offsets.append(start + decoder.place(token)[0])
                yield self._spell(token)

        def entries() -> Iterator[TokenLogprobs | None]:
            return chain(_entries(echo) if echo else (), map(TokenLogprobs.from_bytes, delta.logprobs))

        tokens = chain(
            zip(echo.token_ids, map(bool, echo.firsts), strict=True) if echo else (),
            ((token, False) for token in delta.token_ids),
        )
        return {
            "tokens": Lazy(spell_tokens(), _SCALARS),
            "token_logprobs": Lazy((entry and entry.logprob for entry in entries()), _SCALARS),
            "top_logprobs": Lazy(map(self._by_spelling, tokens, entries())),
            "text_offset": Lazy(chain(echo.offsets if echo else (), offsets), _SCALARS),
        }

    def _by_spelling(self, chosen: tuple[int, bool], entry: TokenLogprobs | None) -> Json | None:
        if not entry:
            return None
        top: Json = {}
        chosen_id, is_first = chosen
        for token, logprob in (*islice(entry.top.items(), self._options.logprobs), (chosen_id, entry.logprob)):
            # Of tokens that are spelt alike, the likeliest. The alternatives keep their spaces, which tell them apart.
            top.setdefault(self._spell(token, is_first and token == chosen_id), logprob)
        return top

    def _ranked(self, given: int, entry: TokenLogprobs | None) -> Json | None:
        """Return an entry of `prompt_logprobs`, as vLLM has it. Only the listed alternatives have a rank."""
        if not entry:
            return None
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        listed = {given: entry.logprob} | dict(islice(entry.top.items(), self._options.prompt_logprobs))
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self._spell(token)}
            for token, logprob in listed.items()
        }


def _entries(echo: Echo) -> Iterator[TokenLogprobs | None]:
    return chain([None], map(TokenLogprobs.from_bytes, echo.logprobs))


class ChatReply(_ChoicesReply):
    _id_prefix, _objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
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
                | ({"index": index} if self._options.stream else {})
                for index, (id_, name, arguments) in enumerate(delta.calls)
            ]
        logprobs = None if self._options.logprobs is None else {"content": Lazy(self._logprobs(delta))}
        return {"delta" if self._options.stream else "message": message, "logprobs": logprobs}

    def _logprobs(self, delta: Delta) -> Iterator[Json]:
        decoder = self._decoder(delta.index, delta.starts_text)
        for token, entry in zip(delta.token_ids, map(TokenLogprobs.from_bytes, delta.logprobs), strict=True):
            _, first = decoder.place(token)
            tops = [self._entry(other, logprob, first and other == token) for other, logprob in entry.top.items()]
            yield {**self._entry(token, entry.logprob, first), "top_logprobs": tops}

    def _entry(self, token: int, logprob: float, first: bool) -> Json:
        data = self._tokenizer.token_bytes(token, first)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
