"""The bodies of Anthropic's Messages API."""

import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field

from ekiden.core.constraints import JsonArguments, JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.core.unsupported import EMPTY, NULL, Unsupported
from ekiden.router.chat.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
    Turn,
)
from ekiden.router.gateways.http.anthropic_replies import SIGNATURE_PREFIX
from ekiden.router.gateways.http.body import GenerationBody
from ekiden.router.gateways.http.fields import Fields, Many, Text, required, text_as_parts
from ekiden.router.gateways.http.output_format import PLAIN_TEXT, OutputFormat
from ekiden.router.gateways.http.reasoning import ReasoningOptions
from ekiden.router.gateways.http.tool_details import ToolDetails
from ekiden.router.gateways.http.unsupported_fields import GENERATION_FIELDS
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.request import Request

# Only Anthropic can run these. A version follows in each type.
_SERVER_TOOLS = "web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_", "mcp_toolset"
# Claude Code opens its system prompt with a line for billing. It changes, and would spoil the prefix cache.
_ATTRIBUTION = re.compile(r"x-anthropic-billing-header:.*\n*")


class CustomTool(ToolDetails):
    unsupported: ClassVar[Unsupported] = {"allowed_callers": (["direct"], [])}

    type: Literal["custom"] = "custom"
    name: ToolName
    input_schema: JsonObject
    strict: bool = False

    def read(self) -> Tool:
        return Tool(name=self.name, description=self.full_description, parameters=self.input_schema, strict=self.strict)


def _without_server_tools(tools: object) -> object:
    """Put None in place of each tool that is left out, so that an error has the place that the client knows."""
    if not isinstance(tools, list):
        return tools
    return [
        None if isinstance(tool, dict) and str(tool.get("type")).startswith(_SERVER_TOOLS) else tool for tool in tools
    ]


class ChangedTool(Fields):
    type: Literal["tool_reference", "tool_definition"]
    name: Text = ""
    definition: CustomTool | None = None

    @property
    def tool_name(self) -> str:
        return self.definition.name if self.definition else self.name


class Source(Fields):
    type: Literal["base64", "url"]
    data: str | None = None
    url: str | None = None


class Content(Fields):
    unsupported: ClassVar[Unsupported] = {
        "toolset_name": EMPTY,
        "transformations": ({"oversized_image": "downsize"}, {}),
    }

    type: Literal["text", "image", "tool_reference"]
    text: str | None = None
    tool_name: str | None = None
    source: Source | None = None

    def read(self, place: str) -> str | ImageSource:
        if self.type == "text":
            return required(self.text, f"{place}.text")
        if self.type == "tool_reference":
            return f"The tool {required(self.tool_name, f'{place}.tool_name')} is available."
        source = required(self.source, place := f"{place}.source")
        if source.type == "url":
            return ImageSource(place, required(source.url, f"{place}.url"))
        return ImageSource(place, "data:;base64," + required(source.data, f"{place}.data"))


Contents = Annotated[Many[Content], text_as_parts(list[Content])]


class Block(Content):
    type: Literal[  # type: ignore[assignment]
        "text", "image", "tool_reference", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_addition",
        "tool_removal",
    ]  # fmt: skip
    tool: ChangedTool | None = None
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: Text | None = None
    input: JsonArguments = {}
    tool_use_id: str = ""
    content: Contents = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def read_result(self, place: str) -> Turn:
        parts = [part.read(f"{place}.content.{at}") for at, part in enumerate(self.content)]
        has_failed = self.is_error or self.status == "failed"
        return Turn("tool", parts, answers=self.tool_use_id or self.id, is_error=has_failed)

    def read_reasoning(self, place: str) -> str:
        if self.thinking or not self.signature.startswith(SIGNATURE_PREFIX):
            return self.thinking
        try:
            return b64decode(self.signature.removeprefix(SIGNATURE_PREFIX), validate=True).decode()
        except ValueError:
            raise InvalidRequestError(f"{place}.signature", "is not as this server wrote it") from None


class MessageConfig(Fields):
    effort: Text | None = None


