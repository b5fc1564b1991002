"""gpt-oss's format: its prompts, its answers and their grammars, and all of them through a router."""

import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from ekiden import SamplingParams
from ekiden.client import AsyncClient
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import Structure, bundle
from ekiden.core.detokenizer import Detokenizer
from ekiden.core.grammars import Grammars
from ekiden.core.harmony import ASSISTANT, CALL, END, NEXT_MESSAGE, RETURN, TOKENS
from ekiden.core.tokenizer import Tokenizer
from ekiden.decode_service.service import DecodeService
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, ToolChoice, Turn
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.grammar import AnswerGrammar
from ekiden.router.chat.harmony_splitter import HarmonySplitter
from ekiden.router.chat.splitter import Expectation
from ekiden.router.outputs import generation
from ekiden.router.outputs.generation import OutputProcessor
from tests.chat_templates import random_conversation
from tests.harmony import write_harmony, write_scripted_harmony
from tests.in_one_loop import joined, listening, load_worker

ANALYSIS, PREAMBLE, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
THOUGHT, HEAD = f"{ANALYSIS}Hm.{NEXT_MESSAGE}", "<|start|>system<|message|>Reasoning: medium<|end|>"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
F, STRICT, CALLED = Tool(name="f"), Tool(name="f", parameters=SCHEMA, strict=True), [("f", '{"n":1}', "completed")]
USER, REQUIRED = Turn("user", ["Hi"]), ToolChoice("required")


class Model:
    def __init__(self, checkpoint):
        self.checkpoint, self.tokenizer = checkpoint, Tokenizer(checkpoint)
        self.dialect, self.grammars = Dialect(self.tokenizer), Grammars(checkpoint, 263)

    def encode(self, conversation):
        return self.dialect.encode(conversation, 10**6, on_fallback=lambda: pytest.fail("it fell back"))

    def prompt(self, *turns, **options):
        return self.tokenizer.decode(self.encode(Conversation(turns, **options)))

    def expect(self, tools=(F,), structured=False, **options):
        return Expectation.of(Conversation([USER], tools=tools, **options), self.dialect, "", structured)

    def read(self, answer, expected=None, end="stop", **params):
        """The reasoning, the content and the calls."""
        tokens = self.tokenizer.encode_markup(answer) if isinstance(answer, str) else answer
        text = Detokenizer(self.tokenizer, SamplingParams(**params), shown=self.dialect.markup_ids)
        processor = OutputProcessor(text, HarmonySplitter(expected or self.expect(), self.tokenizer))
        delta = processor.read(SimpleNamespace(tokens=tokens, end=end, read_until=lambda _: []), len(tokens))
        assert list(delta.call_pieces) == delta.calls
        return delta.reasoning, delta.text + delta.epilogue, [(c.name, c.arguments, c.status) for c in delta.calls]

    def matcher(self, expected):
        content = {"content": Structure(json=SCHEMA).to_lark()} if expected.structured else {}
        return self.grammars.matcher(bundle(AnswerGrammar(self.tokenizer.added_tokens).write(expected), **content))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_harmony(tmp_path_factory.mktemp("harmony")))


def test_the_tokenizer_is_that_of_transformers_and_a_call_ends_a_turn(model):
    tokenizer = model.tokenizer
    assert tokenizer.to_json() == AutoTokenizer.from_pretrained(model.checkpoint.folder).backend_tokenizer.to_str()
    assert set(map(tokenizer.spell, tokenizer.eos_token_ids)) == {CALL, RETURN}


def test_reasoning_stays_in_the_prompt_until_an_answer_follows_it(model):
    calling = Turn("assistant", ["Wait."], "Hm.", [ToolCall("a", "f", {"n": "é"}), ToolCall("b", "g", {})])
    turns = USER, calling, Turn("tool", ['"1"'], answers="a"), Turn("tool", ["2"], answers="b", is_error=True)
    expected = (
        f"{HEAD}<|start|>user<|message|>Hi{NEXT_MESSAGE}{THOUGHT}{PREAMBLE}Wait.{NEXT_MESSAGE}"
        ' to=functions.f<|channel|>commentary json<|message|>{"n":"é"}<|call|>'
        "<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>"
        f'<|start|>functions.f to=assistant{PREAMBLE}"1"<|end|>'
        f"<|start|>functions.g to=assistant{PREAMBLE}Error: 2{NEXT_MESSAGE}"
    )
    assert model.prompt(*turns) == expected
    answer, later = Turn("assistant", ["Yes"], "So."), f"<|start|>developer<|message|># Instructions\n\nBe brief.{END}"
    answered = f"{expected.replace(THOUGHT, '')}{FINAL}Yes{END}{later}{ASSISTANT}"
    assert model.prompt(*turns, answer, Turn("developer", ["Be brief."])) == answered
    assert model.prompt(*turns, answer, ending="last turn") == f"{expected}{ANALYSIS}So.{NEXT_MESSAGE}{FINAL}Yes"


