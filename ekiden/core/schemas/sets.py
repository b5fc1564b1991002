"""Enforces `uniqueItems`. A grammar cannot remember items, but llguidance can remember 64 bits.

So values are dealt into 64 buckets, equal ones always into the same, and an array takes at most one from each.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ekiden.core.lark import regex
from ekiden.core.schemas.leaves import has_match
from ekiden.core.schemas.numbers import range_terminal
from ekiden.core.schemas.patterns import Pattern
from ekiden.core.schemas.shapes import Anything, Array, Node, Number, Numeral, Object, Shape, Text, Values
from ekiden.core.schemas.strings import PLAIN, has_strings

BUCKETS = 64
_SIDE = 8  # A string's bucket has its first character modulo this, and likewise its length plus its last character.
_NUMBER_BUCKETS = 50  # By a number's last two digits. The next are for the other types.
_FALSE, _TRUE, _NULL, _ARRAYS, _OBJECTS = range(_NUMBER_BUCKETS, _NUMBER_BUCKETS + 5)
_MAX_LISTED, _MAX_DEPTH = 1024, 3
# A double tells apart all numbers of up to 15 digits.
_ONE_SPELLING = regex(r"0|-?(?:[1-9][0-9]{0,14}|(?:0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9])")
_SCALARS: dict[str, Shape] = {
    "string": Text(), "number": Number(False), "integer": Number(True), "boolean": Values((False, True)),
    "null": Values((None,)),
}  # fmt: skip
_Dealt = Iterator[tuple[int, Shape]]


def deal(items: Node, spend: Callable[[int], None]) -> list[Node]:
    """Return the buckets that are not empty."""
    buckets: dict[int, Node] = {}
    for index, shape in _deal(items.shapes, 0):
        spend(16)
        buckets.setdefault(index, Node()).shapes.append(shape)
    return list(buckets.values())


def _deal(shapes: list[Shape], depth: int) -> _Dealt:
    shapes = [listed for shape in shapes for listed in _spell_out(shape)]
    if all(isinstance(shape, Values) for shape in shapes):
        values = [value for shape in shapes if isinstance(shape, Values) for value in shape.values]
        distinct = {(isinstance(value, bool), value): value for value in values}  # To Python, True is 1.
        yield from ((index % BUCKETS, Values((value,))) for index, value in enumerate(distinct.values()))
        return
    numbers = [shape for shape in shapes if isinstance(shape, Number)]
    has_numerals = not any(number.steps for number in numbers)
    # The last character tells dates apart. The lexer can afford it only where it has no length to count.
    by_last = all(shape.max_length is None for shape in shapes if isinstance(shape, Text))
    for shape in shapes:
        if isinstance(shape, Values):
            yield from ((_bucket(value, has_numerals, by_last), Values((value,))) for value in shape.values)
        elif isinstance(shape, Text):
            yield from _deal_strings(shape, by_last)
        elif isinstance(shape, Number):
            yield from _deal_numbers(shape) if has_numerals else [(0, shape)]
    yield from _deal_objects([shape for shape in shapes if "object" in _containers(shape)], depth)
    yield from _deal_arrays([shape for shape in shapes if "array" in _containers(shape)], depth)


def _spell_out(shape: Shape) -> Iterator[Shape]:
    """Yield the same values as shapes of one type each, and as lists where they are few."""
    if isinstance(shape, Anything):
        kinds = shape.types - {"integer"} if "number" in shape.types else shape.types
        yield from (_SCALARS.get(kind) or Anything(frozenset([kind])) for kind in sorted(kinds))
    elif isinstance(shape, Number) and shape.is_integer and (listed := _list_integers(shape)):
        yield Values(listed)
    else:
        yield shape


def _containers(shape: Shape) -> frozenset[str]:
    if isinstance(shape, Anything):
        return shape.types
    is_scalar = isinstance(shape, Values | Text | Number | Numeral)
    return frozenset([] if is_scalar else ["object" if isinstance(shape, Object) else "array"])


def _deal_objects(shapes: list[Shape], depth: int) -> _Dealt:
    """Deal objects by the required property that has the most buckets."""
    best: list[tuple[int, Shape]] = [(_OBJECTS, shape) for shape in shapes]
    if len(shapes) == 1 and isinstance(only := shapes[0], Object) and depth < _MAX_DEPTH:
        for key in [key for key in only.properties if key in only.required][:4]:
            dealt = _deal(only.properties[key].shapes, depth + 1)
            found = [(at, replace(only, properties=only.properties | {key: Node([shape])})) for at, shape in dealt]
            best = max(best, list(found), key=lambda option: len({at for at, _ in option}))
    return iter(best)


def _deal_arrays(shapes: list[Shape], depth: int) -> _Dealt:
    """Deal arrays by their first item."""
    if len(shapes) == 1 and isinstance(only := shapes[0], Array) and only.min_items and depth < _MAX_DEPTH:
        first, *others = only.leading or [only.rest]
        return ((at, replace(only, leading=[Node([shape]), *others])) for at, shape in _deal(first.shapes, depth + 1))
    return ((_ARRAYS, shape) for shape in shapes)


def _bucket(value: Any, has_numerals: bool, by_last: bool) -> int:
    if isinstance(value, str):
        first, last = (min(ord(character or "\0"), 128) for character in (value[:1], value[-1:]))
        return first % _SIDE * _SIDE + (len(value) + last * by_last) % _SIDE
    if value is None or isinstance(value, bool):
        return _NULL if value is None else _FALSE + value
    digits = str(abs(int(value))) if value % 1 == 0 else f"{value:.6f}".rstrip("0").replace(".", "")
    return int(digits[-2:]) % _NUMBER_BUCKETS if has_numerals else 0


def _characters(residue: int) -> str:
    """A class for the characters whose code leaves this remainder. All beyond ASCII count as 128."""
    codes = "".join(rf"\x{code:02x}" for code in range(32 + residue % _SIDE, 127, _SIDE) if code not in b'"\\')
    return f"[{codes}]" if residue % _SIDE else rf"[{codes}\x80-\x{{10ffff}}]"


def _deal_strings(text: Text, by_last: bool) -> _Dealt:
    """Each bucket's pattern also keeps to the lengths. As a term of their own they would exhaust the lexer."""
    least, most = text.min_length, text.max_length
    for index in range(BUCKETS):
        first, tail = divmod(index, _SIDE)
        options = [""] if index == least == 0 else []
        if least <= 1 and most != 0 and (1 + first * by_last) % _SIDE == tail:
            options.append(_characters(first))
        for length in range(max(least, 2), max(least, 2) + _SIDE):
            if (most is None or length <= most) and (by_last or length % _SIDE == tail):
                more = f"(?:{PLAIN}{{{_SIDE}}}){{0,{'' if most is None else (most - length) // _SIDE}}}"
                last = _characters(tail - length) if by_last else PLAIN
                options.append(f"{_characters(first)}{PLAIN}{{{length - 2}}}{more}{last}")
        bucket = Text(patterns=(*text.patterns, Pattern(None, regex("|".join(options)), is_plain=True)))
        if options and has_strings(bucket):
            yield index, bucket


def _list_integers(number: Number) -> tuple[int, ...]:
    least, most = number.minimum, number.maximum
    if least is None or most is None or most - least >= _MAX_LISTED or any(step % 1 for step in number.steps):
        return ()
    return tuple(n for n in range(int(least), int(most) + 1) if not any(n % int(step) for step in number.steps))


def _deal_numbers(number: Number) -> _Dealt:
    for index in range(_NUMBER_BUCKETS):
        tens, ones = divmod(index, 10)
        ending = regex(rf"[-.0-9]*[{tens}{tens + 5}]\.?{ones}" + f"|-?{ones}" * (not tens))
        if has_match(terminal := f"{range_terminal(number)} & {_ONE_SPELLING} & {ending}"):
            yield index, Numeral(terminal)
