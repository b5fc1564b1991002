"""A field of OpenAI, Anthropic, vLLM or SGLang that would change the answer is honoured, or a 400 that names it."""

import json
import re

import anthropic
import grpc
import pytest

from ekiden.client import Client
from ekiden.router.gateways.http.anthropic_requests import MessagesBody

ASK = [{"role": "user", "content": "Hello"}]
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT, TOKENIZE, DETOKENIZE = "/v1/messages/count_tokens", "/tokenize", "/detokenize"
GENERATING = COMPLETIONS, CHAT, RESPONSES, MESSAGES
INPUTS = {COMPLETIONS: {"prompt": "Hello"}, RESPONSES: {"input": ASK}, DETOKENIZE: {"tokens": [5]}}
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
PICTURE = "data:image/png;base64,AAAA"

# A value that asks for something, and one that clients send to ask for nothing.
OF_THE_PROMPT = {
    "chat_template": ("{{ 1 }}", None), "documents": ([{"text": "a"}], []), "functions": ([{"name": "a"}], []),
    "image_data": ([PICTURE], []), "audio_data": ("a", None), "video_data": ("a", None), "input_ids": ([1], None),
    "images_config": ({"a": 1}, {}), "max_dynamic_patch": (4, None), "media_io_kwargs": ({"image": {"a": 1}}, {}),
    "prompt_embeds": ("AAAA", None), "task": ("title", None),
    "session_params": ({"id": "a"}, None), "truncation_side": ("right", "left"), "thread": ({"type": "create"}, None),
    "truncation": ("auto", "disabled"),
    "context_management": (
        {"edits": [{"type": "clear_tool_uses_20250919"}]},
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ),
}  # fmt: skip
OF_THE_ANSWER = {
    "best_of": (2, 1), "custom_params": ({"a": 1}, {}),
    "custom_logit_processor": ("a", None), "function_call": ({"name": "a"}, "none"), "lora_path": ("a", None),
    "include_reasoning": (False, True),
    "kv_transfer_params": ({"do_remote_decode": True}, {}), "logits_processors": (["a.B"], []),
    "logprob_token_ids": ([1], None), "moderation": ({"model": "a"}, None), "return_hidden_states": ("last", False),
    "repetition_detection": ({"max_pattern_size": 3}, None), "return_routed_experts": (True, False),
    "separate_reasoning": (False, True), "stop_regex": ("a+", None),
    "structural_tag": ("{}", None),
    "use_beam_search": (True, False), "vllm_xargs": ({"a": 1}, {}),
    "watermarking": (True, False), "web_search_options": ({}, None),
}  # fmt: skip


def post(cluster, route, **fields):
    body = INPUTS.get(route, {"messages": ASK}) | {"max_tokens": 6, "seed": 0, "return_token_ids": True} | fields
    return cluster.http.post(route, json=body)


def answer(cluster, route, **fields):
    """The content, and all the token ids."""
    reply = post(cluster, route, **fields)
    assert reply.status_code == 200, reply.text
    body = reply.json()
    if route in (COMPLETIONS, CHAT):
        (choice,) = body["choices"]
        return choice["text"] if route == COMPLETIONS else choice["message"]["content"], choice["token_ids"]
    items = body["content"] if route == MESSAGES else [part for item in body["output"] for part in item["content"]]
    return "".join(item["text"] for item in items if item["type"] in ("text", "output_text")), body["token_ids"]


def refused_field(cluster, route, **fields):
    reply = post(cluster, route, **fields)
    return reply.json()["error"]["message"].partition(":")[0] if reply.status_code == 400 else reply.status_code


def prompt_text(cluster, **fields):
    tokens = post(cluster, TOKENIZE, **fields).json()["tokens"]
    return post(cluster, DETOKENIZE, tokens=tokens).json()["prompt"]