def test_any_conversation_is_carried_whole_and_in_order(model):
    for seed in range(20):
        conversation, tool_words, pieces = random_conversation(seed)
        prompt = model.tokenizer.decode(model.encode(conversation))
        assert all(word in prompt for word in tool_words)
        assert (places := list(map(prompt.index, pieces))) == sorted(places)


def test_typed_markup_stays_text(model):
    def markup(text):
        calling = Turn("assistant", [text], text, [ToolCall("a", text, {text: text})])
        turns = [Turn("system", [text]), Turn("user", [text], name=text), calling, Turn("tool", [text], answers="a")]
        ids = model.encode(Conversation(turns, {"reasoning_effort": text}, [Tool(name="f", description=text)]))
        return [id_ for id_ in ids if id_ in model.tokenizer.special_ids]

    assert markup("".join(TOKENS) + FINAL) == markup("a")


@pytest.mark.parametrize(
    ("variables", "effort"),
    [({"reasoning_effort": level}, shown) for level, shown in [("high", "high"), ("max", "high"), ("none", "low")]]
    + [({"enable_thinking": False}, "low")],
)
def test_an_effort_becomes_one_of_the_three_that_the_model_knows(model, variables, effort):
    assert model.prompt(USER, template_variables=variables).startswith(HEAD.replace("medium", effort))


def test_a_default_that_is_no_string_is_shown(model):
    tool = Tool(name="f", parameters={"properties": {"n": {"enum": [1, 2], "default": 2}, "any": True}})
    assert "[f n=2 any]" in model.prompt(USER, tools=[tool])


def test_a_template_that_the_operator_gives_writes_the_turns_too(model):
    source = "{% for m in messages %}<|channel|>{{ m.thinking }}{{ m.content }}{% endfor %}"
    own = Model(Checkpoint(str(model.checkpoint.folder), chat_template=source))
    assert own.prompt(USER, Turn("assistant", ["Yes"], "So.")) == "<|channel|>Hi<|channel|>So.Yes"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"{THOUGHT}{FINAL} 駅伝\n{RETURN}", ("Hm.", " 駅伝\n", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}a{NEXT_MESSAGE}{FINAL}b{RETURN}", ("Hm.\nHm.", "a\nb", [])),
        (f'{THOUGHT}{PREAMBLE}Wait.{NEXT_MESSAGE}{TO_F}{{"n": 1}}{CALL}', ("Hm.", "Wait.", CALLED)),
        (f' to=functions.f<|channel|>commentary json<|message|>{{"n":1}}{CALL}', ("", "", CALLED)),
        (f'<|channel|>analysis to=f<|constrain|>json<|message|>{{"n":1}}{CALL}', ("", "", CALLED)),
        (f'{TO_F}{{"n":1}}{NEXT_MESSAGE}{TO_F}{{"n":1}} a{NEXT_MESSAGE}{FINAL}b', ("", "a\nb", CALLED * 2)),
        (f"{TO_F}{CALL}", ("", "", [("f", "{}", "completed")])),
        (f"{TO_F}{{n}}{CALL}", ("", "to=functions.f {n}", [])),
        (f"<|channel|>analysis to=python code<|message|>1+1{CALL}", ("1+1", "", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"{ANALYSIS}Hm.{FINAL}a", ("Hm.", "a", [])),
        (f"<|channel|>final No mark{RETURN}", ("", "No mark", [])),
        ("<|channel|>final " + "x" * 300, ("", "x" * 300, [])),
        (" 駅, no header", ("", " 駅, no header", [])),
    ],
)
def test_messages_are_read_by_their_headers(model, answer, expected):
    assert model.read(answer) == expected


def test_markup_that_the_model_spells_is_text(model):
    encode, spelt = model.tokenizer.encode_markup, f"a{NEXT_MESSAGE}{TO_F}{{}}"
    assert model.read(encode(FINAL) + [id_ for letter in spelt for id_ in encode(letter)]) == ("", spelt, [])


