"""Walks the request types of OpenAI's and Anthropic's SDKs beside Ekiden's bodies.

When a newer SDK fails this, honour its new field, refuse it in an `unsupported` table, or list it here as harmless.
"""

from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import MessageCountTokensParams, MessageCreateParams
from anthropic.types import beta as anthropic_beta
from openai.types import CompletionCreateParams, chat, responses
from pydantic import BaseModel
from typing_extensions import TypedDict, get_type_hints, is_typeddict

from ekiden.router.gateways.http.anthropic_requests import MessagesBody
from ekiden.router.gateways.http.body import SAMPLING_FIELDS
from ekiden.router.gateways.http.openai_requests import ChatBody, CompletionBody
from ekiden.router.gateways.http.responses_requests import ResponsesBody

# By why each leaves the answer alone. An entry matches the end of a field's path.
HARMLESS = {
    "who asks, and who pays": """access_programs betas billing_policy diagnostics inference_geo metadata
        safety_identifier user user_profile_id workspace_id""",
    "speed, storage and caching": """cache_control prediction prompt_cache_breakpoint prompt_cache_key
        prompt_cache_options.comparison_response_id prompt_cache_options.mode prompt_cache_options.ttl
        chat.prompt_cache_options prompt_cache_retention server_timeout_minutes service_tier speed storage_routing
        chat.store""",
    "the framing of a stream": "eager_input_streaming include_obfuscation responses.stream_options",
    "a label": """content.annotations content.caller citations content.logprobs format.description format.name
        input.caller input.phase input.status json_schema.description json_schema.name source.media_type
        tool_calls.type""",
    "it goes only with what is refused, or never happens": """background_options fallback_credit_token fallbacks
        input.tools.add input.tools.remove input.tools.replace max_tool_calls thinking.block_binding
        chat.tool_choice.custom""",
    "another provider's ciphertext": "content.data input.encrypted_content",
    "Ekiden always does at least as much": """defer_loading format.strict json_schema.strict
        reasoning.generate_summary reasoning.summary""",
}
HARMLESS_ENDINGS = tuple(f".{ending}" for endings in HARMLESS.values() for ending in endings.split())
REQUESTS = [
    ("completions", CompletionCreateParams, CompletionBody),
    ("chat", chat.CompletionCreateParams, ChatBody),
    ("responses", responses.ResponseCreateParams, ResponsesBody),
    ("messages", MessageCreateParams, MessagesBody),
    ("beta", anthropic_beta.MessageCreateParams, MessagesBody),
    ("count_tokens", MessageCountTokensParams, MessagesBody),
    ("beta_count_tokens", anthropic_beta.MessageCountTokensParams, MessagesBody),
]


def leaves(annotation):
    """The classes and literal values within unions, lists and wrappers."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [leaf for argument in get_args(annotation) for leaf in leaves(argument)] or [annotation]


def is_refused_by_type(hints, model):
    if "type" not in hints or "type" not in model.model_fields:
        return False
    return not set(leaves(hints["type"])) & set(leaves(model.model_fields["type"].annotation))


def unaccounted(path, sdk_annotation, model):
    """The paths of the SDK's fields that `model` neither declares nor refuses."""
    declared = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    for variant in filter(is_typeddict, leaves(sdk_annotation)):
        hints = get_type_hints(variant)
        needs_more = any(field.is_required() and name not in hints for name, field in model.model_fields.items())
        if is_refused_by_type(hints, model) or (needs_more and "type" in hints):
            continue
        for name, annotation in hints.items():
            if name in declared:
                for nested in leaves(declared[name]):
                    if isinstance(nested, type) and issubclass(nested, BaseModel):
                        yield from unaccounted(f"{path}.{name}", annotation, nested)
            elif name not in getattr(model, "unsupported", ()) and (path.count(".") > 1 or name not in SAMPLING_FIELDS):
                yield f"{path}.{name}"


@pytest.mark.parametrize(("api", "sdk_type", "body"), REQUESTS, ids=[api for api, *_ in REQUESTS])
def test_every_field_of_the_sdks_is_honoured_refused_or_harmless(api, sdk_type, body):
    assert {path for path in unaccounted(f".{api}", sdk_type, body) if not path.endswith(HARMLESS_ENDINGS)} == set()


def test_every_harmless_field_is_one_that_the_walk_reaches():
    paths = {path for api, sdk_type, body in REQUESTS for path in unaccounted(f".{api}", sdk_type, body)}
    assert [ending for ending in HARMLESS_ENDINGS if not any(path.endswith(ending) for path in paths)] == []


def test_the_walk_finds_a_new_nested_field():
    class Message(TypedDict):
        role: str
        mood: str

    class Request(TypedDict):
        messages: list[Message]
        seed: int

    assert list(unaccounted(".chat", Request, ChatBody)) == [".chat.messages.mood"]
