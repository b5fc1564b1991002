"""A conversation, in the one form that every gateway gives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, StrictBool

from ekiden.core.constraints import JsonObject, Structure
from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import MAX_VIDEOS
from ekiden.router.inputs.image_files import ImageSource

MAX_MESSAGES = 4096
MAX_PARTS = 16384
MAX_TOOLS = 512
MAX_TEMPLATE_VARIABLES = 32
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
ROLES = "system", "user", "assistant", "tool"  # A template sees only these: "developer" becomes "system".


def _limit_variables(variables: object) -> object:
    """Drop null variables, and refuse too many before each is validated, which would take long."""
    if not isinstance(variables, dict):
        return variables
    if len(variables) > MAX_TEMPLATE_VARIABLES:
        raise ValueError(f"there must be at most {MAX_TEMPLATE_VARIABLES}")
    return {name: value for name, value in variables.items() if value is not None}


TemplateVariables = Annotated[dict[str, StrictBool | int | float | str], BeforeValidator(_limit_variables)]


def check_counts(messages: int, parts: Iterable[int], tools: int) -> None:
    """Refuse too many messages, parts or tools. `parts` has each message's count of parts and calls."""
    if not 1 <= messages <= MAX_MESSAGES:
        raise InvalidRequestError("messages", f"there must be from 1 to {MAX_MESSAGES}")
    if sum(parts) > MAX_PARTS:
        raise InvalidRequestError("messages", f"they must have at most {MAX_PARTS} parts in all")
    if tools > MAX_TOOLS:
        raise InvalidRequestError("tools", f"there must be at most {MAX_TOOLS}")


class Tool(BaseModel):
    name: ToolName
    description: Annotated[str, Field(min_length=0)] | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def describe(self) -> dict[str, Any]:
        """Return the tool as chat templates take it."""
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
    name: str = ""  # Of the participant, or of the function whose result it is.
    is_error: bool = False  # Whether the call whose result it is has failed.


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str = ""  # The only one that may be called.
    parallel: bool = True

    def allows(self, tool: str) -> bool:
        return self.mode != "none" and self.name in ("", tool)


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    ending: Literal["new turn", "last turn", "none"] = "new turn"  # What the answer is part of.
    structure: Structure | None = None  # That of the answer, which some models are told.

    @property
    def images(self) -> list[ImageSource]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImageSource)]

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.tool_choice.allows(tool.name)]

    def check(self) -> None:
        check_counts(len(self.turns), (len(turn.parts) + len(turn.calls) for turn in self.turns), len(self.tools))
        for index, turn in enumerate(self.turns):
            if turn.role not in (*ROLES, "developer"):
                raise InvalidRequestError(f"messages.{index}.role", f"must be one of {', '.join(ROLES)}, developer")
        if sum(source.kind == "video" for source in self.images) > MAX_VIDEOS:
            raise InvalidRequestError("messages", f"they must have at most {MAX_VIDEOS} videos")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequestError("tools", "two have the same name")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in tools")
