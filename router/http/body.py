"""What the bodies of all requests share."""

import dataclasses
import json
from itertools import count
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import first_problem
from ekiden.core.sampling import SamplingParams
from ekiden.router.chat.conversation import TemplateVariables
from ekiden.router.prompts import Prompt
from ekiden.router.request import Request

SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {"logprobs"}
_LONGEST_DEADLINE = 7 * 24 * 3600
_MAX_OBJECTS = 2**16  # That are checked one by one, so not those of schemas.
# Parsing holds up every stream, and arrays and objects cost the most.
_MAX_BRACKETS = 2**19

_Item = TypeVar("_Item")
Many = Annotated[list[_Item], Field(fail_fast=True)]
Text = Annotated[str, Field(min_length=0)]  # With a constraint, a lone surrogate is refused.
# Fields that would change the answer and are not honoured, with the values that ask for nothing.
Unsupported = dict[str, tuple[object, ...]]


def text_as_parts(kind: str = "text") -> BeforeValidator:
    return BeforeValidator(lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content)


def required(value: _Item | None, place: str) -> _Item:
    """For a field that only some types of its object need."""
    if value is None:
        raise InvalidRequestError(place, "Field required")
    return value


def thinking(on: bool) -> TemplateVariables:
    """Under both the names that templates know."""
    return {"enable_thinking": on, "thinking": on}


def effort(level: str | None) -> TemplateVariables:
    return thinking(level != "none") | {"reasoning_effort": level} if level else {}


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        if info.context and next(info.context) >= _MAX_OBJECTS:
            raise ValueError(f"the request must have at most {_MAX_OBJECTS} messages, parts and calls in all")
        return {key: value for key, value in fields.items() if value is not None}


class Body(Fields):
    unsupported: ClassVar[Unsupported] = {}

    model: Annotated[str, Field(max_length=4096)] = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        if raw.count(b"[") + raw.count(b"{") > _MAX_BRACKETS:
            raise InvalidRequestError("body", f"must have at most {_MAX_BRACKETS} opening brackets and braces")
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError("body", f"is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequestError("body", "must be a JSON object")
        try:
            body = cls.model_validate(fields, context=count())
        except ValidationError as error:
            raise first_problem(error) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.unsupported and value not in cls.unsupported[name]:
                raise InvalidRequestError(name, "is not supported")
        return body


class GenerationBody(Body):
    """Every API also takes the fields of `SamplingParams`, which the router checks."""

    stream: bool = False
    return_token_ids: bool = False
    cache_salt: Text = ""
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    deadline_seconds: Annotated[float, Field(gt=0, le=_LONGEST_DEADLINE)] | None = None

    def request(self) -> Request:
        raise NotImplementedError

    def _request(self, prompts: list[Prompt], renamed: dict[str, tuple[str, Any]], **more: Any) -> Request:
        """`renamed` has sampling fields that this API gives elsewhere, each with that place and its value."""
        sampling = {name: value for name, value in (self.model_extra or {}).items() if name in SAMPLING_FIELDS}
        given = {name: entry for name, entry in renamed.items() if entry[1] is not None}
        if "structured_outputs" in given.keys() & sampling.keys():
            raise InvalidRequestError(given["structured_outputs"][0], "cannot go with structured_outputs")
        sampling |= {name: value for name, (_, value) in given.items()}
        places = {name: place for name, (place, _) in given.items()}
        return Request(
            self.model, prompts, sampling, self.cache_salt, places, self.priority, self.deadline_seconds, **more
        )

    def _check_one_choice(self) -> None:
        if (self.model_extra or {}).get("n", 1) != 1:
            raise InvalidRequestError("n", "must be 1, as this API has no room for more")