def prompt_length(cluster, route, **fields):
    usage = post(cluster, route, max_tokens=1, **fields).json()["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


@pytest.mark.parametrize("route", [*GENERATING, COUNT, TOKENIZE])
def test_a_field_that_is_not_honoured_is_refused_by_name(thinker, route):
    table = OF_THE_PROMPT | (OF_THE_ANSWER if route in GENERATING else {})
    refusals = {name: refused_field(thinker, route, **{name: value}) for name, (value, _) in table.items()}
    assert refusals == {name: name for name in table}


@pytest.mark.parametrize("route", GENERATING)
def test_neutral_harmless_and_unknown_fields_change_nothing(thinker, route):
    fields = {name: neutral for name, (_, neutral) in (OF_THE_PROMPT | OF_THE_ANSWER).items()}
    fields |= {"regex": "", "ebnf": None, "stop_sequences": [], "response_format": {"type": "text"}, "logprobs": False}
    fields |= {"allowed_token_ids": None, "bad_words": [], "skip_special_tokens": True, "no_stop_trim": False}
    fields |= {"user": "a", "metadata": {"a": "b"}, "length_penalty": 1.0, "rid": "a", "never_heard_of": {"a": 1}}
    assert answer(thinker, route, **fields) == answer(thinker, route)


def user(**fields):
    return [{"role": "user", "content": "a"} | fields]


NESTED = [
    (CHAT, "messages.0.images", {"messages": user(images=[PICTURE])}),
    (TOKENIZE, "messages.0.images", {"messages": user(images=[PICTURE])}),
    (MESSAGES, "messages.0.images", {"messages": user(images=[PICTURE])}),
    (RESPONSES, "input.0.images", {"input": user(images=[PICTURE])}),
    (CHAT, "messages.0.audio", {"messages": user(audio={"id": "a"})}),
    (CHAT, "messages.0.prefix", {"messages": user(prefix=True)}),
    (CHAT, "messages.0.tools", {"messages": user(tools=[{"function": {"name": "a"}}])}),
    (CHAT, "messages.0.content.0.image_url.max_dynamic_patch",
     {"messages": user(content=[{"type": "image_url", "image_url": {"url": PICTURE, "max_dynamic_patch": 1}}])}),
    (CHAT, "structured_outputs.structural_tag", {"structured_outputs": {"regex": "a", "structural_tag": "{}"}}),
    (CHAT, "structured_outputs.whitespace_pattern", {"structured_outputs": {"json": {}, "whitespace_pattern": ""}}),
    (CHAT, "response_format.json_schema.schema",
     {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "parameters": SCHEMA}}}),
    (CHAT, "response_format.schema", {"response_format": {"type": "text", "schema": SCHEMA}}),
    (CHAT, "mm_processor_kwargs.do_resize", {"mm_processor_kwargs": {"do_resize": False}}),
    (TOKENIZE, "mm_processor_kwargs", {"mm_processor_kwargs": {"min_pixels": 2, "max_pixels": 1}}),
    (CHAT, "system", {"system": "Be brief."}),
    (RESPONSES, "text.format.json_schema", {"text": {"format": {"type": "json_schema", "properties": {}}}}),
    (COMPLETIONS, "verbosity", {"verbosity": "low"}),
    (MESSAGES, "return_tokens_as_token_ids", {"return_tokens_as_token_ids": True}),
    (RESPONSES, "input.0.tools", {"input": [{"type": "configuration_update", "tools": {"replace": []}}, *ASK]}),
    (CHAT, "tool_choice.function", {"tool_choice": {"type": "custom", "custom": {"name": "a"}}}),
    (RESPONSES, "input.1", {"input": [*ASK, {"type": "compaction_trigger"}]}),
    (RESPONSES, "reasoning.mode", {"reasoning": {"mode": "pro"}}),
    (RESPONSES, "prompt_cache_options.prewarm", {"prompt_cache_options": {"prewarm": True}}),
    (RESPONSES, "tools.0.async", {"tools": [{"type": "function", "name": "a", "async": True}]}),
    (RESPONSES, "logprobs", {"logprobs": True}),
    (MESSAGES, "output_config.task_budget", {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}),
    (CHAT, "logprobs", {"thinking_token_budget": 2, "logprobs": True}),
    (CHAT, "tools.0.strict", {"tools": [{"function": {"name": "f"}, "strict": True}]}),
    (CHAT, "tools.0.function.input_schema", {"tools": [{"function": {"name": "f", "input_schema": {}}}]}),
    (RESPONSES, "tools.0.input_schema", {"tools": [{"type": "function", "name": "f", "input_schema": {}}]}),
    (RESPONSES, "tools.0.function", {"tools": [{"type": "function", "name": "f", "function": {"parameters": {}}}]}),
    (RESPONSES, "input.1.content", {"input": [*ASK, {"type": "function_call_output", "content": "a"}]}),
    (RESPONSES, "input.0.output", {"input": user(output="a")}),
    (CHAT, "text", {"text": {"format": {"type": "json_object"}}}),
    (RESPONSES, "output_config", {"output_config": {"format": {"type": "json_object"}}}),
    (COMPLETIONS, "output_format", {"output_format": {"type": "json_object"}}),
    (COMPLETIONS, "tool_choice", {"tool_choice": "required"}),
    (MESSAGES, "parallel_tool_calls", {"parallel_tool_calls": False}),
    (CHAT, "json_schema", {"json_schema": {"not": {"const": 1}}}),
    (MESSAGES, "messages.0.content.0.signature",
     {"messages": user(content=[{"type": "thinking", "thinking": "", "signature": "ekiden:é"}])}),
    (COMPLETIONS, "top_logprobs", {"top_logprobs": 2}),
    (TOKENIZE, "add_special_tokens", {"add_special_tokens": True}),
    (TOKENIZE, "tools", {"messages": None, "prompt": "a", "tools": [{"function": {"name": "a"}}]}),
    (DETOKENIZE, "skip_special_tokens", {"skip_special_tokens": True}),
    # Of two that contradict each other, neither wins.
    (CHAT, "max_completion_tokens", {"max_completion_tokens": 5}),
    (CHAT, "sampling_seed", {"sampling_seed": 1}),
    (CHAT, "regex", {"guided_regex": "a", "regex": "b"}),
    (CHAT, "add_generation_prompt", {"add_generation_prompt": True, "continue_final_message": True}),
    (CHAT, "messages.0.reasoning_content", {"messages": user(reasoning="a", reasoning_content="b")}),
    (CHAT, "reasoning.effort", {"reasoning_effort": "low", "reasoning": {"effort": "high"}}),
    (MESSAGES, "chat_template_kwargs.enable_thinking", {"thinking": {"type": "enabled"}} | NO_REASONING),
    (MESSAGES, "stop_sequences", {"stop": ["a"], "stop_sequences": ["b"]}),
    (MESSAGES, "output_format",
     {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
      "output_format": {"type": "json_schema", "schema": {}}}),
]  # fmt: skip


