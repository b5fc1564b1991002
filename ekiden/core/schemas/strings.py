"""Rewrites the keywords of strings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ekiden.core.schemas.formats import FORMATS
from ekiden.core.schemas.keywords import UnenforceableError, count_range, is_free
from ekiden.core.schemas.leaves import has_match, match_test
from ekiden.core.schemas.patterns import Pattern, PatternError, translate
from ekiden.core.schemas.resolver import Schema, Variant
from ekiden.core.schemas.shapes import Text

# Where a terminal stands between JSON's quotes, it cannot see through escapes.
PLAIN = r'[^"\\\x00-\x1f\x7f]'
UNESCAPED = Pattern(None, f"/{PLAIN}*/", is_plain=True)
_ASCII = Pattern.whole(r"[\x00-\x7f]*")


def text_of(variant: Variant) -> Text:
    """Return the strings that the variant allows, apart from its enum."""
    patterns = [pattern_of(part["pattern"], "pattern", part) for part in variant.parts if "pattern" in part]
    names = [name for part in variant.parts for name in _format_names(part, has_pattern=bool(patterns))]
    formats = [Pattern.whole(FORMATS[name]) for name in dict.fromkeys(names) if FORMATS[name]]
    # zod's time has no zone, and so contradicts the format that it names.
    if patterns and formats and not has_strings(Text(patterns=(*patterns, *formats))):
        formats = []
    least, most = count_range(variant, "Length")
    if "binary" in names and most is not None:  # pydantic counts bytes.
        formats.append(_ASCII)
    return Text(least, most, (*dict.fromkeys(patterns), *formats))


def pattern_of(source: str, keyword: str, part: Schema) -> Pattern:
    try:
        pattern = translate(source)
    except PatternError as error:
        raise UnenforceableError(keyword, part, f"cannot be enforced, as it {error}") from None
    if has_match(pattern.terminal) is None:
        raise UnenforceableError(keyword, part, "is not a valid regular expression, or is too large")
    return pattern


def _format_names(part: Schema, has_pattern: bool) -> Iterator[str]:
    # zod names formats of its own, and spells each out in a pattern. Its base64url has no padding, unlike pydantic's.
    if (name := part.get("format")) in FORMATS and not (has_pattern and name == "base64url"):
        yield name
    elif name is not None and not has_pattern:
        raise UnenforceableError("format", part, f"is {name[:40]!r}, which is not known")
    if part.get("contentEncoding") in ("base64", "base64url") and not has_pattern:
        yield part["contentEncoding"]
    # Any other `contentSchema` stays an annotation, as it may ask for deeper JSON than this format has.
    if part.get("contentMediaType") == "application/json" and is_free(part.get("contentSchema")):
        yield "json-string"


def unescaped(text: Text) -> Text:
    """Narrow it to the strings that JSON writes as they are."""
    return text if text.is_plain else replace(text, patterns=(*text.patterns, UNESCAPED))


def raw_terminal(text: Text) -> str:
    """Return the terminal for its strings where they stand as they are, with no escapes."""
    raw = replace(text, patterns=tuple(pattern for pattern in text.patterns if pattern is not UNESCAPED))
    return f"({raw.terminal} & TEXT)"  # A negated pattern alone would match any bytes, and special tokens.


def has_strings(text: Text) -> bool:
    if text.max_length is not None and text.min_length > text.max_length:
        return False
    return not (text.patterns or text.excluded) or bool(has_match(text.terminal))


def string_test(text: Text) -> Callable[[str], bool]:
    """Compile a test of whether a string is one of these."""
    if text.patterns:
        return match_test(text.terminal)
    return lambda word: text.min_length <= len(word) <= (math.inf if text.max_length is None else text.max_length)
