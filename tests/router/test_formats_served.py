"""The formats of Gemma 4 and Kimi K3 through a router and a worker, on every API."""

import json
from itertools import pairwise

import anthropic
import openai
import pytest

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.tokenizer import Tokenizer
from ekiden.decode_service.service import DecodeService
from tests.gemma import write_gemma_tokenizer
from tests.in_one_loop import joined, listening, load_worker
from tests.kimi import write_k3_tokenizer
from tests.scripted import write_reciter

ASK, ARGUMENTS = [{"role": "user", "content": "Hi"}], {"text": "the relay goes on"}
SCHEMA = {
    "type": "object", "properties": {"text": {"const": ARGUMENTS["text"]}}, "required": ["text"],
    "additionalProperties": False,
}  # fmt: skip
# How each is written, and the tokens that it recites from its prompt's last. A grammar leaves no choice after them.
MODELS = {
    "gemma4": (
        lambda folder: write_gemma_tokenizer(folder, "gemma4", ["thought"]),
        ["\n", "<|channel>", "thought", "O", "K", "<channel|>"],
    ),
    "kimi_k3": (write_k3_tokenizer, ["<|sep|>", "O", "K", "<|close|>"]),
}


def write_model(folder, name):
    write, script = MODELS[name]
    tokenizer = Tokenizer(Checkpoint(str(write(folder))))
    ids = [token for piece in script for token in tokenizer.encode_markup(piece)]
    steps = dict.fromkeys(pairwise(ids), 9)
    if name == "gemma4":
        steps[ids[-1], tokenizer.added_tokens["<|tool_call>"]] = 9
    return write_reciter(folder, steps, max(tokenizer.added_tokens.values()) + 300, tokenizer.eos_token_ids[0])


@pytest.mark.parametrize("name", MODELS)
async def test_every_api_gets_reasoning_and_then_a_call_or_structured_content(tmp_path, name):
    checkpoint = Checkpoint(str(write_model(tmp_path, name)))
    worker = load_worker(DecodeService, tmp_path)
    try:
        async with (
            joined(checkpoint, [worker]) as (router, _),
            listening(router) as (port, _),
            openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as gpt,
            anthropic.AsyncAnthropic(base_url=f"http://127.0.0.1:{port}", api_key="none", max_retries=0) as claude,
        ):
            extra = {"thinking": {"type": "enabled"}, "temperature": 0, "return_token_ids": True}
            common = {"model": router.model, "extra_body": extra}
            function = {"name": "f", "parameters": SCHEMA, "strict": True}

            tools = {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
            (choice,) = (
                await gpt.chat.completions.create(**common, **tools, messages=ASK, tool_choice="required")
            ).choices
            assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (
                "OK",
                None,
                "tool_calls",
            )
            assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS

            tools = {"tools": [{"type": "function", **function}], "tool_choice": {"type": "function", "name": "f"}}
            *_, last = [event async for event in await gpt.responses.create(**common, **tools, input=ASK, stream=True)]
            thought, call = last.response.output
            assert (thought.content[0].text, json.loads(call.arguments)) == ("OK", ARGUMENTS)

            tools = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}}
            async with claude.messages.stream(**common, **tools, messages=ASK, max_tokens=200) as stream:
                thought, call = (message := await stream.get_final_message()).content
            assert (thought.thinking, call.input, message.stop_reason) == ("OK", ARGUMENTS, "tool_use")

            extra["thinking"]["budget_tokens"] = 1 if name == "kimi_k3" else 2  # Gemma's `thought` counts.
            structured = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
            reply = await gpt.chat.completions.create(**common, messages=ASK, response_format=structured)
            said = reply.choices[0].message
            assert (said.reasoning, json.loads(said.content)) == ("O", ARGUMENTS)
            assert ("response_format" in Tokenizer(checkpoint).decode(reply.prompt_token_ids)) == (name == "kimi_k3")
    finally:
        worker.engine.close()
