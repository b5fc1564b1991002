"""What a tool may say of itself beside its parameters, in any API."""

from typing import Annotated

from pydantic import Field

from ekiden.core.constraints import JsonObject
from ekiden.router.gateways.http.fields import Fields, Many, Text
from ekiden.router.gateways.http.reply import as_text

_MAX_INPUT_EXAMPLES = 64


class ToolDetails(Fields):
    description: Text | None = None
    output_schema: JsonObject | None = None
    input_examples: Annotated[Many[JsonObject], Field(max_length=_MAX_INPUT_EXAMPLES)] = []

    @property
    def full_description(self) -> str:
        """Templates have no place for the rest but the description."""
        output = f"Output schema: {as_text(self.output_schema)}" if self.output_schema else ""
        examples = (f"Example input: {as_text(example)}" for example in self.input_examples)
        return "\n".join(filter(None, [self.description, output, *examples]))
