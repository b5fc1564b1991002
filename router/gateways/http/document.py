"""The OpenAPI document. Bodies are read by hand, so FastAPI cannot see them."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter

from ekiden.core.sampling import SamplingParams
from ekiden.router.gateways.http.body import SAMPLING_FIELDS, Body, GenerationBody
from ekiden.router.gateways.http.errors import STATUS
from ekiden.router.gateways.http.reply import Json

_REFERENCE = "#/components/schemas/{model}"
_MESSAGES = [{"role": "user", "content": "Hello"}]
_EXAMPLES = {
    "/v1/completions": {"prompt": "Once upon a", "max_tokens": 16},
    "/v1/chat/completions": {"messages": _MESSAGES, "max_tokens": 16},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/messages": {"messages": _MESSAGES, "max_tokens": 16},
}


def describe_api(app: FastAPI, bodies: Mapping[str, type[Body]]) -> Json:
    document = app.openapi()
    classes: set[Any] = {SamplingParams, *bodies.values()}
    kinds = [(kind, "validation", TypeAdapter[Any](kind)) for kind in classes]
    references, definitions = TypeAdapter.json_schemas(kinds, ref_template=_REFERENCE)  # type: ignore[arg-type]
    schemas = document["components"]["schemas"] | definitions["$defs"]
    sampling = {
        name: schema for name, schema in schemas["SamplingParams"]["properties"].items() if name in SAMPLING_FIELDS
    }
    sampling["allowed_token_ids"] |= {"minItems": 1, "default": None}  # A client that sent [] would be refused.
    errors = {str(code): {"description": HTTPStatus(code).phrase} for code in sorted(STATUS.values())}
    for path, body in bodies.items():
        operation = document["paths"][path]["post"]
        example = {"example": _EXAMPLES[path]} if path in _EXAMPLES else {}
        content = {"application/json": {"schema": references[body, "validation"], **example}}
        operation |= {"requestBody": {"required": True, "content": content}, "security": [{}, {"key": []}]}
        operation["responses"] |= errors
        if issubclass(body, GenerationBody):
            schemas[body.__name__]["properties"] |= sampling
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document