@pytest.mark.parametrize(("route", "place", "fields"), NESTED, ids=[f"{route} {place}" for route, place, _ in NESTED])
def test_a_nested_or_contradicted_field_is_refused_by_its_place(thinker, route, place, fields):
    assert refused_field(thinker, route, **fields) == place


@pytest.mark.parametrize("route", GENERATING)
def test_every_name_for_structured_output_holds_on_every_route(thinker, route):
    def text(**fields):
        return answer(thinker, route, max_tokens=30, **NO_REASONING, **fields)[0]

    assert re.fullmatch(r"x\d{3}", text(regex=r"x\d{3}"))
    assert text(ebnf='root ::= "yes"') == text(guided_choice=["yes"]) == "yes"
    assert text(json_schema=json.dumps(SCHEMA)) == '{"a": 7}'
    for schema in {"json_schema": SCHEMA}, {"json_schema": SCHEMA | {"name": "a", "strict": True}}, {"schema": SCHEMA}:
        assert text(response_format={"type": "json_schema", **schema}) == '{"a": 7}'


def test_the_schema_itself_may_stand_as_json_schema(thinker):
    form = {"type": "json_schema", "json_schema": SCHEMA}
    assert answer(thinker, CHAT, max_tokens=30, response_format=form, **NO_REASONING)[0] == '{"a": 7}'


@pytest.mark.parametrize("route", GENERATING)
def test_other_servers_names_for_sampling_fields_are_honoured(thinker, route):
    eager_to_stop = {"logit_bias": {65: 100}, "stop_token_ids": [65]}
    wanted = answer(thinker, route, seed=5, min_tokens=3, max_tokens=9, **eager_to_stop)
    synonyms = {"seed": None, "sampling_seed": 5, "min_tokens": 0, "min_new_tokens": 3}
    assert answer(thinker, route, **synonyms, **eager_to_stop) == wanted
    assert len(wanted[1]) == 4
    for name in "max_new_tokens", "max_completion_tokens", "max_output_tokens":
        assert len(answer(thinker, route, max_tokens=None, ignore_eos=True, **{name: 2})[1]) == 2
    assert answer(thinker, route, max_completion_tokens=6) == answer(thinker, route), "equal values may go together"


