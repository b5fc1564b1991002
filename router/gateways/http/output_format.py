"""The form that an answer must have: `response_format`, `text.format` and `output_config.format`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ekiden.core.constraints import JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.router.gateways.http.fields import Fields, agreed, required

_LABELS = {"name", "description", "strict"}
_SCHEMA_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


class NamedSchema(Fields):
    content: Annotated[JsonObject, Field(alias="schema")] = {"type": "object"}


def _as_named_schema(given: object) -> object:
    """Take a schema that stands where OpenAI has its wrapper."""
    if not isinstance(given, dict) or given.get("schema") is not None:
        return given
    keys = {key for key, value in given.items() if value is not None}
    if keys & _SCHEMA_KEYWORDS:
        return {"schema": {key: value for key, value in given.items() if key not in _LABELS}}
    if keys - _LABELS:  # Perhaps a schema under a wrong key, and to pass any object would be a wrong answer.
        raise InvalidRequestError("schema", "Field required")
    return given


class OutputFormat(Fields):
    """A format for the answer.

    Chat has the schema within `json_schema`, and the other APIs have it beside `type`. Each takes both.
    """

    type: Literal["text", "json_object", "json_schema"]
    content: Annotated[JsonObject | None, Field(alias="schema")] = None
    json_schema: Annotated[NamedSchema | None, BeforeValidator(_as_named_schema)] = None

    @model_validator(mode="before")
    @classmethod
    def _empty_means_text(cls, fields: object) -> object:
        return {"type": "text"} if fields == {} else fields

    def structure(self, place: str) -> dict[str, Any] | None:
        """Return the same constraint as `structured_outputs`."""
        wrapped = self.json_schema.content if self.json_schema else None
        schema_place, schema = agreed({f"{place}.schema": self.content, f"{place}.json_schema": wrapped})
        if self.type == "text":
            if schema is not None:
                raise InvalidRequestError(schema_place, 'needs the type to be "json_schema"')
            return None
        if self.type == "json_object" and schema is None:
            return {"json_object": True}
        return {"json": required(schema, f"{place}.json_schema")}


PLAIN_TEXT = OutputFormat(type="text")
