"""The grammar of a whole answer: any reasoning, and then tool calls or structured content.

The splitter must read whatever it allows as it is meant, so text that it leaves free can never look like markup.
"""

from collections.abc import Mapping
from contextlib import suppress

from ekiden.core import xtml
from ekiden.core.errors import InvalidRequestError
from ekiden.core.harmony import CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, NEXT_MESSAGE
from ekiden.core.lark import quote
from ekiden.core.schemas.json_grammar import JsonGrammar
from ekiden.core.schemas.resolver import Schema
from ekiden.core.schemas.rewriter import SchemaRefusedError, rewrite
from ekiden.router.chat.conversation import Tool
from ekiden.router.chat.formats import XTML_FORMAT, ToolFormat
from ekiden.router.chat.gemma_grammar import GemmaGrammar
from ekiden.router.chat.lark import MarkupBuilder
from ekiden.router.chat.outlines import Outliner
from ekiden.router.chat.pair_grammar import PairGrammar
from ekiden.router.chat.splitter import Expectation, Stage
from ekiden.router.chat.xtml_grammar import XtmlGrammar

# Without this, llguidance panics where only a token can follow a value. XTML's markup cannot be spelt out instead.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class AnswerGrammar:
    def __init__(self, tokens: Mapping[str, int], outlines: bool = True) -> None:
        """`tokens` are the markup that llguidance matches only by id.

        Without `outlines`, a tool that is not strict may have any arguments.
        """
        self._lark = MarkupBuilder(tokens)
        self._outliner = Outliner() if outlines else None

    def write(self, expected: Expectation) -> str:
        """Return the grammar in Lark. For structured output, it refers to the grammar @content."""
        lark, body = self._lark, "@content"
        if expected.is_harmony:
            return lark.source(self._harmony(expected))
        if expected.is_xtml:
            return _NO_FORCING + lark.source(self._xtml(expected))
        if format_ := expected.format:
            if expected.choice.mode == "required":
                body = self._calls(expected, format_)
            elif expected.structured:
                body = f"({self._calls(expected, format_)} | @content)"
            else:
                prose = self._prose(expected, format_)
                body = f"({lark.without(expected.openers.markers, prose)} | {self._calls(expected, format_, prose)})"
        if expected.stage is not Stage.CONTENT:
            reasoning = rf"{lark.until(expected.think.end)} /\n{{1,2}}/?"
            if expected.stage is Stage.UNDECIDED:
                reasoning = f"({lark.literal(expected.lead + expected.think.start)} {reasoning})?"
            body = f"{reasoning} {body}"
        elif expected.lead:
            body = f"{quote(expected.lead)}? {body}"
        return lark.source(body)

    def _harmony(self, expected: Expectation) -> str:
        """Return the expression for Harmony's messages. The last has no end, as that is an end token of the model."""
        lark, format_ = self._lark, expected.format
        channel, message, following = map(lark.literal, (CHANNEL, MESSAGE, NEXT_MESSAGE))
        header_end = lark.rule(f'(" json" | " "? {lark.literal(CONSTRAIN)} "json")? {message}')
        calls, is_required = [], expected.choice.mode == "required"
        if format_:
            named = lark.rule(f'{channel} ("commentary" | "analysis")')
            for tool in expected.callable_tools:
                to, arguments = quote(f" to={FUNCTIONS}{tool.name}"), self._arguments(format_, tool.unpack())
                calls.append(f"({to} {named} | {named} {to}) {header_end} {arguments}")
        # Free text before a call would be content, which must be absent or structured.
        is_free = not (is_required or expected.structured)
        answers = [] if is_required else ["TEXT" if is_free else "@content"]
        if expected.stage is Stage.CONTENT:
            return " | ".join(answers + [f"{'TEXT' * is_free} {following} {call}" for call in calls])
        last = " | ".join([f'{channel} "final" {header_end} {answer}' for answer in answers] + calls)
        before = (
            f'({channel} "{name}" {message} TEXT {following})?' for name in ["analysis"] + ["commentary"] * is_free
        )
        return f"{lark.literal(expected.lead)} {' '.join(before)} ({last})"

    def _xtml(self, expected: Expectation) -> str:
        """Return the expression for an answer in XTML: its reasoning, its response, and any calls."""
        literal, choice = self._lark.literal, expected.choice
        content = "" if choice.mode == "required" else "@content" if expected.structured else "TEXT"
        responded = literal(xtml.closing("response"))
        endings = [f"{content} {responded}"] if content else []
        if expected.format:
            tools = (tool.unpack() for tool in expected.callable_tools)
            call = self._lark.rule(" | ".join(map(self._xtml_call, tools))) + "+" * (
                choice.parallel and not choice.name
            )
            calls = f"{literal(xtml.opening('tools'))} {call} {literal(xtml.closing('tools'))}"
            endings.append(f"{'TEXT' * (content == 'TEXT')} {responded} {calls}")
        start = "" if expected.stage is Stage.CONTENT else f"TEXT {literal(xtml.RESPOND)}"
        if expected.stage is Stage.UNDECIDED:
            start = f"({literal(xtml.opening('think'))} {start} | {literal(xtml.opening('response'))})"
        return f"{literal(expected.lead)} {start} ({' | '.join(endings)}) {literal(xtml.closing('message'))}"

    def _xtml_call(self, tool: Tool) -> str:
        lark = self._lark
        # The model numbers its calls.
        tag = lark.terminal(" ".join([quote(f'call tool="{tool.name}" index="'), "/[0-9]{1,5}/", quote('"')]))
        opening = f"{lark.literal(xtml.OPEN)} {tag} {lark.literal(xtml.SEP)}"
        return f"{opening} {self._arguments(XTML_FORMAT, tool)} {lark.literal(xtml.closing('call'))}"

    def _prose(self, expected: Expectation, format_: ToolFormat) -> str:
        """Text that does not begin as reasoning or as a bare call would."""
        starts = [expected.think.start] * (expected.stage is Stage.UNDECIDED) + [format_.opener] * format_.is_bare
        return self._lark.terminal(" & ".join(["TEXT", *(f"~(SPACE {quote(start)} REST)" for start in starts)]))

    def _calls(self, expected: Expectation, format_: ToolFormat, prose: str = "") -> str:
        """Return the expression for one or more tool calls, after any `prose`."""
        lark, tools, choice = self._lark, [tool.unpack() for tool in expected.callable_tools], expected.choice
        if format_.is_bare:
            return lark.rule(" | ".join(self._bare_call(format_, tool, prose) for tool in tools))
        opener = format_.opener
        # A call whose opener is spelt out, in place of its token, is constrained like any other.
        opening = lark.lazy(f"{prose} {quote(opener)}")
        if lark.split(opener)[1]:
            opening = f"({opening} | {lark.until(opener, prose)})" if prose else lark.literal(opener)
        call = lark.rule(" | ".join(self._call(format_, tool) for tool in tools))
        more = f"({lark.literal((format_.separator or '') + format_.before)} {call})*"
        first = lark.literal((format_.first + format_.before).removeprefix(opener))
        last = lark.literal(format_.last)
        return f"{opening} {first} {call} {more if choice.parallel and not choice.name else ''} {last}"

    def _call(self, format_: ToolFormat, tool: Tool) -> str:
        head, tail = format_.around_arguments(tool.name)
        lark = self._lark
        opening = lark.literal(head.removeprefix(format_.before))
        if format_.id_prefix:
            # The model numbers its calls, so that the grammar does not depend on the conversation.
            numbered = lark.terminal(f"{quote(f'{format_.id_prefix}{tool.name}:')} /[0-9]{{1,5}}/")
            opening = f"{numbered} {lark.closing(format_.between or '')}"
        return f"{opening} {self._arguments(format_, tool)} {lark.literal(tail)}"

    def _bare_call(self, format_: ToolFormat, tool: Tool, prose: str) -> str:
        head, tail = format_.around_arguments(tool.name)
        if prose:
            opening = self._lark.until(head, prose)
        else:
            # Structured content may begin alike. Up to the name the lexemes are JSON's, so that both stay possible.
            shared = "{", '"name"', ": "
            opening = " ".join([*map(quote, shared), self._lark.lazy(quote(head.removeprefix("".join(shared))))])
        return f"{opening} {self._arguments(format_, tool)} {quote(tail)}"

    def _arguments(self, format_: ToolFormat, tool: Tool) -> str:
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        if not tool.strict:
            with suppress(SchemaRefusedError):
                return self._enforce(format_, tool, self._outliner.outline(schema) if self._outliner else {})
            schema = {}
        try:
            return self._enforce(format_, tool, schema)
        except SchemaRefusedError as error:
            raise InvalidRequestError("tools", f"the schema of {tool.name} {error}") from None

    def _enforce(self, format_: ToolFormat, tool: Tool, schema: Schema) -> str:
        root = rewrite(schema, only_objects=True)
        if format_.pair:
            return PairGrammar(self._lark, format_.opener, format_.pair, schema, bool(tool.strict)).write(root)
        if format_ is XTML_FORMAT:
            return XtmlGrammar(self._lark).write(root)
        return (GemmaGrammar if format_.is_gemma else JsonGrammar)(self._lark).write(root)
