"""Divides an answer's text into reasoning, content and tool calls. How the text is cut into pieces changes nothing."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import orjson

from ekiden.core import harmony, xtml
from ekiden.core.detokenizer import Detokenizer
from ekiden.router.chat.arguments import SPACE
from ekiden.router.chat.conversation import Conversation, Tool, ToolChoice
from ekiden.router.chat.dialect import Dialect
from ekiden.router.chat.draft import CallPiece
from ekiden.router.chat.formats import HARMONY_FORMAT, THINK_TAGS, XTML_FORMAT, ThinkTags, ToolFormat
from ekiden.router.chat.parser import CallParser


class Stage(Enum):
    UNDECIDED = auto()  # Whether the model will reason.
    REASONING = auto()
    DRAFT = auto()  # Calls within the reasoning. They count only if it is never closed.
    DOUBT = auto()  # Such a call has the reasoning's end in an argument, unless it is never completed.
    CONTENT = auto()
    CALLS = auto()


class Markers:
    """Searches a growing text for any of some strings."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers = tuple(markers)
        self._whole = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._initials, self._longest = {marker[0] for marker in markers}, max(map(len, markers), default=0)

    def find(self, text: str) -> tuple[int, str]:
        """Return where the first marker is, and which. If there is none, where one may yet begin."""
        if found := self._whole.search(text):
            return found.start(), found[0]
        starts = (at for at in range(max(0, len(text) - self._longest), len(text)) if text[at] in self._initials)
        return next((at for at in starts if self.may_begin(text[at:])), len(text)), ""

    def may_begin(self, text: str) -> bool:
        return any(marker.startswith(text) for marker in self.markers)


_NO_MARKERS = Markers([])


class PackedTool(NamedTuple):
    """A tool with its schema as JSON, which costs nothing until the tool is called."""

    name: str
    schema: bytes
    strict: bool

    @classmethod
    def of(cls, tool: Tool) -> "PackedTool":
        return cls(tool.name, orjson.dumps(tool.parameters), bool(tool.strict))

    def unpack(self) -> Tool:
        return Tool.model_construct(name=self.name, parameters=orjson.loads(self.schema), strict=self.strict)


@dataclass(frozen=True)
class Expectation:
    """What an answer may hold."""

    stage: Stage
    format: ToolFormat | None
    tools: Sequence[PackedTool] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    structured: bool = False  # Then it is calls or content, and the content may hold any markup.
    lead: str = ""  # The markup with which the model begins: a line break, or a message's start.
    think: ThinkTags = THINK_TAGS
    is_harmony: bool = False
    is_xtml: bool = False

    @classmethod
    def of(
        cls, conversation: Conversation, dialect: Dialect, prompt_end: str, structured: bool = False
    ) -> "Expectation":
        stage, end, think = Stage.CONTENT, prompt_end.rstrip(), dialect.think
        if conversation.ending == "last turn":  # Its reasoning may have begun long before the prompt's end.
            said = "".join(part for part in conversation.turns[-1].parts if isinstance(part, str))
            end = think.start if said.rfind(think.start) > said.rfind(think.end) else end
        if dialect.reasons and end.endswith(think.start):
            stage = Stage.REASONING
        elif dialect.reasons and not end.endswith(think.end) and conversation.ending != "last turn":
            stage = Stage.UNDECIDED
        format_ = dialect.format if conversation.callable_tools else None
        tools, lead = list(map(PackedTool.of, conversation.tools)), dialect.lead * (conversation.ending == "new turn")
        if is_harmony := dialect.format is HARMONY_FORMAT:
            stage = Stage.CONTENT if conversation.ending == "last turn" else Stage.UNDECIDED
            lead = harmony.ASSISTANT * (conversation.ending == "none")
        if is_xtml := dialect.format is XTML_FORMAT:
            is_thinking = conversation.ending == "new turn" and end.endswith(xtml.opening("think"))
            lead = xtml.ASSISTANT * (conversation.ending == "none")
            stage = Stage.UNDECIDED if lead else Stage.REASONING if is_thinking else Stage.CONTENT
        return cls(stage, format_, tools, conversation.tool_choice, structured, lead, think, is_harmony, is_xtml)

    @property
    def callable_tools(self) -> list[PackedTool]:
        return [tool for tool in self.tools if self.choice.allows(tool.name)]

    @cached_property
    def constrained(self) -> bool:
        """Whether a grammar constrains its calls, so that text that it leaves free is never one."""
        return self.structured or self.choice.mode == "required" or any(tool.strict for tool in self.callable_tools)

    @property
    def is_plain(self) -> bool:
        return self.stage is Stage.CONTENT and not (self.format or self.lead or self.is_harmony or self.is_xtml)

    @property
    def closings(self) -> list[str]:
        """What is forced on the model to end its reasoning, and then if it begins anew."""
        if not self.is_harmony:
            return [xtml.RESPOND if self.is_xtml else f"\n{self.think.end}"]
        final = f"{harmony.NEXT_MESSAGE}{harmony.CHANNEL}final{harmony.MESSAGE}"
        return [harmony.NEXT_MESSAGE if self.format else final, final]  # The first leaves room for a call.

    @cached_property
    def openers(self) -> Markers:
        """The signs that calls follow. With no markup, those are the callable tools' own beginnings."""
        if not (format_ := self.format):
            return _NO_MARKERS
        heads = (format_.around_arguments(tool.name)[0] for tool in self.callable_tools)
        return Markers(list(heads) if format_.is_bare else [format_.opener])

    @cached_property
    def reasoning_ends(self) -> Markers:
        return Markers([self.think.end, *(() if self.constrained else self.openers.markers)])


