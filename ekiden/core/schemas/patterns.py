"""Translates a schema's `pattern`, in the syntax of JavaScript, Python or Rust, for llguidance.

Its regular expressions match whole texts and cannot look ahead, but Lark's terminals can intersect and negate them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ekiden.core.lark import regex

_MAX_LENGTH, _MAX_DEPTH, _MAX_STEPS = 2**16, 64, 256
_ESCAPE = r"\\(?:[pPxu]\{[^}]*+\}|[pPc][A-Za-z]|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|.)"
_RUST_ONLY = r"\[:\^?[a-z]++:\]|(?:&&|--)\[(?:\\.|[^\]\\])*+\]"  # In a class.
_QUANTIFIER = re.compile(r"([*+?]|\{(?:[0-9]++(?:,[0-9]*+)?|,[0-9]++)\})\??")
_GROUP = r"\((?:\?(?:<?[=!]|P?<\w++>|[a-zRU]*+(?:-[a-zRU]++)?[:)]))?"
# Python and Rust read a bracket at the start of a class as itself. JavaScript's [^] has none to close it after that.
_CLASS = rf"\[(?:\^?\](?=[^\[\]]*+\]))?(?:\\.|{_RUST_ONLY}|[^\]\\])*+\]"
_TOKEN = re.compile(rf"{_ESCAPE}|{_CLASS}|{_GROUP}|{_QUANTIFIER.pattern}|.", re.DOTALL)
_VERBOSE = re.compile(rf"({_ESCAPE}|{_CLASS})|\s|#.*")  # What the flag x keeps, and what it drops.
_CLASS_ITEM = re.compile(rf"{_ESCAPE}|{_RUST_ONLY}|.", re.DOTALL)
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$"}
_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_EMPTY = '""'


class PatternError(ValueError):
    """The pattern cannot be translated. The message goes on from "the pattern"."""


@dataclass(frozen=True)
class _Group:
    """A group that has an anchor or a look-ahead in it, or is a look-ahead. All else is text in Rust's syntax."""

    branches: Sequence[Sequence["_Item"]]
    look: str = ""  # "=" or "!".


_Item = str | _Group


@dataclass(frozen=True)
class Pattern:
    source: str | None  # In Rust's syntax, to search with. None if it takes a terminal to say.
    terminal: str  # For the texts that have a match somewhere.
    is_plain: bool = False  # None of those has a character that JSON escapes.

    @classmethod
    def whole(cls, source: str) -> "Pattern":
        """Make the pattern for the texts that are a match of an expression in Rust's syntax."""
        return cls(f"^(?:{source})$", regex(source))


def translate(pattern: str) -> Pattern:
    if len(pattern) > _MAX_LENGTH:
        raise PatternError(f"is longer than {_MAX_LENGTH} characters")
    if verbose := re.match(r"\(\?([a-z]*)x([a-z]*)\)", pattern):
        pattern = f"(?{verbose[1]}{verbose[2]})" + _VERBOSE.sub(r"\1", pattern[verbose.end() :])
    branches = _parse(iter([*(token[0] for token in _TOKEN.finditer(pattern)), ")", ""]), "", 0)
    groups = [item for branch in branches for item in branch if isinstance(item, _Group)]
    # pydantic's pattern for a Decimal lacks the `$` in one of its inner branches, and so would allow any text.
    is_closed = any(group.look for group in groups) and any(not group.look and _has(group, "$") for group in groups)
    writer, whole = _TerminalWriter(), _Group(branches)
    end = _EMPTY if is_closed else "TEXT"
    first = writer.write([whole], True, end) if _has(whole, "^") else None
    later = writer.write([whole], False, end)
    if not (options := [option for option in (first, later and f"TEXT {later}") if option]):
        raise PatternError("matches nothing")
    source = None if groups else "|".join("".join(map(str, branch)) for branch in branches)
    return Pattern(source, f"({' | '.join(options)})")


def _parse(tokens: Iterator[str], flags: str, depth: int) -> list[list[_Item]]:
    """Read the branches of a group, with its closing bracket."""
    if depth > _MAX_DEPTH:
        raise PatternError(f"nests over {_MAX_DEPTH} groups")
    branches: list[list[_Item]] = [[]]
    for token in tokens:
        items = branches[-1]
        if token == ")" and (depth or not next(tokens, "")):
            return branches
        if token in (")", "", "[", "\\"):
            break
        if token == "|":
            branches.append([])
        elif token in _ANCHORS:
            items.append(_ANCHORS[token])
        elif quantifier := _QUANTIFIER.fullmatch(token):
            items.append(_repeat(items.pop() if items else "^", quantifier[1].replace("{,", "{0,")))
        elif token.startswith("(?") and token.endswith(")"):
            flags = _with_flags(flags, token)
        elif token in ("(?<=", "(?<!"):
            raise PatternError("looks behind")
        elif token.startswith("("):
            inner = _parse(tokens, _with_flags(flags, token) if token.endswith(":") else flags, depth + 1)
            look = token[2] if token in ("(?=", "(?!") else ""
            if look or any(_is_assertion(item) for branch in inner for item in branch):
                items.append(_Group(inner, look))
            else:
                items.append(f"(?:{'|'.join(''.join(map(str, branch)) for branch in inner)})")
        else:
            items.append(f"(?i:{_atom(token, flags)})" if "i" in flags else _atom(token, flags))
    raise PatternError("has brackets that do not match")


