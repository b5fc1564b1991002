"""The grammar of a whole answer: any reasoning, and then tool calls or structured content."""

import re
from collections.abc import Mapping
from functools import partial

from ekiden.core.constraints import check_size, json_rule, quote
from ekiden.router.chat.conversation import Tool
from ekiden.router.chat.dialect import END_THINK, THINK
from ekiden.router.chat.formats import Pair, ToolFormat
from ekiden.router.chat.schemas import Schema, listed, outline, properties, resolve, value_types, values
from ekiden.router.chat.splitter import Expectation, Stage

_DEFINITIONS = "$defs", "definitions"


def needs_grammar(expected: Expectation) -> bool:
    conversation = expected.conversation
    return conversation.tool_choice.mode == "required" or any(tool.strict for tool in conversation.callable_tools)


class AnswerGrammar:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markup that llguidance matches only by id."""
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._rules, self._size = [r"TEXT: /(?s:.*)/"], 0

    def write(self, expected: Expectation, structured: bool) -> str:
        """In Lark. If it is `structured`, it refers to the grammar @content."""
        body, choice = "@content", expected.conversation.tool_choice
        if own := expected.format:
            calls = partial(self._calls, own, expected.conversation.callable_tools, choice.parallel and not choice.name)
            if choice.mode == "required":
                body = calls()
            elif structured or own.is_bare:
                body = f"({calls()} | {body if structured else '/[^{](?s:.*)/'})"
            else:
                body = f"({self._without(own.opener)} | {self._until(own.opener)} {calls(after=own.opener)})"
        if expected.stage is not Stage.CONTENT:
            reasoning = rf"{self._until(END_THINK)} /\n{{1,2}}/?"
            body = f"{reasoning if expected.stage is Stage.REASONING else f'({self._say(THINK)} {reasoning})?'} {body}"
        return "\n".join([f"start: {body}", *self._rules])

    def _calls(self, own: ToolFormat, tools: list[Tool], parallel: bool, after: str = "") -> str:
        """`after` is as much of their start as has been written."""
        call = self._rule(" | ".join(self._call(own, tool) for tool in tools))
        more = f"({self._say(own.separator + own.before)} {call})*" if parallel and own.separator is not None else ""
        return f"{self._say((own.first + own.before).removeprefix(after))} {call} {more} {self._say(own.last)}"

    def _call(self, own: ToolFormat, tool: Tool) -> str:
        head, tail = own.around_arguments(tool.name)
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        schema = (schema if tool.strict else outline(schema)) | {"type": "object"}
        arguments = self._pairs(own.pair, schema) if own.pair else self._rule(json_rule(schema))
        return f"{self._say(head.removeprefix(own.before))} {arguments} {self._say(tail)}"

    def _pairs(self, pair: Pair, root: Schema) -> str:
        schema, shared, rules = resolve(root, root), {key: root[key] for key in _DEFINITIONS if key in root}, []
        required = set(map(str, listed(schema, "required")))
        for key, given in properties(schema).items():
            if "string" not in value_types(own := resolve(given, root), root):
                value = f"{self._rule(json_rule(own | shared if '$ref' in str(own) else own))} {self._say(pair.after)}"
            elif set(map(type, words := values(own))) == {str}:
                value = f"({' | '.join(map(quote, words))}) {self._say(pair.after)}"
            else:
                value = self._until(pair.after)
            rule = self._rule(f"{self._say(pair.before + key + pair.between)} {value}")
            rules.append(rule if key in required else f"{rule}?")
        return " ".join(rules)

    def _until(self, markup: str) -> str:
        """Any text, up to and with the first such markup."""
        core = markup.strip()
        if core in self._tokens:
            return f"{self._without(core)} {self._say(markup.lstrip())}"
        return f"{self._rule(f'TEXT {quote(core)}', '[lazy]')} {self._say(markup.partition(core)[2])}"

    def _without(self, markup: str) -> str:
        """Any text that does not spell it."""
        self._rules.append(f"{(name := f'TEXT{len(self._rules)}')}: TEXT & ~(TEXT {quote(markup)} TEXT)")
        return name

    def _say(self, markup: str) -> str:
        pieces = filter(None, self._token.split(markup))
        return " ".join(f"<[{self._tokens[one]}]>" if one in self._tokens else quote(one) for one in pieces)

    def _rule(self, body: str, attributes: str = "") -> str:
        self._size += len(body)
        check_size(self._size, "tools")
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {body}")
        return name
