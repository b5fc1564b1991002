"""What a model's chat template can do, and conversations in the shape that it needs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, product
from typing import Any

from ekiden.core.errors import InvalidRequestError
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation, Tool, ToolCall, Turn
from ekiden.router.chat.formats import DEFAULT_FORMAT, FORMATS, ToolFormat

THINK, END_THINK = "<think>", "</think>"
_SAMPLE_TOOL = Tool(name="sample", description="unmistakable", parameters={"properties": {"key": {"type": "string"}}})
_SAMPLE_CALL = ToolCall("", "sample", {"key": "value"})
_SAMPLE = [Turn("user", ["a"]), Turn("assistant", [], calls=[_SAMPLE_CALL]), Turn("tool", ["b"])]
_TOOLS_TEXT = """You can call these functions:
{tools}

To call one, answer in this form, with its name and its arguments:
{example}"""
Message = dict[str, Any]


class Dialect:
    """It shows the template a sample call, and sees what becomes of it. What the template cannot do is done here."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.reasons = END_THINK in tokenizer.chat_template
        self._lists_tools = str(_SAMPLE_TOOL.description) in self._try(self._messages(_SAMPLE[:1]))
        self._has_system_role = bool(self._try(self._messages([Turn("system", ["a"]), _SAMPLE[0]])))
        own, self._arguments_as_text = self._find_format()
        self.format, self._writes_calls = own or DEFAULT_FORMAT, own is not None
        markup = "".join(self.format.markup) + THINK + END_THINK
        self.markup_ids = {id_ for text, id_ in tokenizer.added_tokens.items() if text in markup}

    def encode(self, conversation: Conversation, max_tokens: int) -> list[int]:
        conversation.check()
        turns, tools = conversation.turns, [tool.describe() for tool in conversation.tools]
        if tools and not (self._lists_tools and self._writes_calls):
            turns, tools = self._with_tools_described(turns, tools), []
        if not self._writes_calls and any(turn.calls for turn in turns):
            turns = list(self._as_plain_text(turns))
        options = {
            "tools": tools or None,
            "add_generation_prompt": conversation.ending == "new turn",
            "continue_final_message": conversation.ending == "last turn",
        }
        messages = self._messages(turns, self._arguments_as_text)
        return self._tokenizer.encode_chat(messages, max_tokens, conversation.template_variables, **options)

    def _find_format(self) -> tuple[ToolFormat | None, bool]:
        texts = {as_text: self._try(self._messages(_SAMPLE, as_text)) for as_text in (False, True)}
        for spaces_count, as_text, own in product((True, False), texts, FORMATS.values()):
            wanted = own.first + own.around_arguments("sample")[0] + own.write_arguments(_SAMPLE_CALL.arguments)
            if wanted in texts[as_text] or (not spaces_count and _squeeze(wanted) in _squeeze(texts[as_text])):
                return own, as_text
        return None, False

    def _try(self, messages: list[Message]) -> str:
        with suppress(InvalidRequestError):
            return self._tokenizer.decode(self._tokenizer.encode_chat(messages, 2**20, tools=[_SAMPLE_TOOL.describe()]))
        return ""

    def _with_tools_described(self, turns: Sequence[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _TOOLS_TEXT.format(tools=listed, example=self.format.write([("name", {"argument": "value"})]))
        if turns[0].role in ("system", "developer"):
            return [turns[0]._replace(parts=[*turns[0].parts, f"\n{text}"]), *turns[1:]]
        if self._has_system_role:
            return [Turn("system", [text]), *turns]
        return [turns[0]._replace(parts=[f"{text}\n", *turns[0].parts]), *turns[1:]]

    def _as_plain_text(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        """Results in a row make one turn, as some templates want the roles to alternate."""
        for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
            if are_results:
                yield Turn(
                    "user", [part for one in run for part in ("<tool_response>", *one.parts, "</tool_response>")]
                )
                continue
            for turn in run:
                written = self.format.write([call[1:] for call in turn.calls])
                yield turn._replace(parts=[*filter(None, turn.parts), written], calls=()) if turn.calls else turn

    @staticmethod
    def _messages(turns: Sequence[Turn], arguments_as_text: bool = False) -> list[Message]:
        """Calls are numbered, so that their random ids change no prompt. Mixtral's template wants nine characters."""
        messages, known, count = [], {}, 0
        for turn in turns:
            content = [part if isinstance(part, str) else None for part in turn.parts]
            message: Message = {"role": "system" if turn.role == "developer" else turn.role, "content": content}
            if turn.reasoning:
                message["reasoning_content"] = turn.reasoning
            for call in turn.calls:
                known[call.id], count = {"tool_call_id": f"call{count:05}", "name": call.name}, count + 1
                arguments = json.dumps(call.arguments, ensure_ascii=False) if arguments_as_text else call.arguments
                function = {"name": call.name, "arguments": arguments}
                entry = {"id": known[call.id]["tool_call_id"], "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(entry)
            messages.append(message | known.get(turn.answers, {}) if turn.role == "tool" else message)
        return messages


def _squeeze(text: str) -> str:
    return "".join(text.split())