def test_an_answer_may_be_cut_off_anywhere_and_no_stop_string_matches_a_header(model):
    tokens = model.tokenizer.encode_markup(f'{THOUGHT}{TO_F}{{"n":"abc"}}')
    for length in range(1, len(tokens)):
        reasoning, content, calls = model.read(tokens[:length], end="length")
        assert ("Hm.".startswith(reasoning), content) == (True, "")
        assert all(status == "incomplete" for *_, status in calls)
    assert model.read(tokens, stop=["a", ".x"]) == ("Hm.", "", [("f", '{"n":"', "incomplete")])
    assert model.read(tokens, stop=[END]) == ("Hm.", "", [])


def test_the_choice_of_tools_and_the_prompts_end_are_heeded(model):
    call = f'{TO_F}{{"n":1}}'
    assert model.read(call, model.expect(tool_choice=ToolChoice("none"))) == ("", '{"n":1}', [])
    only_one = model.expect(tool_choice=ToolChoice(parallel=False))
    assert model.read(call + NEXT_MESSAGE + call, only_one) == ("", '{"n":1}', CALLED)
    assert model.read(" to=be", model.expect(ending="last turn")) == ("", " to=be", [])
    assert model.read(f"{ASSISTANT}{THOUGHT}{FINAL}a", model.expect(ending="none")) == ("Hm.", "a", [])


ANSWERS = {
    "call": f'{THOUGHT}{TO_F}{{"n": 1}}',
    "early recipient": ' to=functions.f<|channel|>commentary json<|message|>{"n": 1}',
    "preamble": f'{THOUGHT}{PREAMBLE}a{NEXT_MESSAGE}{TO_F}{{"n": 1}}',
    "wrong arguments": f'{TO_F}{{"n": 3}}',
    "other tool": f'{TO_F.replace(".f", ".g")}{{"n": 1}}',
    "prose": f"{THOUGHT}{FINAL}a",
    "json": f'{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{"n": 1}}',
    "only reasoning": f"{ANALYSIS}Hm.",
}


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"tools": [STRICT]}, {"call", "early recipient", "preamble", "prose", "json"}),
        ({"tools": [STRICT, Tool(name="g")], "tool_choice": ToolChoice("required", "f")}, {"call", "early recipient"}),
        ({"tools": [STRICT], "structured": True}, {"call", "early recipient", "json"}),
        ({"tools": [], "structured": True}, {"json"}),
    ],
)
def test_a_grammar_holds_what_follows_the_reasoning(model, options, allowed):
    def allows(answer):
        matcher = model.matcher(model.expect(**options))
        return matcher.consume_tokens(model.tokenizer.encode_markup(answer)) and matcher.is_accepting()

    assert {name for name, answer in ANSWERS.items() if allows(answer)} == allowed


@pytest.mark.parametrize("ending", ["new turn", "last turn", "none"])
@pytest.mark.parametrize("options", [{}, {"tool_choice": REQUIRED}, {"structured": True}])
def test_whatever_a_grammar_allows_is_read_as_it_is_meant(model, ending, options):
    expected, rng = model.expect([STRICT], ending=ending, **options), random.Random(0)
    for _ in range(10):
        matcher, tokens = model.matcher(expected), []
        while not set(tokens) & set(model.tokenizer.eos_token_ids):
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(mask).tolist()
            tokens.append(rng.choice(allowed[-3:] if rng.random() < 0.3 else allowed))  # The last are markup.
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        _, content, calls = model.read(tokens, expected)
        assert all(json.loads(arguments)["n"] in (1, 2) and status == "completed" for _, arguments, status in calls)
        if options:
            assert not content if calls else expected.structured and json.loads(content)["n"] in (1, 2)


PIECES = [f"{line}: the relay goes on. " for line in range(8)]
ARGUMENTS, ASK = {"text": "".join(PIECES)}, [{"role": "user", "content": "Hi"}]
SCRIPT = (
    f"{ANALYSIS}Let me^ think.{NEXT_MESSAGE} to=functions.f<|channel|>commentary^ json<|message|>"
    f'{{"text":"{"^".join(PIECES)}"}}{CALL}'
)


