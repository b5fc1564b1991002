"""Converts the router's deltas to the public protos, in pieces: protobuf reads joined messages as one."""

from collections.abc import Iterable, Iterator, Sequence

from ekiden.protos import inference_pb2 as api
from ekiden.router.chat.draft import CallPiece
from ekiden.router.outputs.generation import Delta, Usage

_REASONS = {
    None: api.FINISH_REASON_UNSPECIFIED,
    "stop": api.FINISH_REASON_STOP,
    "length": api.FINISH_REASON_LENGTH,
    "tool_calls": api.FINISH_REASON_TOOL_CALLS,
}
_IDS_PER_PIECE, _LOGPROBS_PER_PIECE = 2**14, 2**9


def response_pieces(delta: Delta, usage: Usage | None) -> Iterator[bytes]:
    """The call's last message has its `usage`."""
    calls = (
        api.ToolCall(id=call.id, name=call.name, arguments=call.arguments, incomplete=call.status == "incomplete")
        for call in delta.calls
    )
    yield api.GenerateResponse(
        index=delta.index,
        text=delta.text + delta.epilogue,
        token_ids=delta.token_ids,
        logprobs=_to_logprobs(delta.logprobs),
        finish_reason=_REASONS[delta.finish_reason],
        stop_string=delta.stop_reason if isinstance(delta.stop_reason, str) else "",
        stop_token_id=delta.stop_reason if isinstance(delta.stop_reason, int) else None,
        reasoning=delta.reasoning,
        tool_calls=calls,
        tool_call_deltas=map(_to_call_delta, delta.call_pieces),
        usage=usage and api.Usage(**usage._asdict()),
        system_fingerprint=delta.system_fingerprint if usage else "",
    ).SerializeToString()
    if echo := delta.echo:
        for start in range(0, len(echo.token_ids), _LOGPROBS_PER_PIECE):
            part = slice(start, start + _LOGPROBS_PER_PIECE)
            ids, logprobs = echo.token_ids[part], _to_logprobs(echo.logprobs[part])
            yield api.GenerateResponse(prompt_token_ids=ids, prompt_logprobs=logprobs).SerializeToString()


def tokens_pieces(ids: Sequence[int]) -> Iterator[bytes]:
    for start in range(0, len(ids), _IDS_PER_PIECE):
        yield api.Tokens(token_ids=ids[start : start + _IDS_PER_PIECE]).SerializeToString()


def _to_call_delta(piece: CallPiece) -> api.ToolCallDelta:
    id_, name = (piece.id, piece.name) if piece.is_first else ("", "")
    return api.ToolCallDelta(index=piece.position, id=id_, name=name, arguments=piece.arguments)


def _to_logprobs(entries: Iterable[bytes]) -> Iterator[api.TokenLogprobs]:
    return map(api.TokenLogprobs.FromString, entries)  # The workers' message has the same fields.