class Message(Fields):
    unsupported: ClassVar[Unsupported] = {"images": EMPTY, "tool_calls": EMPTY}

    role: Literal["user", "assistant", "system"]
    name: Text = ""
    content: Annotated[Many[Block] | None, text_as_parts(list[Block])] = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: MessageConfig = MessageConfig()

    def read(self, place: str) -> Iterator[Turn]:
        """Yield the message's turns. Each result of a tool is a turn of its own."""
        if self.output_config.effort and not self.content:  # It only changes the effort.
            return
        parts, reasoning, calls, has_results = list[str | ImageSource](), [], [], False
        for index, block in enumerate(required(self.content, f"{place}.content")):
            block_place = f"{place}.content.{index}"
            if block.type == "tool_result":
                has_results = True
                yield block.read_result(block_place)
            elif block.type == "tool_use":
                calls.append(ToolCall(block.id, required(block.name, f"{block_place}.name"), block.input))
            elif block.type == "thinking":
                reasoning.append(block.read_reasoning(block_place))
            elif block.type in ("tool_addition", "tool_removal"):
                name = required(block.tool, f"{block_place}.tool").tool_name
                parts.append(f"The tool {name} is {'now' if block.type == 'tool_addition' else 'no longer'} available.")
            elif block.type != "redacted_thinking":
                parts.append(block.read(block_place))
        if parts or calls or not has_results:
            yield Turn(self.role, parts, "".join(reasoning), calls, name=self.name)


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", required(self.name, "tool_choice.name"), parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class OutputConfig(MessageConfig):
    unsupported: ClassVar[Unsupported] = {"task_budget": NULL}

    format: OutputFormat = PLAIN_TEXT


class MessagesBody(GenerationBody, ReasoningOptions):
    unsupported: ClassVar[Unsupported] = GENERATION_FIELDS | {"parallel_tool_calls": (True,)}

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Contents = []
    tools: Annotated[Many[CustomTool | None], Field(max_length=MAX_TOOLS), BeforeValidator(_without_server_tools)] = []
    tool_choice: Choice = Choice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat = PLAIN_TEXT

    def conversation(self) -> Conversation:
        system = [part.read(f"system.{index}") for index, part in enumerate(self.system)]
        if system and isinstance(system[0], str) and (attribution := _ATTRIBUTION.match(system[0])):
            system[:1] = filter(None, [system[0][attribution.end() :]])
        turns, effort = [Turn("system", system)] if any(system) else [], self.output_config.effort
        last_user = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            effort = message.output_config.effort or effort
            if message.clear_at == "never" or index >= last_user:
                turns += message.read(f"messages.{index}")
        return Conversation(
            turns,
            self.template_variables(effort),
            [tool.read() for tool in self._current_tools()],
            self.tool_choice.read(),
            "last turn" if turns and turns[-1].role == "assistant" else "new turn",
        )

    def request(self) -> Request:
        self._check_one_choice()
        return self.with_budget(self._request([self.conversation()]))

    @classmethod
    def read_to_count(cls, raw: bytes) -> tuple[Request, None]:
        body = cls.parse(raw)
        return body._request([body.conversation()]), None

    def _model_name(self) -> str:
        """Claude Code asks for several of Anthropic's models, whatever the server."""
        return "" if self.model.startswith("claude-") else self.model

    def _current_tools(self) -> list[CustomTool]:
        """Return the tools as the messages' additions and removals leave them."""
        tools, removed = list(filter(None, self.tools)), set[str]()
        added: dict[str, CustomTool] = {}
        for block in (block for message in self.messages for block in message.content or ()):
            if block.tool and block.type == "tool_removal":
                removed.add(block.tool.tool_name)
            elif block.tool:
                removed.discard(block.tool.tool_name)
                added |= {block.tool.tool_name: block.tool.definition} if block.tool.definition else {}
        tools = [added.pop(tool.name, tool) for tool in tools] + list(added.values())
        return [tool for tool in tools if tool.name not in removed]

    def _reply_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"hides_reasoning": self.thinking.display == "omitted"}
        if None in self.tools:  # Anthropic's reply has no list of tools.
            options["repeated"] = {"tools": orjson.dumps([tool.name for tool in self._current_tools()])}
        return options

    def _output_formats(self) -> dict[str, OutputFormat]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super()._output_formats() | formats
