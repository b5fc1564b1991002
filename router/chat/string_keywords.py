"""JSON Schema's keywords for strings, as terminals of Lark. llguidance has them only for strings in quotes."""

import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from ekiden.router.chat.schemas import Variant, searcher

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_DURATION_DAYS = "(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)"
_DURATION_HOURS = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"


def _groups(minimum: int, maximum: int) -> str:
    """Return a pattern for so many of an IPv6 address's groups."""
    return (
        f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(minimum - 1, 0)},{maximum - 1}}}){'?' * (not minimum)}"
        if maximum
        else ""
    )


def _uri_character(also: str) -> str:
    return f"(?:[A-Za-z0-9._~!$&'()*+,;={also}-]|%{_HEX}{{2}})"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))])
_AUTHORITY = rf"(?:{_uri_character(':')}*@)?(?:\[(?:{_IPV6})\]|{_uri_character('')}*)(?::[0-9]*)?"
_PATH = f"(?://{_AUTHORITY}(?:/{_uri_character(':@/')}*)?|/?(?:{_uri_character(':@')}{_uri_character(':@/')}*)?)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DURATION_DAYS}(?:{_DURATION_HOURS})?|{_DURATION_HOURS}|#W)".replace("#", "[0-9]+"),
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(?:\?{_uri_character(':@/?')}*)?(?:#{_uri_character(':@/?')}*)?",
}
_REGEX_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)  # An escape, a class or a character.


class UnenforceableError(Exception):
    """No grammar can enforce a keyword of the schema. Its argument names the keyword."""


def string_terminals(variant: Variant) -> Iterator[str]:
    """Yield the terminals that a string must match, apart from its `enum`."""
    for keyword, repeat in ("minLength", "{%d,}"), ("maxLength", "{0,%d}"):
        for length in variant.all(keyword):
            if type(length) not in (int, float) or not 0 <= length < 2**31:
                raise UnenforceableError(keyword)
            yield f"/(?s:.{repeat % length})/"
    for name in variant.all("format"):
        if not isinstance(name, str) or name not in _FORMATS:
            raise UnenforceableError(f"format {str(name)[:40]!r}")
        yield _regex(_FORMATS[name])
    for pattern in variant.all("pattern"):
        yield search_terminal(pattern, "pattern")


def search_terminal(pattern: object, keyword: str) -> str:
    """Return a terminal for texts that have a match somewhere. Lark's regular expressions match the whole text."""
    if not isinstance(pattern, str) or not searcher(pattern):
        raise UnenforceableError(keyword)
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    terminals = []
    for pieces in branches:
        before, after = ("" if anchors & set(pieces) else "TEXT" for anchors in ({"^", r"\A"}, {"$", r"\z"}))
        terminals.append(f"{before} {_regex(''.join(pieces))} {after}")
    return f"({' | '.join(terminals)})"


def _regex(source: str) -> str:
    return f"/(?:{regex_to_lark(source, use_ascii='dw')})/"
