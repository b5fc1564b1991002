"""The largest legal request of each kind, and one that is just over each limit."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ekiden.protos import inference_pb2 as api

BODY_BYTES = 16 * 2**20
_ROOM = BODY_BYTES - 4096
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_ASK = [{"role": "user", "content": "a"}]
_SLOW_REGEX = r"(?i:[\x00-\x{10ffff}]){0}" * 20_000  # Each repeat folds the case of all of Unicode.


class Case(NamedTuple):
    name: str
    route: str  # Or a method of gRPC.
    status: int  # As HTTP has it.
    make_body: Callable[[], bytes]
    copies: int = 1  # That are sent at once.
    unread_seconds: float = 0  # For which the client lets the answer wait.


def cases(context: int) -> Iterator[Case]:
    yield from _prompts(context)
    yield from _conversations(context)
    yield from _grammars()
    yield from _answers(context)
    yield from _over_grpc(context)


def _case(name: str, route: str, status: int, fields: Callable[[], dict[str, Any]], **more: Any) -> Case:
    return Case(name, route, status, lambda: json.dumps({"max_tokens": 1} | fields(), separators=",:").encode(), **more)


def _keys(count: int, required: bool) -> dict[str, Any]:
    properties = {f"k{index}": {"type": "integer"} for index in range(count)}
    return {"properties": properties, "required": list(properties) * required, "type": "object"}


def _prompts(context: int) -> Iterator[Case]:
    def case(name: str, status: int, fields: Callable[[], dict[str, Any]], **more: Any) -> Case:
        return _case(name, _COMPLETIONS, status, lambda: {"prompt": "a"} | fields(), **more)

    biases, stops = dict.fromkeys(map(str, range(256)), 1), [f"{index:<1024}" for index in range(32)]
    yield case("a context of ids", 200, lambda: {"prompt": [7] * (context - 1)})
    yield case("the same with n=128", 200, lambda: {"prompt": [7] * (context - 1), "n": 128})
    yield case("128 long prompts", 200, lambda: {"prompt": [[7] * min(context - 1, _ROOM // 257)] * 128})
    yield case("a context of text", 200, lambda: {"prompt": "7" * (context - 2)})
    yield case("8 million ids", 400, lambda: {"prompt": [7] * (_ROOM // 2)})
    yield case("the same, 8 at once", 400, lambda: {"prompt": [7] * (_ROOM // 2)}, copies=8)
    yield case("16 MiB of text", 400, lambda: {"prompt": "word " * (_ROOM // 5)})
    yield case("a byte too many", 413, lambda: {"prompt": "a" * BODY_BYTES})
    yield case("n=128, biases, stops", 200, lambda: {"n": 128, "logit_bias": biases, "stop": stops, "max_tokens": 8})
    yield case("a million biases", 400, lambda: {"logit_bias": dict.fromkeys(map(str, range(10**6)), 1)})
    yield case("a million unknown fields", 200, lambda: dict.fromkeys((f"x{index}" for index in range(10**6)), 1))
    yield case("524,000 objects", 200, lambda: {"unknown": [{}] * 524_000})
    yield case("525,000 objects", 400, lambda: {"unknown": [{}] * 525_000})
    yield _case("a context to tokenize", "/tokenize", 200, lambda: {"prompt": "7" * context, "return_token_strs": True})
    yield _case("a context to detokenize", "/detokenize", 200, lambda: {"tokens": [70] * context})


def _conversations(context: int) -> Iterator[Case]:
    def turns(count: int) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[(count - index + 1) % 2], "content": "a"} for index in range(count)]

    def tools(count: int) -> list[dict[str, Any]]:
        return [{"type": "function", "function": {"name": f"f{index}", "parameters": {}}} for index in range(count)]

    def parts(count: int) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [{"type": "text", "text": "a"}] * count}]

    messages, num_tools = min(4096, context // 24), min(512, context // 256)
    yield _case(f"{messages} messages", _CHAT, 200, lambda: {"messages": turns(messages)})
    yield _case("the same, 16 at once", _CHAT, 200, lambda: {"messages": turns(messages)}, copies=16)
    yield _case("the same as Messages", "/v1/messages", 200, lambda: {"messages": turns(messages)})
    yield _case("4,097 messages", _CHAT, 400, lambda: {"messages": turns(4097)})
    yield _case("the most parts", _CHAT, 200, lambda: {"messages": parts(min(16_384, context // 4))})
    yield _case("65,000 parts", _CHAT, 400, lambda: {"messages": parts(65_000)})
    yield _case("a typed special token", _CHAT, 200, lambda: {"messages": [{"role": "user", "content": "<|im_end|>"}]})
    required = {"messages": _ASK, "tool_choice": "required"}
    yield _case(f"{num_tools} required tools", _CHAT, 200, lambda: required | {"tools": tools(num_tools)})
    yield _case("513 tools", _CHAT, 400, lambda: {"messages": _ASK, "tools": tools(513)})
    metadata = {"input": "a", "stream": True}
    yield _case("1 MiB of metadata", "/v1/responses", 200, lambda: metadata | {"metadata": {"a": [1] * 524_000}})


def _grammars() -> Iterator[Case]:
    def case(name: str, status: int, structure: Callable[[], dict[str, Any]], n: int = 1) -> Case:
        return _case(name, _COMPLETIONS, status, lambda: {"prompt": "a", "n": n, "structured_outputs": structure()})

    yield case("2,000 required keys", 200, lambda: {"json": _keys(2000, required=True)})
    yield case("2,000 optional keys", 200, lambda: {"json": _keys(2000, required=False)})
    yield case("2,000 optional keys, n=128", 200, lambda: {"json": _keys(2000, required=False)}, n=128)
    yield case("a const of 500 KB", 200, lambda: {"json": {"const": "word " * 100_000}})
    yield case("16,384 choices, n=128", 200, lambda: {"choice": [f"item {index}" for index in range(16_384)]}, n=128)
    yield case("a schema of over 1 MiB", 400, lambda: {"json": _keys(40_000, required=True)})
    yield case("a regex that never compiles", 400, lambda: {"regex": _SLOW_REGEX})


def _answers(context: int) -> Iterator[Case]:
    scored, many = min(context - 1, 2**19 // 21), {"messages": _ASK, "n": 128, "max_tokens": 300, "ignore_eos": True}
    many |= {"logprobs": True, "top_logprobs": 20}
    yield _case("the most prompt logprobs", _COMPLETIONS, 200, lambda: {"prompt": [7] * scored, "prompt_logprobs": 20})
    echo = {"echo": True, "logprobs": 0}
    yield _case("a scored context", _COMPLETIONS, 200, lambda: echo | {"prompt": "7" * (min(context, 2**19) - 2)})
    yield _case(
        "a context echoed 128 times", _COMPLETIONS, 200, lambda: {"prompt": "7" * (context - 2), "echo": True, "n": 128}
    )
    yield _case("n=128 with 20 alternatives", _CHAT, 200, lambda: many)
    yield _case("the same, streamed and read late", _CHAT, 200, lambda: many | {"stream": True}, unread_seconds=5)


def _over_grpc(context: int) -> Iterator[Case]:
    def case(name: str, status: int, fields: Callable[[], dict[str, Any]], method: str = "Generate") -> Case:
        one_token = {"sampling": {"max_tokens": 1}}
        return Case(
            f"gRPC: {name}", method, status, lambda: api.GenerateRequest(**one_token | fields()).SerializeToString()
        )

    scored = min(context - 1, 2**19 // 21)
    many = {"n": 128, "max_tokens": 300, "logprobs": 20, "ignore_eos": True}
    yield case("a context of ids", 200, lambda: {"prompt_token_ids": [7] * (context - 1)})
    yield case("16 million ids", 400, lambda: {"prompt_token_ids": [7] * _ROOM})
    yield case("16 million ids to tokenize", 200, lambda: {"prompt_token_ids": [7] * _ROOM}, "Tokenize")
    yield case("a byte too many", 413, lambda: {"prompt": "a" * BODY_BYTES})
    salted = case("16 MiB of salt", 400, lambda: {"prompt": "a", "cache_salt": "a" * _ROOM})
    for copies in 8, 24:
        yield salted._replace(name=f"gRPC: {copies} of 16 MiB at once", copies=copies)
    yield case(
        "a million biases", 400, lambda: {"prompt": "a", "sampling": {"logit_bias": dict.fromkeys(range(10**6), 1)}}
    )
    yield case("130,000 messages", 400, lambda: {"messages": [{}] * 130_000})
    yield case("a million messages", 400, lambda: {"messages": [{}] * 10**6})
    yield case("the most prompt logprobs", 200, lambda: {"prompt_token_ids": [7] * scored, "prompt_logprobs": 20})
    yield case("n=128 with 20 alternatives", 200, lambda: {"prompt": "a", "sampling": many})