def test_sglangs_extra_key_divides_the_cache(thinker):
    def cached(key):
        usage = post(thinker, COMPLETIONS, prompt="divided " * 20, extra_key=key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a") > 0, cached("b")] == [0, True, 0]


def test_every_way_to_turn_reasoning_off_does_so(thinker):
    wanted = prompt_text(thinker, **NO_REASONING)
    assert wanted != prompt_text(thinker, thinking={"type": "enabled"})
    for fields in (
        {"thinking": {"type": "disabled"}},
        {"thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "high"} | NO_REASONING,
        {"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}},
    ):
        assert prompt_text(thinker, **fields) == wanted


@pytest.mark.parametrize("budget", [0, 7])
@pytest.mark.parametrize("structure", [{}, {"regex": "[a-z]{4}"}])
def test_a_reasoning_budget_closes_the_reasoning_and_the_answer_goes_on(thinker, budget, structure):
    fields = {"max_tokens": 30, "logit_bias": dict.fromkeys([257, 258], -100), **structure}
    _, unlimited = answer(thinker, CHAT, **fields)
    content, ids = answer(thinker, CHAT, thinking_token_budget=budget, **fields)
    closed = ids.index(258) - 1  # A line break comes first.
    assert budget <= closed <= budget + 3, "it may finish a character"
    assert ids[:closed] == unlimited[:closed]
    assert re.fullmatch("[a-z]{4}", content) if structure else len(ids) == 30
    assert answer(thinker, MESSAGES, thinking={"type": "enabled", "budget_tokens": budget}, **fields) == (content, ids)
    assert (
        answer(thinker, CHAT, thinking_token_budget=budget, **fields | {"max_tokens": closed + 2})[1]
        == ids[: closed + 2]
    )


def test_the_tokens_that_close_the_reasoning_meet_no_stop(thinker):
    fields = {"max_tokens": 20, "logit_bias": {257: -100, 258: -100, 198: -100}, "thinking_token_budget": 0}
    content, ids = answer(thinker, CHAT, **fields)
    assert ids[:2] == [198, 258]
    assert (
        answer(thinker, CHAT, stop="\n", **fields)
        == answer(thinker, CHAT, stop_token_ids=[258], **fields)
        == (content, ids)
    )


def test_a_continued_message_goes_on_with_its_reasoning(thinker):
    messages = [*ASK, {"role": "assistant", "content": "<think>Let me see, as this may take a while"}]
    reply = post(thinker, CHAT, messages=messages, continue_final_message=True, logit_bias={258: -100}).json()
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == reply["usage"]["completion_tokens"]


def test_large_integers_keep_their_digits_and_their_bounds(thinker):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"wei": 100000000000000000001}'}}
    messages = [
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "b"},
    ]
    assert "100000000000000000001" in prompt_text(thinker, messages=messages)
    schema = {"type": "integer", "minimum": 2**53 + 1, "exclusiveMaximum": 2**53 + 2}
    assert answer(thinker, CHAT, json_schema=schema, max_tokens=30, **NO_REASONING)[0] == str(2**53 + 1)


def test_bounds_beyond_64_bits_are_narrowed(thinker):
    wide = {"type": "integer", "exclusiveMinimum": -(2**127), "maximum": 2**128}
    assert abs(int(answer(thinker, CHAT, json_schema=wide, max_tokens=30, **NO_REASONING)[0])) < 2**64
    tools = [{"function": {"name": "a", "parameters": {"properties": {"a": wide}}}}]
    assert str(2**64 - 1) in prompt_text(thinker, tools=tools)


def test_a_reasoning_budget_that_cannot_bind_passes(thinker):
    as_claude_code = {"type": "enabled", "budget_tokens": 5}
    assert answer(thinker, MESSAGES, thinking=as_claude_code) == answer(thinker, MESSAGES)
    assert answer(thinker, CHAT, thinking_token_budget=1, **NO_REASONING) == answer(thinker, CHAT, **NO_REASONING)
    assert post(thinker, COUNT, max_tokens=None, thinking=as_claude_code).status_code == 200


def test_omitted_reasoning_is_not_shown_and_still_reaches_the_next_prompt(thinker):
    fields = {"model": "org/thinker", "messages": ASK, "max_tokens": 80}
    fields["extra_body"] = {"seed": 1, "logit_bias": {258: 6}}
    omitted = {"type": "adaptive", "display": "omitted"}
    with anthropic.Anthropic(base_url=thinker.url, api_key="none", max_retries=0) as claude:
        shown, hidden = claude.messages.create(**fields), claude.messages.create(**fields, thinking=omitted)
        with claude.messages.stream(**fields, thinking=omitted) as stream:
            streamed = stream.get_final_message()
    assert shown.content[0].thinking
    assert (hidden.content[0].thinking, hidden.content[1].text) == ("", shown.content[1].text)
    assert streamed.content[0] == hidden.content[0]
    sent_back = {"messages": [*ASK, {"role": "assistant", "content": hidden.to_dict()["content"]}, *ASK]}
    turns = MessagesBody.parse(json.dumps(sent_back).encode()).conversation().turns
    assert turns[1].reasoning == shown.content[0].thinking


def test_a_refusal_and_the_older_form_of_a_call_reach_the_prompt(thinker):
    refusal = {"role": "assistant", "content": None, "refusal": "I would rather not."}
    assert "I would rather not." in prompt_text(thinker, messages=[*ASK, refusal, *ASK])
    function = {"name": "weather", "arguments": '{"city": "Hakone"}'}
    older = [{"role": "assistant", "function_call": function}, {"role": "function", "name": "weather", "content": "b"}]
    newer = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "name": "weather", "content": "b"},
    ]
    assert "Hakone" in prompt_text(thinker, messages=[*ASK, older[0], *ASK])
    assert prompt_text(thinker, messages=ASK + older) == prompt_text(thinker, messages=ASK + newer)
    both = [newer[0] | older[0], newer[1]]
    assert prompt_text(thinker, messages=ASK + both) == prompt_text(thinker, messages=ASK + newer)


