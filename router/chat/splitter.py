"""Divides an answer's text into reasoning, content and tool calls. How the text is cut into pieces changes nothing."""

import secrets
from dataclasses import dataclass
from enum import Enum, auto

from ekiden.router.chat.conversation import Conversation, ToolCall
from ekiden.router.chat.dialect import END_THINK, THINK, Dialect
from ekiden.router.chat.formats import ToolFormat


class Stage(Enum):
    UNDECIDED = auto()  # Whether the model will reason.
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()


@dataclass(frozen=True)
class Expectation:
    """What an answer may hold."""

    stage: Stage
    conversation: Conversation
    format: ToolFormat | None

    @classmethod
    def of(cls, conversation: Conversation, dialect: Dialect, prompt_end: str) -> "Expectation":
        stage, end = Stage.CONTENT, prompt_end.rstrip()
        if dialect.reasons and end.endswith(THINK):
            stage = Stage.REASONING
        elif dialect.reasons and not end.endswith(END_THINK) and conversation.ending != "last turn":
            stage = Stage.UNDECIDED
        return cls(stage, conversation, dialect.format if conversation.callable_tools else None)

    @property
    def is_plain(self) -> bool:
        return self.stage is Stage.CONTENT and not self.format


class Splitter:
    """Space around markup is dropped. Calls come at the end, as only a whole one is known not to be content."""

    def __init__(self, expected: Expectation) -> None:
        self._stage, self._format, self._conversation = expected.stage, expected.format, expected.conversation
        self._held = ""
        self._begun = False  # Whether the stage has given any text.
        self._after_markup = expected.stage is Stage.REASONING

    @property
    def is_reasoning(self) -> bool:
        return self._stage is Stage.REASONING

    def add(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        self._held += text
        reasoning = content = ""
        if self._stage is Stage.UNDECIDED:
            if (start := self._held.lstrip()).startswith(THINK):
                self._enter(Stage.REASONING, start.removeprefix(THINK))
            elif not THINK.startswith(start):
                self._stage = Stage.CONTENT
        if self._stage is Stage.REASONING:
            reasoning, found = self._take_until(END_THINK)
            if found:
                self._enter(Stage.CONTENT, self._held.lstrip().removeprefix(END_THINK))
        if self._stage is Stage.CONTENT:
            own = self._format
            may_open = own and (not own.is_bare or (not self._begun and self._held.lstrip()[:1] in own.opener))
            content, found = self._take_until(own.opener if own and may_open else "")
            if found:
                self._stage = Stage.CALLS
        return reasoning, content

    def finish(self) -> tuple[str, str, list[ToolCall]]:
        """The rest of the reasoning and of the content, and the calls."""
        if self._stage is Stage.REASONING:
            return self._held.rstrip(), "", []
        if self._stage is not Stage.CALLS or not self._format:
            return "", self._held, []
        schemas = {tool.name: tool.parameters or {} for tool in self._conversation.tools}
        calls, rest = self._format.read(self._held, schemas)
        calls = calls if self._conversation.tool_choice.parallel else calls[:1]
        if calls and (rest := rest.strip()) and self._begun:
            rest = f"\n{rest}"
        return "", rest, [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in calls]

    def _enter(self, stage: Stage, held: str) -> None:
        self._stage, self._held, self._begun, self._after_markup = stage, held, False, True

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """Keeps the marker and all after it, or what may be its start, with the space before."""
        held = self._held.lstrip("\n") if self._after_markup and not self._begun else self._held
        end, found = len(held), False
        if marker:
            starts = (at for at in range(max(0, end - len(marker) + 1), end) if marker.startswith(held[at:]))
            found = marker in held
            end = len(held[: held.index(marker) if found else next(starts, end)].rstrip())
        self._held, self._begun = held[end:], self._begun or end > 0
        return held[:end], found