class Split(NamedTuple):
    """What has become certain of an answer, in its order."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallPiece] = ()
    epilogue: str = ""  # The content that follows the first call. It comes at the end.

    @classmethod
    def joined(cls, parts: Sequence["Split"]) -> "Split":
        reasoning, content = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
        return cls(reasoning, content, [piece for part in parts for piece in part.calls])


class Splitter:
    """The streaming parser of reasoning and tool calls. Only space around markup is dropped."""

    def __init__(self, expected: Expectation) -> None:
        self._expected, self._stage, self._think = expected, expected.stage, expected.think
        self._held: list[str] = []
        self._begun = False  # Whether the reasoning, or else the content, has given any text.
        self._after_markup = expected.stage is Stage.REASONING or bool(expected.lead)

    @property
    def is_reasoning(self) -> bool:
        return self._stage in (Stage.REASONING, Stage.DRAFT)

    @property
    def calls(self) -> list[CallPiece]:
        """Each call whole, once the answer has ended."""
        return self._parser.calls if self._stage in (Stage.CALLS, Stage.DRAFT) else []

    def read(self, token: int, text: Detokenizer) -> Split:
        return self.add(text.add(token))

    def close_reasoning(self, text: str, closing: Sequence[int]) -> Split:
        """Take the reasoning's last text, and the tokens that were forced after it."""
        return self.add(text + self._think.end)

    def add(self, text: str) -> Split:
        if not text:
            return Split()
        self._held.append(text)
        if not self._may_advance(text):
            return Split()
        held, reasoning, content = "".join(self._held), "", ""
        if self._stage is Stage.UNDECIDED:
            if (start := held.lstrip(SPACE)).startswith(self._think.start):
                held = self._enter(Stage.REASONING, start.removeprefix(self._think.start))
            elif not self._think.start.startswith(start):
                self._stage = Stage.CONTENT
        if self._stage is Stage.REASONING:
            reasoning, held, marker = self._take_until(held, self._expected.reasoning_ends)
            self._stage = Stage.DRAFT if marker else Stage.REASONING
        if self._stage is Stage.DRAFT and self._think.end in held:
            draft, _, rest = held.partition(self._think.end)
            drafted = self._parse_apart(draft).calls if draft.strip() else []
            if drafted and drafted[-1].status == "incomplete":
                self._stage = Stage.DOUBT
            else:
                reasoning, held = reasoning + draft.rstrip(), self._enter(Stage.CONTENT, rest)
        if self._stage is Stage.CONTENT:
            content, held = self._take_content(held)
        if self._stage is Stage.CALLS:
            self._held, pieces = [], self._parser.add(held)
            return Split(reasoning, content + self._lead(pieces), pieces)
        self._held = [held] if held else []
        return Split(reasoning, content)

    def finish(self, cut_off: bool = False, stopped: bool = False) -> Split:
        """Return the rest. Reasoning that is `cut_off` made no call. A request's stop cuts off only a call."""
        held = "".join(self._held)
        if self._stage is Stage.DOUBT:
            return self._settle_doubt(held, cut_off, stopped)
        if not (self._stage is Stage.CALLS or (self._stage is Stage.DRAFT and not cut_off)):
            return Split(held.rstrip()) if self.is_reasoning else Split(content=held)
        pieces = self._parser.finish(held, cut_off or stopped)
        first, *later = self._parser.prose
        if not later:
            return Split(first.rstrip()) if self.is_reasoning else Split(content=first)
        lead, epilogue = self._lead(pieces), "".join(f"\n{text}" for segment in later if (text := segment.strip()))
        if self.is_reasoning:
            return Split(lead, "", pieces, epilogue[1:])
        return Split("", lead, pieces, epilogue if self._begun or first.strip() else epilogue[1:])

    def _settle_doubt(self, held: str, cut_off: bool, stopped: bool) -> Split:
        """Finish an answer whose reasoning ends at the first closing outside any completed call."""
        spans, closings = self._parse_apart(held).spans, re.finditer(re.escape(self._think.end), held)
        starts = [span.start for span in spans]
        for closing in closings:
            index = bisect_right(starts, closing.start())
            if not index or closing.start() not in spans[index - 1]:
                self._held = []
                first = self.add(self._enter(Stage.CONTENT, held[closing.end() :]))
                last = self.finish(cut_off, stopped)
                reasoning = held[: closing.start()].rstrip()
                return Split(reasoning, first.content + last.content, [*first.calls, *last.calls], last.epilogue)
        self._stage = Stage.DRAFT
        return self.finish(cut_off, stopped)

    def _parse_apart(self, text: str) -> CallParser:
        """Read a text as if it were cut off there, with a parser of its own."""
        (parser := self._new_parser()).finish(text, cut_off=True)
        return parser

    @cached_property
    def _parser(self) -> CallParser:
        return self._new_parser()

    def _new_parser(self) -> CallParser:
        expected = self._expected
        assert expected.format
        schemas = {tool.name: tool.schema for tool in expected.tools}
        return CallParser(expected.format, schemas, expected.choice.parallel, expected.constrained)

    def _lead(self, pieces: Sequence[CallPiece]) -> str:
        """Return the text before the first call, if these pieces begin that."""
        return self._parser.prose[0].rstrip() if pieces and pieces[0].is_first and not pieces[0].position else ""

    def _may_advance(self, text: str) -> bool:
        """False if the latest piece can settle nothing, which saves reading all that is held again."""
        if self._stage is Stage.DOUBT:
            return False
        if self._stage is Stage.DRAFT:
            end = self._think.end
            return end in "".join(piece[-len(end) - len(text) :] for piece in self._held[-len(end) :])
        return not (text.isspace() and (len(self._held) > 1 or self._stage is Stage.CALLS))

    def _enter(self, stage: Stage, held: str) -> str:
        self._stage, self._begun, self._after_markup = stage, False, True
        return held

    def _take_content(self, held: str) -> tuple[str, str]:
        expected, openers = self._expected, self._expected.openers
        if expected.format and not self._begun:
            start = held.lstrip("\n" if expected.structured else SPACE)
            is_bare_object = expected.format.is_bare and not expected.structured and start.startswith("{")
            if is_bare_object or start.startswith(openers.markers):
                self._stage = Stage.CALLS
            if self._stage is Stage.CALLS or openers.may_begin(start):
                return "", self._without_lead(held)
        content, held, marker = self._take_until(held, _NO_MARKERS if expected.structured else openers)
        self._stage = Stage.CALLS if marker else Stage.CONTENT
        return content, held

    def _take_until(self, held: str, markers: Markers) -> tuple[str, str, str]:
        """The text before any marker; the rest, with the space before it; and the marker, if it is whole."""
        held = self._without_lead(held)
        end, marker = markers.find(held)
        taken = held[:end].rstrip() if markers.markers else held
        self._begun = self._begun or bool(taken)
        return taken, held[len(taken) :], marker

    def _without_lead(self, held: str) -> str:
        return held.lstrip("\n") if self._after_markup and not self._begun else held
