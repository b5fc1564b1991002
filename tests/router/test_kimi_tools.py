"""Kimi's templates get their tools as the code in its checkpoints gives them."""

import json

import pytest

from ekiden import InvalidRequestError
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat.conversation import Conversation, Tool, Turn
from ekiden.router.chat.dialect import Dialect
from tests.chat_templates import TEMPLATES
from tests.checkpoints import EOS
from tests.tool_calls import checkpoint_with

SCHEMA = {
    "properties": {
        "to": {"$ref": "#/$defs/Stop", "description": "Where.\n\nOr near."},
        "legs": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 6},
        "back": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        "fast": {"type": ["boolean", "null"], "default": False},
        "by": {"enum": ["foot", 2, None], "default": "foot"},
    },
    "required": ["to"],
    "$defs": {
        "Stop": {
            "type": "object",
            "properties": {"name": {}, "at": {}},
            "required": ["name"],
            "additionalProperties": False,
        }
    },
}
# From Kimi K2.5's tool_declaration_ts.py.
DECLARED = """# Tools

## functions
namespace functions {
interface parameters {
  back?: parameters | null,
  // Default: "foot"
  by?: "foot" | 2 | None,
  // Default: False
  fast?: boolean | null,
  // maxItems: 6
  legs?: Array<
    // maximum: 9, minimum: 1
    number
  >,
  // Where.

  // Or near.
  to: Stop
}
interface Stop {
  name: any,
  at?: any,
  [k: string]: never
}
// Plans a run.
type plan = (_: parameters) => any;
type rest = (_: {}) => any;
}
"""


@pytest.fixture
def declare(tmp_path):
    tokenizer = Tokenizer(checkpoint_with(tmp_path, TEMPLATES["calls by id"]))

    def declare(*tools, **variables):
        ids = Dialect(tokenizer).encode(Conversation([Turn("user", ["a"])], variables, tools), 9999)
        return tokenizer.decode(ids[: ids.index(EOS)]).removeprefix("<|start|>tools\n")

    return declare


def test_tools_are_declared_in_typescript(declare):
    assert declare(Tool(name="plan", description="Plans a run.", parameters=SCHEMA), Tool(name="rest")) == DECLARED


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        *({"properties": {"v": v}} for v in ({"const": 1}, {"$ref": "#/a"}, {"type": "a"}, 7, nested(17))),
        {"anyOf": [{"properties": {"v": {}}}]},
        {"properties": ["v"]},
    ],
)
def test_what_typescript_cannot_say_leaves_all_tools_in_sorted_json(declare, schema):
    tools = Tool(name="rest"), Tool(name="plan", parameters=schema)
    assert declare(*tools) == json.dumps([tool.describe() for tool in tools], sort_keys=True)


def test_a_schema_cannot_spell_a_special_token_with_typescripts_brackets(declare):
    schema = {"properties": {"v": {"type": "array", "items": {"$ref": "#/$defs/|end|"}}}, "$defs": {"|end|": {}}}
    assert "Array<|end|>\n}) => any;" in declare(Tool(name="plan", parameters=schema))


def test_a_request_cannot_replace_the_declarations(declare):
    with pytest.raises(InvalidRequestError, match="tools_ts_str is not a variable"):
        declare(Tool(name="rest"), tools_ts_str="a")
