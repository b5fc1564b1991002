"""What each front end makes of a conversation, before any template sees it."""

import json

from ekiden.protos import inference_pb2 as api
from ekiden.router.gateways.grpc.requests import to_prompt
from ekiden.router.gateways.http.anthropic_requests import MessagesBody
from ekiden.router.gateways.http.openai_requests import ChatBody
from ekiden.router.gateways.http.responses_requests import ResponsesBody

ASK = {"role": "user", "content": "a", "name": "Ann"}


def read(body, **fields):
    return body.parse(json.dumps(fields).encode()).request().prompts[0]


def test_names_and_failed_results_reach_the_conversation_over_every_front_end():
    result = {"role": "tool", "content": "b", "tool_call_id": "c", "is_error": True}
    block = {"type": "tool_result", "content": "b", "tool_use_id": "c"}
    item = {"type": "function_call_output", "output": "b", "call_id": "c", "is_error": True}
    for conversation in (
        read(ChatBody, messages=[ASK, result]),
        read(ResponsesBody, input=[ASK, item]),
        read(MessagesBody, messages=[ASK, {"role": "user", "content": [block | {"is_error": True}]}]),
        read(MessagesBody, messages=[ASK, {"role": "user", "content": [block | {"status": "failed"}]}]),
        to_prompt(api.GenerateRequest(messages=[ASK, result])),
    ):
        summary = [(turn.role, turn.parts, turn.answers, turn.name, turn.is_error) for turn in conversation.turns]
        assert summary == [("user", ["a"], "", "Ann", False), ("tool", ["b"], "c", "", True)]


def test_responses_join_the_items_of_one_answer_but_not_of_two_speakers():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    first, second = ({"role": "assistant", "content": name.lower(), "name": name} for name in "BC")
    turns = read(ResponsesBody, input=[ASK, thought, first, second]).turns
    assert [(turn.name, turn.reasoning, turn.parts) for turn in turns[1:]] == [("B", "hm", ["b"]), ("C", "", ["c"])]


def test_anthropics_latest_effort_goes_to_the_template_and_does_not_turn_reasoning_on():
    low, high = ({"output_config": {"effort": effort}} for effort in ("low", "high"))
    assert read(MessagesBody, messages=[ASK], **low).template_variables == {"reasoning_effort": "low"}
    changed = read(MessagesBody, messages=[{"role": "system"} | high, ASK], **low)
    assert (changed.template_variables, len(changed.turns)) == ({"reasoning_effort": "high"}, 1)
