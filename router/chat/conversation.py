"""A conversation, in the one form that every front end gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, StrictBool

from ekiden.core.constraints import JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.router.image_files import ImageSource

MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_TEMPLATE_VARIABLES = 32
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
TemplateVariables = dict[str, StrictBool | int | float | str]
_ROLES = "system", "developer", "user", "assistant", "tool"


class Tool(BaseModel):
    name: ToolName
    description: Annotated[str, Field(min_length=0)] | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def describe(self) -> dict[str, Any]:
        """As chat templates take it."""
        schema = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": schema}
        return {"type": "function", "function": function}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class Turn(NamedTuple):
    role: str
    parts: Sequence[str | ImageSource]
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    answers: str = ""  # The id of the call whose result it is.


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str = ""  # The only one that may be called.
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    ending: Literal["new turn", "last turn", "none"] = "new turn"  # What the answer is part of.

    @property
    def images(self) -> list[ImageSource]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImageSource)]

    @property
    def callable_tools(self) -> list[Tool]:
        mode, name, _ = self.tool_choice
        return [tool for tool in self.tools if mode != "none" and name in ("", tool.name)]

    def check(self) -> None:
        for place, count, least, most in (
            ("messages", len(self.turns), 1, MAX_MESSAGES),
            ("tools", len(self.tools), 0, MAX_TOOLS),
            ("chat_template_kwargs", len(self.template_variables), 0, MAX_TEMPLATE_VARIABLES),
        ):
            if not least <= count <= most:
                raise InvalidRequestError(place, f"there must be from {least} to {most}")
        for index, turn in enumerate(self.turns):
            if turn.role not in _ROLES:
                raise InvalidRequestError(f"messages.{index}.role", f"must be one of {', '.join(_ROLES)}")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequestError("tools", "two have the same name")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in tools")
