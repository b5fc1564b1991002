"""The tools of OpenAI's Responses API. The model sees each as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ekiden.core.unsupported import FALSE, NULL, Unsupported
from ekiden.router.chat.conversation import MAX_TOOLS, Tool, ToolName
from ekiden.router.gateways.http.fields import Fields, Many, Text, required
from ekiden.router.gateways.http.reply import CUSTOM_INPUT, ClientTool, Json
from ekiden.router.gateways.http.tool_details import ToolDetails

# Only OpenAI can run these. Some types go on with a version.
_HOSTED = (
    "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search", "clock",
    "programmatic_tool_calling",
)  # fmt: skip
_DEFAULT_NAMESPACE = "functions"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's raw input."}},
    "required": [CUSTOM_INPUT],
}


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Text = ""
    definition: Text = ""


class MemberTool(ToolDetails, Tool):
    """A function, or a custom tool, which takes one text."""

    unsupported: ClassVar[Unsupported] = {
        "allowed_callers": (["direct"], []),
        "async": FALSE,
        "input_schema": NULL,
        "function": NULL,
    }

    type: Literal["function", "custom"]
    format: InputFormat = InputFormat()

    def read(self, namespace: str, about_namespace: str | None) -> Tool:
        """Convert it to a `Tool`. Templates have no place but the description for what else it says."""
        lines = (
            about_namespace,
            self.full_description,
            self.format.definition
            and f"The input follows this {self.format.syntax} grammar:\n{self.format.definition}",
        )
        return Tool.model_construct(
            name=prompt_name(namespace, self.name),
            description="\n".join(filter(None, lines)),
            parameters=_CUSTOM_PARAMETERS if self.type == "custom" else self.parameters,
            strict=self.strict,
        )

    def as_listed(self) -> Json:
        own = {"format"} if self.type == "custom" else {"parameters", "strict", "output_schema"}
        return self.model_dump(include={"type", "name", "description", *own}, exclude_unset=self.type == "custom")


class ToolEntry(MemberTool):
    """An entry of `tools`: a tool, or a namespace of them."""

    type: Literal["function", "custom", "namespace"]  # type: ignore[assignment]
    tools: Annotated[Many[MemberTool], Field(max_length=MAX_TOOLS)] | None = None

    def members(self) -> Iterator[tuple[Tool, ClientTool]]:
        """Yield each tool as the model sees it, and as the client knows it."""
        if self.type != "namespace":
            yield self.read("", None), ClientTool(self.name, "", self.type == "custom")
            return
        for index, tool in enumerate(required(self.tools, "tools")):
            about = None if index else self.description
            yield tool.read(self.name, about), ClientTool(tool.name, self.name, tool.type == "custom")

    def as_listed(self) -> Json:
        if self.type != "namespace":
            return super().as_listed()
        tools = [tool.as_listed() for tool in self.tools or ()]
        return {"type": self.type, "name": self.name, "description": self.description or "", "tools": tools}


def _without_hosted(tools: Any) -> Any:
    if not isinstance(tools, Sequence) or isinstance(tools, str):
        return tools
    return [None if isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED) else tool for tool in tools]


# A tool that is left out is None, so that an error has the place that the client knows.
ToolEntries = Annotated[Many[ToolEntry | None], Field(max_length=MAX_TOOLS), BeforeValidator(_without_hosted)]


def prompt_name(namespace: str, name: ToolName) -> str:
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace}.{name}"
