"""Finds what a chat template leaves out, by rendering a copy of the conversation with a mark in each piece."""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from ekiden.router.chat.conversation import Tool, ToolCall, Turn
from ekiden.router.chat.rewrites import END_THINK, Part

_INDEX_DIGITS = 8


class Tracer:
    """Marks each piece of a conversation.

    `turns` and `tools` are the marked copy. A mark is digits, which survive trimming and escaping.
    """

    def __init__(self, turns: Sequence[Turn], tools: Sequence[Tool], hide: Callable[[str], str]) -> None:
        """`hide` keeps the template from acting on special tokens that are typed in a text."""
        self._hide = hide
        self._prefix = str(10**18 + secrets.randbelow(10**18))
        self._fields: list[str] = []  # Where in the request each mark's piece is.
        self._image_marks: list[int] = []
        self.turns = [self._mark_turn(turn, f"messages.{index}") for index, turn in enumerate(turns)]
        self.tools = [self._mark_tool(tool, f"tools.{index}") for index, tool in enumerate(tools)]

    def first_loss(self, rendered: str) -> str | None:
        """The field of the first piece that the copy's rendering lacks, or of an image that is out of order."""
        pattern = re.compile(rf"('text': ['\"])?{self._prefix}(\d{{{_INDEX_DIGITS}}})")
        # A template that expects a string prints a list of parts as Python does. That does not count.
        places = {int(found[2]): found.start() for found in pattern.finditer(rendered) if not found[1]}
        lost = [index for index in range(len(self._fields)) if index not in places]
        if not lost:
            pairs = zip(self._image_marks, self._image_marks[1:], strict=False)
            lost = [later for earlier, later in pairs if places[earlier] > places[later]]
        return self._fields[lost[0]] if lost else None

    def unmark(self, text: str) -> str:
        return re.sub(rf"_?{self._prefix}\d{{{_INDEX_DIGITS}}}", "", text)

    def _mark(self, field: str) -> str:
        self._fields.append(field)
        return f"{self._prefix}{len(self._fields) - 1:0{_INDEX_DIGITS}}"

    def _marked(self, text: str, field: str) -> str:
        return f"{text}_{self._mark(field)}"

    def _mark_turn(self, turn: Turn, field: str) -> Turn:
        parts: list[Part] = []
        for part in turn.parts:
            if not isinstance(part, str):
                self._image_marks.append(len(self._fields))
                parts += [self._mark(field), part]
                continue
            # Templates drop an earlier turn's reasoning on purpose.
            reasoning, end, text = part.rpartition(END_THINK) if turn.role == "assistant" else ("", "", part)
            text = self._hide(text) if turn.role == "assistant" else text
            parts.append(reasoning + end + (self._marked(self._mark(field) + text, field) if text.strip() else text))
        calls = [
            ToolCall(call.id, self._marked(call.name, field), self._mark_arguments(call.arguments, field))
            for call in turn.calls
        ]
        return turn._replace(parts=parts, calls=calls, name=turn.name and self._marked(turn.name, field))

    def _mark_arguments(self, arguments: dict[str, Any], field: str) -> dict[str, Any]:
        return {
            self._marked(key, field): self._marked(value, field) if isinstance(value, str) else value
            for key, value in arguments.items()
        }

    def _mark_tool(self, tool: Tool, field: str) -> Tool:
        marked: dict[str, Any] = {"name": self._marked(tool.name, field)}
        if tool.description:
            marked["description"] = self._marked(tool.description, field)
        if tool.parameters and isinstance(properties := tool.parameters.get("properties"), dict):
            properties = {self._marked(key, field): schema for key, schema in properties.items()}
            marked["parameters"] = {**tool.parameters, "properties": properties}
        return tool.model_copy(update=marked)
