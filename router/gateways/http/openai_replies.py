"""OpenAI's completion and chat replies, whole and streamed."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import ClassVar

from ekiden.core.detokenizer import TextDecoder
from ekiden.core.sampling import TokenLogprobs
from ekiden.router.chat.draft import CallPiece
from ekiden.router.gateways.http.json_pieces import Lazy
from ekiden.router.gateways.http.reply import Json, Pieces, Reply, ReplyOptions, event, new_id
from ekiden.router.outputs.generation import Delta, Echo, Usage
from ekiden.router.router import Router

_SCALARS = 256  # In a batch.


class _ChoicesReply(Reply):
    _id_prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._tokenizer = router.tokenizer
        self._spell = _as_id if options.tokens_as_ids else router.tokenizer.spell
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
        return {**self._head, "choices": Lazy(map(self._choice, deltas), 1), "usage": counts, **self._shared(deltas)}

    def chunk(self, delta: Delta) -> Pieces:
        has_text = delta.text or delta.reasoning or delta.call_pieces
        if not (has_text or delta.finish_reason or delta.logprobs or delta.echo or self._options.token_ids):
            return ()
        self._head["system_fingerprint"] = delta.system_fingerprint
        return event({**self._head, "choices": [self._choice(delta)], **self._shared([delta])})

    def end(self, usage: Usage) -> Pieces:
        return chain(event(self.whole([], usage)) if self._options.include_usage else (), [b"data: [DONE]\n\n"])

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, **self._content(delta), "finish_reason": delta.finish_reason}
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        return choice | self._ids_of_choice(delta)

    def _ids_of_choice(self, delta: Delta) -> Json:
        return self._token_ids(delta)

    def _shared(self, deltas: list[Delta]) -> Json:
        """Return the fields that stand beside the choices."""
        return {}

    def _decoder(self, delta: Delta) -> TextDecoder:
        if delta.index not in self._decoders:
            self._decoders[delta.index] = TextDecoder(self._tokenizer, delta.starts_text, delta.hidden)
        return self._decoders[delta.index]

    def _scores(self, delta: Delta) -> Json:
        if not delta.echo or self._options.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": Lazy(map(self._ranked, delta.echo.token_ids, _entries(delta.echo)))}

    def _ranked(self, given: int, entry: TokenLogprobs | None) -> Json | None:
        """Return an entry of `prompt_logprobs`, as vLLM has it. Only the listed alternatives have a rank."""
        if not entry:
            return None
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        listed = {given: entry.logprob} | dict(islice(entry.top.items(), self._options.prompt_logprobs))
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self._tokenizer.spell(token)}
            for token, logprob in listed.items()
        }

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
        return {"text": echo.text + delta.text if echo else delta.text, "logprobs": logprobs} | self._scores(delta)

    def _logprobs(self, delta: Delta, echo: Echo | None) -> Json:
        if echo:
            self._echo_lengths[delta.index] = len(echo.text)
        decoder, start = self._decoder(delta), self._echo_lengths[delta.index]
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


def _as_id(token: int, first: bool = False) -> str:
    return f"token_id:{token}"


def _entries(echo: Echo) -> Iterator[TokenLogprobs | None]:
    return chain([None], map(TokenLogprobs.from_bytes, echo.logprobs))


class ChatReply(_ChoicesReply):
    _id_prefix, _objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, router: Router, options: ReplyOptions) -> None:
        super().__init__(router, options)
        self._opened: set[int] = set()

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text + delta.epilogue}
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            message["role"] = "assistant"
        if delta.reasoning:  # Clients know it by either name.
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if calls := delta.call_pieces if self._options.stream else delta.calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(self._call, calls))}
        logprobs = None if self._options.logprobs is None else {"content": Lazy(self._logprobs(delta))}
        return {"delta" if self._options.stream else "message": message, "logprobs": logprobs}

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.is_first:
            call = {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}
        return call | {"index": piece.position} if self._options.stream else call

    def _ids_of_choice(self, delta: Delta) -> Json:
        return {"token_ids": delta.token_ids} if self._options.token_ids else {}

    def _shared(self, deltas: list[Delta]) -> Json:
        """The choices of a chat have one prompt, so its ids and scores stand beside them, as in vLLM."""
        if not deltas:
            return {}
        ids = self._token_ids(deltas[0]).get("prompt_token_ids")
        return self._scores(deltas[0]) | ({"prompt_token_ids": ids} if ids else {})

    def _logprobs(self, delta: Delta) -> Iterator[Json]:
        decoder = self._decoder(delta)
        for token, entry in zip(delta.token_ids, map(TokenLogprobs.from_bytes, delta.logprobs), strict=True):
            _, first = decoder.place(token)
            tops = [self._entry(other, logprob, first and other == token) for other, logprob in entry.top.items()]
            yield {**self._entry(token, entry.logprob, first), "top_logprobs": tops}

    def _entry(self, token: int, logprob: float, first: bool) -> Json:
        data = self._tokenizer.token_bytes(token, first)
        spelling = _as_id(token) if self._options.tokens_as_ids else data.decode(errors="replace")
        return {"token": spelling, "logprob": logprob, "bytes": list(data)}