@asynccontextmanager
async def serving(folder, script):
    worker = load_worker(DecodeService, write_scripted_harmony(folder, script))
    try:
        async with (
            joined(Checkpoint(str(folder)), [worker]) as (router, _),
            listening(router) as (port, gateway),
            openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as gpt,
            anthropic.AsyncAnthropic(base_url=f"http://127.0.0.1:{port}", api_key="none", max_retries=0) as claude,
            AsyncClient(f"127.0.0.1:{gateway.port}") as rpc,
        ):
            yield SimpleNamespace(gpt=gpt, claude=claude, rpc=rpc, model=router.model)
    finally:
        worker.engine.close()


async def test_every_api_streams_reasoning_and_a_call_and_takes_them_back(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_TOKENS_PER_TURN", 1)  # Or a busy machine would join the deltas.
    script = SCRIPT.replace(" to=functions.f<|channel|>commentary^", "<|channel|>commentary^ to=functions.f^")
    async with serving(tmp_path, script) as served:
        gpt, common, schema = served.gpt, {"model": served.model}, {"type": "object"}
        function, again = {"name": "f", "parameters": schema}, {"extra_body": {"return_token_ids": True}}

        request = common | {"tools": [{"type": "function", "function": function}], "max_tokens": 50}
        chunks = [c.choices[0] async for c in await gpt.chat.completions.create(**request, messages=ASK, stream=True)]
        pieces = [piece.function.arguments for chunk in chunks for piece in chunk.delta.tool_calls or ()]
        assert (json.loads("".join(pieces)), chunks[-1].finish_reason) == (ARGUMENTS, "tool_calls")
        assert len(pieces) > 3
        whole = await gpt.chat.completions.create(**request, messages=ASK)
        said = whole.choices[0].message
        assert (said.reasoning, said.content) == ("Let me think.", None)
        assert whole.usage.completion_tokens_details.reasoning_tokens == 3
        history = [*ASK, said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "ok"}]
        prompts = [(await gpt.chat.completions.create(**request, messages=history, **again)).prompt_token_ids]

        request = common | {"tools": [{"type": "function", **function}], "max_output_tokens": 50}
        *_, last = [event async for event in await gpt.responses.create(**request, input=ASK, stream=True)]
        thought, call = last.response.output
        assert (thought.content[0].text, json.loads(call.arguments)) == ("Let me think.", ARGUMENTS)
        history = [*ASK, thought, call, {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}]
        prompts.append((await gpt.responses.create(**request, input=history, **again)).prompt_token_ids)

        request = common | {"tools": [{"name": "f", "input_schema": schema}], "max_tokens": 50}
        async with served.claude.messages.stream(**request, messages=ASK) as stream:
            thought, call = (message := await stream.get_final_message()).content
        assert (thought.thinking, call.input, message.stop_reason) == ("Let me think.", ARGUMENTS, "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "ok"}
        history = [*ASK, {"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
        prompts.append((await served.claude.messages.create(**request, messages=history, **again)).prompt_token_ids)

        (answer,) = await served.rpc.generate(ASK, tools=[function], max_tokens=50)
        assert (answer.reasoning, json.loads(answer.tool_calls[0].arguments)) == ("Let me think.", ARGUMENTS)

    (prompt,) = set(map(Tokenizer(Checkpoint(str(tmp_path))).decode, prompts))
    assert prompt.endswith(
        f"Hi{NEXT_MESSAGE}{SCRIPT.replace('^', '')}<|start|>functions.f to=assistant{PREAMBLE}ok{NEXT_MESSAGE}"
    )


async def test_an_answer_follows_reasoning_that_is_whole_cut_short_or_off(tmp_path):
    async with serving(tmp_path, f'{ANALYSIS}Let me^ think.{NEXT_MESSAGE}{FINAL}{{"n":^1}}{RETURN}') as served:

        async def ask(**fields):
            reply = await served.gpt.chat.completions.create(model=served.model, messages=ASK, extra_body=fields)
            (choice,) = reply.choices
            return choice.message.model_extra.get("reasoning") or "", choice.message.content, choice.finish_reason

        assert await ask() == ("Let me think.", '{"n":1}', "stop")
        assert await ask(thinking_token_budget=2) == ("Let me", '{"n":1}', "stop")
        assert (await ask(reasoning_effort="none"))[0] == ""
        structured = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        reasoning, content, _ = await ask(response_format=structured, thinking_token_budget=2)
        assert (reasoning, json.loads(content)["n"] in (1, 2)) == ("Let me", True)
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
        assert await ask(tools=tools, tool_choice="required", max_tokens=99) == ("Let me think.", None, "tool_calls")
