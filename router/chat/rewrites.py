"""Ways to say the same with fewer of a chat template's features. Each changes only the turns of its own kind."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from ekiden.router.chat.conversation import Tool, Turn
from ekiden.router.chat.formats import THINK_TAGS, ToolFormat
from ekiden.router.inputs.image_files import ImageSource

END_THINK = THINK_TAGS.end
Turns = Sequence[Turn]
Rewrite = Callable[[Turns], Iterable[Turn]]
Part = str | ImageSource
_TOOLS_TEXT = """You can call these functions:
{tools}

To call one, answer in this form, with its name and its arguments:
{example}"""


def join_texts(parts: Iterable[Part], separator: str = "") -> list[Part]:
    """Make one text of those that touch, and drop it if it is empty."""
    joined: list[Part] = []
    for are_texts, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += filter(None, [separator.join(map(str, run))]) if are_texts else run
    return joined


def describe_tools(turns: Turns, tools: Sequence[Tool], tool_format: ToolFormat) -> Turns:
    """List the tools at the end of the opening system message."""
    listed = "\n".join(json.dumps(tool.describe()["function"], ensure_ascii=False) for tool in tools)
    text = _TOOLS_TEXT.format(tools=listed, example=tool_format.write([("name", {"argument": "value"})]))
    if turns[0].role == "system":
        return [turns[0]._replace(parts=[*turns[0].parts, "\n\n", text]), *turns[1:]]
    return [Turn("system", [text]), *turns]


def names_as_text(role: str, turns: Turns) -> Iterator[Turn]:
    for turn in turns:
        yield _labelled(turn, turn.name)._replace(name="") if turn.name and turn.role == role else turn


def errors_as_text(turns: Turns) -> Iterator[Turn]:
    for turn in turns:
        yield _labelled(turn, "Error")._replace(is_error=False) if turn.is_error else turn


def merge_opening_systems(turns: Turns) -> Turns:
    count = _count_opening_systems(turns)
    return [_merged(turns[:count]), *turns[count:]] if count else turns


def later_systems_as_user(turns: Turns) -> Iterator[Turn]:
    """Give later system messages to the user. They keep their place, so that the prefix before them stays cached."""
    count = _count_opening_systems(turns)
    for index, turn in enumerate(turns):
        is_later = turn.role == "system" and index >= count
        yield turn._replace(role="user", parts=["<system>\n", *turn.parts, "\n</system>"]) if is_later else turn


def opening_systems_as_user(turns: Turns) -> Turns:
    count = _count_opening_systems(turns)
    return [*(turn._replace(role="user") for turn in turns[:count]), *turns[count:]]


def split_text_from_calls(turns: Turns) -> Iterator[Turn]:
    for turn in turns:
        if turn.calls and turn.parts:
            yield turn._replace(calls=())
            yield Turn("assistant", [], calls=turn.calls)
        else:
            yield turn


def split_calls(turns: Turns) -> Iterator[Turn]:
    for turn in turns:
        yield turn._replace(calls=turn.calls[:1])
        yield from (Turn("assistant", [], calls=[call]) for call in turn.calls[1:])


def calls_as_text(tool_format: ToolFormat, applies: Callable[[Turn], object], turns: Turns) -> Iterator[Turn]:
    """Write the calls of the turns to which it `applies` as the model would, and their results as the user's text."""
    rewritten = False
    for are_results, run in _runs(turns, lambda turn: turn.role == "tool"):
        if are_results:
            yield from [_results_as_user(run)] if rewritten else run
            continue
        for turn in run:
            if rewritten := bool(turn.calls and applies(turn)):
                written = tool_format.write([(call.name, call.arguments) for call in turn.calls])
                yield turn._replace(parts=[*turn.parts, "\n" if turn.parts else "", written], calls=())
            else:
                yield turn


def stray_results_as_user(turns: Turns) -> Iterator[Turn]:
    """Give the user the results that follow no call, as when a client has cut its history short."""
    after_calls = False
    for are_results, run in _runs(turns, lambda turn: turn.role == "tool"):
        yield from [_results_as_user(run)] if are_results and not after_calls else run
        after_calls = bool(run[-1].calls)


def images_to_user(role: str, turns: Turns) -> Iterator[Turn]:
    """Show a role's images in a user turn: before the assistant's turns, and after those of a tool or the system."""
    for run_role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if run_role == role and (images := [part for turn in run for part in turn.parts if not isinstance(part, str)]):
            run = [turn._replace(parts=[part for part in turn.parts if isinstance(part, str)]) for turn in run]
            run.insert(0 if role == "assistant" else len(run), Turn("user", images))
        yield from run


def open_with_user(turns: Turns) -> Turns:
    count = _count_opening_systems(turns)
    if count < len(turns) and turns[count].role == "user":
        return turns
    return [*turns[:count], Turn("user", []), *turns[count:]]


def merge_repeated_roles(turns: Turns) -> Iterator[Turn]:
    """Merge consecutive turns of one role, for templates in which the user and the assistant must alternate."""
    for role, run in _runs(turns, lambda turn: "tool" if turn.calls else turn.role):
        yield from [_merged(run)] if role in ("user", "assistant") else run


def _runs(turns: Turns, key: Callable[[Turn], object]) -> Iterator[tuple[object, Turns]]:
    return ((value, list(run)) for value, run in groupby(turns, key))


def _count_opening_systems(turns: Turns) -> int:
    return next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))


def _labelled(turn: Turn, label: str) -> Turn:
    """Start the turn's text with a label. It follows any reasoning, which templates drop."""
    parts = list(turn.parts)
    if turn.role == "assistant" and parts and isinstance(parts[0], str) and END_THINK in parts[0]:
        reasoning, end, text = parts[0].rpartition(END_THINK)
        return turn._replace(parts=[f"{reasoning}{end}{label}: {text}", *parts[1:]])
    return turn._replace(parts=[f"{label}: ", *parts])


def _merged(turns: Turns) -> Turn:
    if len(turns) == 1:
        return turns[0]
    labelled = (_labelled(turn, turn.name) if turn.name else turn for turn in turns)
    parts = [part for turn in labelled if turn.parts for part in ("\n\n", *turn.parts)]
    return Turn(turns[0].role, parts[1:], "\n\n".join(turn.reasoning for turn in turns if turn.reasoning))


def _results_as_user(results: Turns) -> Turn:
    """Make one user turn of consecutive results, as some templates want the roles to alternate."""
    labelled = names_as_text("tool", list(errors_as_text(results)))
    parts = [part for turn in labelled for part in ("\n", "<tool_response>\n", *turn.parts, "\n</tool_response>")]
    return Turn("user", parts[1:])
