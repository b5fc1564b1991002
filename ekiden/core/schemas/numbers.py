"""Rewrites the keywords of numbers.

Ranges are terminals, as those of llguidance's `%json` end at 64 bits and leave out 9.9 below a maximum of 9.99.
"""

import math
import operator
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from ekiden.core.lark import regex
from ekiden.core.schemas.keywords import PYDANTIC_BOUNDS, UnenforceableError
from ekiden.core.schemas.leaves import error_of, json_leaf
from ekiden.core.schemas.resolver import Schema, Variant
from ekiden.core.schemas.shapes import Number

_COMPARISONS = {
    "minimum": operator.ge, "exclusiveMinimum": operator.gt, "maximum": operator.le, "exclusiveMaximum": operator.lt,
}  # fmt: skip
_INTEGER_BITS = {"int32": 32, "int64": 64}
_SMALLEST = Decimal("1e-64")  # Stands for the double next to 0, which would take 324 digits.
_LARGEST_MULTIPLE = 2**53  # `%json` reads bounds as doubles.
_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"


def number_of(variant: Variant) -> Number | None:
    """Return the numbers that the variant allows, apart from its enum, or None if there is none."""
    is_integer, steps = "number" not in variant.types, _steps(variant)
    bounds = [("inimum" in keyword, _inclusive(keyword, bound, is_integer)) for keyword, bound in _bounds(variant)]
    least = max((bound for is_lower, bound in bounds if is_lower), default=None)
    most = min((bound for is_lower, bound in bounds if not is_lower), default=None)
    if least is not None and most is not None and least > most:
        return None
    number = Number(is_integer, least, most, steps)
    if steps and (error := error_of(multiples_leaf(number))):
        if "Unsatisfiable" in error and max(least or 0, -(most or 0)) < _LARGEST_MULTIPLE:
            return None
        raise UnenforceableError.of(variant, "multipleOf", "has too many digits, or its bounds have")
    return number


def allows_number(variant: Variant, value: float) -> bool:
    is_within = all(_COMPARISONS[keyword](value, bound) for keyword, bound in _bounds(variant))
    return is_within and all(Fraction(str(value)) % Fraction(str(step)) == 0 for step in _steps(variant))


def range_terminal(number: Number) -> str:
    """Return a Lark terminal for the numbers between its bounds."""
    least, most, digits = number.minimum, number.maximum, _WHOLE + _FRACTION * (not number.is_integer)
    if least is None and most is None:  # A longer exponent would be read as infinity.
        return regex(f"-?{digits}" + "(?:[eE][+-]?[0-9]{1,2})?" * (not number.is_integer))
    options = []
    if most is None or most >= 0:
        options.append(_magnitudes(digits, least if least and least > 0 else None, most))
    if least is None or least < 0:
        magnitudes = _magnitudes(digits, most.copy_abs() if most and most < 0 else None, least and least.copy_abs())
        options.append(f'"-" {magnitudes}')
    return f"({' | '.join(options)})"


def multiples_leaf(number: Number) -> str:
    """Return the body of a Lark rule for numbers with steps, which only `%json` can match."""
    parts: list[Schema] = [{"multipleOf": step} for step in number.steps]
    # `%json` is exact only to a few digits, so each bound moves inwards to a multiple.
    step = Fraction(str(number.steps[0]))
    for keyword, bound, sign in ("minimum", number.minimum, 1), ("maximum", number.maximum, -1):
        if bound is not None:
            inner = max(sign * Fraction(bound), Fraction(-_LARGEST_MULTIPLE))
            parts.append({keyword: float(sign * math.ceil(inner / step) * step)})
    return json_leaf({"type": "integer" if number.is_integer else "number", "allOf": parts})


def _steps(variant: Variant) -> tuple[float, ...]:
    return *variant.all("multipleOf"), *variant.all("multiple_of")


def _bounds(variant: Variant) -> Iterator[tuple[str, float]]:
    for part in variant.parts:
        yield from ((keyword, part[name]) for name, keyword in PYDANTIC_BOUNDS.items() if name in part)
        for inclusive, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            if inclusive in part:  # In draft 4, the other keyword is a flag for this one.
                yield exclusive if part.get(exclusive) is True else inclusive, part[inclusive]
            if not isinstance(part.get(exclusive, False), bool):
                yield exclusive, part[exclusive]
        if bits := _INTEGER_BITS.get(str(part.get("format"))):
            yield from (("minimum", -(2 ** (bits - 1))), ("maximum", 2 ** (bits - 1) - 1))


def _inclusive(keyword: str, bound: float, is_integer: bool) -> Decimal:
    """Return the outermost number within the bound. 0.99999999999999999 is not below 1, as it is read as a double."""
    inwards, is_exclusive = 1 if "inimum" in keyword else -1, keyword.startswith("exclusive")
    if is_integer:
        return Decimal(inwards * (math.floor(inwards * bound) + 1 if is_exclusive else math.ceil(inwards * bound)))
    if is_exclusive and not bound:
        return inwards * _SMALLEST
    if is_exclusive or float(bound) != bound:
        bound = math.nextafter(bound, inwards * math.inf)
    return Decimal(str(min(max(bound, -sys.float_info.max), sys.float_info.max)))


def _magnitudes(digits: str, least: Decimal | None, most: Decimal | None) -> str:
    terms = [regex(digits)]
    terms += [] if most is None else [regex("|".join([*_below(most), _equal(most)]))]
    terms += [] if least is None else ["~" + regex("|".join(_below(least)))]
    return f"({' & '.join(terms)})"


def _split(bound: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(bound: Decimal) -> str:
    whole, fraction = _split(bound)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0+)?"


def _below(bound: Decimal) -> Iterator[str]:
    """Yield patterns for the unsigned numbers below the bound, by the digit at which they first differ."""
    whole, fraction = _split(bound)
    if len(whole) > 1:
        yield f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}"
    for at, digit in enumerate(map(int, whole)):
        if digit:
            yield f"{whole[:at]}[0-{digit - 1}][0-9]{{{len(whole) - at - 1}}}{_FRACTION}"
    if fraction:
        yield rf"{whole}(?:\.0+)?"
    for at, digit in enumerate(map(int, fraction)):
        if digit:
            stops_short = f"|{fraction[:at].rstrip('0')}0*" if fraction[:at].strip("0") else ""
            yield rf"{whole}\.(?:{fraction[:at]}[0-{digit - 1}][0-9]*{stops_short})"
