"""Tools as Kimi's checkpoints give them to their chat templates, which there takes code that Ekiden does not run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ekiden.core.chat_template import TYPESCRIPT_VARIABLE

Schema = dict[str, Any]
_MAX_DEPTH = 16  # Each line of a description is indented, so depth multiplies its size.
_TYPES = {
    "string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null", "object": "{}",
    "array": "Array<any>",
}  # fmt: skip
_RANGE = "maximum", "minimum"
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"), "number": _RANGE, "integer": _RANGE,
    "array": ("maxItems", "minItems"),
}  # fmt: skip
_ROOT = "parameters"  # The name of a tool's whole schema, where that refers to itself.


def tool_options(tools: Sequence[Schema], template: str) -> dict[str, Any]:
    """Return the template's `tools` with sorted keys and, if it reads that, the same tools in TypeScript.

    Where a schema has no such form, the template writes all the tools as JSON.
    """
    options = {"tools": (tools := json.loads(json.dumps(tools, sort_keys=True)))}
    if TYPESCRIPT_VARIABLE in template:
        with suppress(ValueError, TypeError, LookupError, AttributeError):  # Nothing has checked these schemas.
            functions = "".join(_Declaration(tool["function"]).write() for tool in tools)
            options[TYPESCRIPT_VARIABLE] = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"
    return options


class _Declaration:
    """One function's type, after the interfaces that it refers to."""

    def __init__(self, function: Schema) -> None:
        self._function, self._root = function, function["parameters"]
        self._definitions: Schema = self._root.get("$defs") or {}
        self._is_recursive = False

    def write(self) -> str:
        if not self._root.get("properties") and self._root.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            raise ValueError("the function would seem to take nothing")
        argument, lines = self._object(self._root, "", 0), []
        if self._is_recursive:
            interface = self._object(self._root | {"additionalProperties": None}, "", 0, required_first=False)
            lines.append(f"interface {_ROOT} {interface}")
            argument = _ROOT
        for name, schema in self._definitions.items():
            lines.append(f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '', 0)}")
        comment = _comment(self._function["description"], "")
        return "\n".join([*lines, f"{comment}type {self._function['name']} = (_: {argument}) => any;\n"])

    def _type(self, schema: Schema | bool, indent: str, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise ValueError("too deep")
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent, depth + 1) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        if (kind := schema["type"]) == "object":
            return self._object(schema, indent, depth)
        if kind == "array":
            items, inner = schema.get("items") or {}, indent + "  "
            if notes := _notes(items, inner):
                return f"Array<\n{notes}{inner}{self._type(items, inner, depth + 1)}\n{indent}>"
            return f"Array<{self._type(items, indent, depth + 1)}>"
        return " | ".join(_TYPES[one] for one in (kind if isinstance(kind, list) else [kind]))

    def _reference(self, target: str) -> str:
        if target == "#":
            self._is_recursive = True
            return _ROOT
        if (name := target.removeprefix("#/$defs/")) not in self._definitions:
            raise ValueError("no such interface")
        return name

    def _object(self, schema: Schema, indent: str, depth: int, required_first: bool = True) -> str:
        members = ",\n".join(self._members(schema, indent + "  ", depth + 1, required_first))
        return f"{{\n{members}\n{indent}}}" if members else "{}"

    def _members(self, schema: Schema, indent: str, depth: int, required_first: bool) -> Iterator[str]:
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        for name in sorted(properties, key=lambda name: required_first and name not in required):
            notes = _notes(value := properties[name], indent)
            if isinstance(value, dict) and (default := value.get("default")) is not None:
                shown = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
                notes += f"{indent}// Default: {shown}\n"
            yield f"{notes}{indent}{name}{'' if name in required else '?'}: {self._type(value, indent, depth)}"
        if (others := schema.get("additionalProperties")) is not None:
            yield f"{indent}[k: string]: {'never' if others is False else self._type(others, indent, depth)}"


def _notes(schema: Schema | bool, indent: str) -> str:
    """The comment on a value: its description, and its bounds if it has one plain type."""
    if isinstance(schema, bool):
        return ""
    kind = "" if schema.keys() & {"$ref", "anyOf", "enum"} else str(schema.get("type"))
    bounds = ", ".join(f"{key}: {schema[key]}" for key in _BOUNDS.get(kind, ()) if key in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {bounds}\n" if bounds else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