def _with_flags(flags: str, token: str) -> str:
    on, _, off = token[2:-1].partition("-")
    if unknown := set(on) - set("imsuRU"):  # With m, anchors stay at the ends of the text, which is narrower.
        raise PatternError(f"has the flag {min(unknown)}")
    return "".join(sorted(set(flags + on) - set(off)))


def _repeat(item: _Item, quantifier: str) -> _Item:
    if not _is_assertion(item):
        return f"(?:{item}){quantifier}" if str(item)[-1] in "*+?" else f"{item}{quantifier}"
    if quantifier == "?" and isinstance(item, _Group):
        return _Group([[item], []])
    raise PatternError("repeats an anchor or a look-ahead")


def _atom(token: str, flags: str) -> str:
    if token == ".":
        return "(?s:.)" if "s" in flags else r"[^\n\r\u2028\u2029]"
    if not token.startswith("["):
        return _character(token)
    is_negated = token.startswith("[^")
    items = _CLASS_ITEM.findall(token[1 + is_negated : -1])
    written, at = [], 0
    while at < len(items):
        ends = items[at : at + 3 : 2]
        if len(ends) == 2 and items[at + 1] == "-" and not any(re.match(r"\\[dwspDWSP]|\[.|&&|--", e) for e in ends):
            written.append("-".join(map(_character, ends)))
            at += 3
        else:
            written.append(r"\x08" if items[at] == r"\b" else _character(items[at]))
            at += 1
    if not written:  # In JavaScript, [^] is any character.
        written, is_negated = [r"\s\S"], not is_negated
    return f"[{'^' * is_negated}{''.join(written)}]"


def _character(token: str) -> str:
    """Spell a character or an escape so that it means the same inside a class and outside."""
    if token in _CLASSES:
        return _CLASSES[token]
    if re.fullmatch(r"\\[bB1-9k]", token):
        raise PatternError("has a word boundary" if token[1] in "bB" else "has a backreference")
    if token == r"\0" or token.startswith(r"\c"):
        return rf"\x{0 if token[1] == '0' else ord(token[-1]) % 32:02x}"
    if len(token) == 1 or (len(token) == 2 and not (token[1].isascii() and token[1].isalpha())):
        return token[-1] if token[-1].isalnum() else rf"\x{{{ord(token[-1]):x}}}"
    return token.replace(r"\/", "/")


def _is_assertion(item: _Item) -> bool:
    return isinstance(item, _Group) or item in ("^", "$")


def _has(item: _Item, anchor: str) -> bool:
    return item == anchor if isinstance(item, str) else any(_has(i, anchor) for items in item.branches for i in items)


class _TerminalWriter:
    """Writes what follows a group once for each of its branches, as a look-ahead sees beyond its group."""

    def __init__(self) -> None:
        self._steps = 0

    def write(self, items: Sequence[_Item], at_start: bool | None, end: str) -> str | None:
        """Return a terminal for the items and then `end`, or None if nothing matches. `at_start` may be unknown."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise PatternError("has too many anchors and look-aheads")
        if not items:
            return end
        if plain := next((at for at, item in enumerate(items) if _is_assertion(item)), len(items)):
            rest = self.write(items[plain:], None, end)
            return rest and regex("".join(map(str, items[:plain]))) + f" {rest}" * (rest != _EMPTY)
        item, others = items[0], items[1:]
        if item == "^":
            if at_start is None:
                raise PatternError("has a ^ in its middle")
            return self.write(others, True, end) if at_start else None
        if isinstance(item, str):
            rest = self.write(others, at_start, _EMPTY)
            return rest if rest in (None, _EMPTY) else f"({rest} & {_EMPTY})"
        if not item.look:
            options = [self.write([*branch, *others], at_start, end) for branch in item.branches]
            return f"({' | '.join(filter(None, options))})" if any(options) else None
        ahead, rest = self.write([_Group(item.branches)], at_start, "REST"), self.write(others, at_start, end)
        if ahead is None:
            return rest if item.look == "!" else None
        return rest and f"({rest} & {'~' * (item.look == '!')}{ahead})"
