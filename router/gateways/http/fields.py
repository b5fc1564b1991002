"""How any JSON object of a request is read."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from ekiden.core.errors import InvalidRequestError
from ekiden.core.unsupported import Unsupported, refuse_unsupported

_MAX_OBJECTS = 2**16  # Objects that are validated one by one, so not those of schemas.

_Item = TypeVar("_Item")
Many = Annotated[list[_Item], Field(fail_fast=True)]
Text = Annotated[str, Field(min_length=0)]  # With a constraint, a lone surrogate is refused.
UnlessEmpty = Annotated[_Item | None, BeforeValidator(lambda value: None if value in ("", []) else value)]


class Fields(BaseModel):
    """A JSON object of a request.

    A declared field is honoured, one in `unsupported` is refused, and any other is ignored. Null means absent.
    """

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        if info.context and next(info.context) >= _MAX_OBJECTS:
            raise ValueError(f"the request must have at most {_MAX_OBJECTS} messages, parts and calls in all")
        refuse_unsupported(fields, cls.unsupported, honoured=cls.__pydantic_fields__)
        return {key: value for key, value in fields.items() if value is not None}


def text_as_parts(parts: Any, kind: str = "text") -> BeforeValidator:
    """Read a string as one part of text. `parts` is the type of the other form, for the OpenAPI document."""
    return BeforeValidator(
        lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content, str | parts
    )


def required(value: _Item | None, place: str) -> _Item:
    """Return the value of a field that only some types of its object need, or refuse its absence."""
    if value is None:
        raise InvalidRequestError(place, "Field required")
    return value


def agreed(by_place: Mapping[str, _Item | None]) -> tuple[str, _Item | None]:
    """Return the place and value of a setting that has several names. Two that differ are refused, so neither wins."""
    given = [(place, value) for place, value in by_place.items() if value is not None]
    for place, value in given[1:]:
        if value != given[0][1]:
            raise InvalidRequestError(place, f"cannot go with {given[0][0]}, which asks for something else")
    return given[0] if given else ("", None)