def test_a_name_reaches_the_prompt(thinker):
    named = user(name="Annabel")
    assert "Annabel" in prompt_text(thinker, messages=named)
    with Client(f"127.0.0.1:{thinker.grpc_port}") as client:
        assert "Annabel" in client.detokenize(client.tokenize(named))


def test_the_failure_of_a_tool_reaches_the_prompt(thinker):
    def count(is_error):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "b", "input": {}}]}
        result = user(content=[{"type": "tool_result", "tool_use_id": "a", "content": "c", "is_error": is_error}])
        return post(thinker, COUNT, messages=[*ASK, call, *result]).json()["input_tokens"]

    assert count(is_error=True) > count(is_error=False)


def test_a_tools_examples_and_output_schema_reach_the_prompt(thinker):
    def length_with(description):
        return prompt_length(thinker, CHAT, tools=[{"function": {"name": "a", "description": description}}])

    tool = {"name": "a", "description": "b", "input_examples": [{"c": 1}], "output_schema": {"type": "string"}}
    forms = {CHAT: {"function": tool}, MESSAGES: tool | {"input_schema": {}}, RESPONSES: tool | {"type": "function"}}
    expected = length_with('b\nOutput schema: {"type":"string"}\nExample input: {"c":1}')
    assert [prompt_length(thinker, route, tools=[form]) for route, form in forms.items()] == [expected] * 3


def test_a_system_message_is_cleared_at_the_next_user_message_if_it_asks(thinker):
    def count(*messages):
        return post(thinker, COUNT, messages=messages).json()["input_tokens"]

    note, reply = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hi"}
    passing = note | {"clear_at": "next_user_message"}
    assert count(*ASK, passing) == count(*ASK, note)
    assert count(*ASK, passing, reply, *ASK) == count(*ASK, reply, *ASK)


def test_grpc_refuses_the_fields_of_a_conversation_beside_a_raw_prompt(thinker):
    with Client(f"127.0.0.1:{thinker.grpc_port}") as client:
        for name, value in ("tool_choice", {"name": "a"}), ("continue_final_message", True):
            with pytest.raises(grpc.RpcError, match=f"{name}: can go only with messages"):
                client.generate("a", max_tokens=1, **{name: value})
