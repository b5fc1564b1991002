"""The bodies of OpenAI's Responses API, without stored state."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field, model_validator

from ekiden.core.constraints import JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.core.unsupported import EMPTY, FALSE, NULL, Unsupported
from ekiden.router.chat.conversation import MAX_MESSAGES, Conversation, ToolCall, Turn
from ekiden.router.gateways.http.body import GenerationBody
from ekiden.router.gateways.http.fields import Fields, Many, Text, required, text_as_parts
from ekiden.router.gateways.http.openai_requests import Arguments, ToolOptions
from ekiden.router.gateways.http.output_format import PLAIN_TEXT, OutputFormat
from ekiden.router.gateways.http.reasoning import Reasoning, ReasoningOptions
from ekiden.router.gateways.http.reply import CUSTOM_INPUT
from ekiden.router.gateways.http.responses_tools import ToolEntries, ToolEntry, prompt_name
from ekiden.router.gateways.http.unsupported_fields import GENERATION_FIELDS
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.processor_options import DetailLevel, read_level
from ekiden.router.request import Request


class Part(Fields):
    unsupported: ClassVar[Unsupported] = {"file_id": EMPTY}

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: DetailLevel = "auto"

    def read(self, place: str) -> str | ImageSource:
        if self.type == "input_image":
            return ImageSource(place := f"{place}.image_url", required(self.image_url, place), read_level(self.detail))
        return required(self.refusal or self.text, f"{place}.text")


Parts = Annotated[Many[Part], text_as_parts(list[Part], "input_text")]


class Item(Fields):
    unsupported: ClassVar[Unsupported] = {"async": FALSE, "images": EMPTY, "text": EMPTY, "tool_calls": EMPTY}

    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output",
        "additional_tools", "configuration_update", "item_reference",
    ] = "message"  # fmt: skip
    id: Text = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: Text | None = None
    namespace: Text = ""
    arguments: Arguments = {}
    input: str = ""
    output: Parts = []
    is_error: bool = False
    tools: ToolEntries = []
    reasoning: Reasoning = Reasoning()

    @model_validator(mode="before")
    @classmethod
    def _refuse_compaction(cls, item: Any) -> Any:
        if isinstance(item, dict) and "compaction" in str(item.get("type")):
            raise ValueError("remote compaction is not served. In Codex, make this server a model_provider of its own")
        return item

    @property
    def is_reference(self) -> bool:
        """Whether it only names an item of an earlier response, none of which are stored."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def read(self, place: str) -> Turn | None:
        if self.is_reference or self.type in ("additional_tools", "configuration_update"):
            return None
        if self.type in ("function_call", "custom_tool_call"):
            name = prompt_name(self.namespace, required(self.name, f"{place}.name"))
            arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
            return Turn("assistant", [], calls=[ToolCall(self.call_id, name, arguments)])
        if self.type == "reasoning":
            return Turn("assistant", [], "".join(part.text or "" for part in self.content or self.summary))
        is_result = self.type in ("function_call_output", "custom_tool_call_output")
        if self.content if is_result else self.output:
            wrong, right = ("content", "output") if is_result else ("output", "content")
            raise InvalidRequestError(f"{place}.{wrong}", f"belongs in {right}, for an item of the type {self.type}")
        if is_result:
            parts = [part.read(f"{place}.output.{at}") for at, part in enumerate(self.output)]
            name = prompt_name(self.namespace, self.name) if self.name else ""
            return Turn("tool", parts, answers=self.call_id, name=name, is_error=self.is_error)
        parts = [part.read(f"{place}.content.{at}") for at, part in enumerate(self.content)]
        return Turn(required(self.role, f"{place}.role"), parts, name=self.name or "")


class TextOptions(Fields):
    format: OutputFormat = PLAIN_TEXT
    verbosity: Text | None = None


class CacheOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"prewarm": FALSE}


class ImageOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"context_compression": ("auto", "disabled")}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(GenerationBody, ToolOptions, ReasoningOptions):
    unsupported: ClassVar[Unsupported] = GENERATION_FIELDS | {"prompt": NULL, "store": FALSE}

    input: Annotated[
        Many[Item], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_items, str | list[Item])
    ]
    instructions: Text | None = None
    tools: ToolEntries = []
    text: TextOptions = TextOptions()
    prompt_cache_options: CacheOptions = CacheOptions()
    image: ImageOptions = ImageOptions()
    include: Many[str] = []
    metadata: JsonObject = {}
    client_metadata: JsonObject = {}

    def request(self) -> Request:
        self._check_one_choice()
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError("include", "logprobs are given only by chat and completions")
        tools = [tool for entry in self._tool_entries() for tool, _ in entry.members()]
        efforts = (item.reasoning.effort for item in reversed(self.input) if item.reasoning.effort)
        if effort := next(efforts, None):
            self.reasoning = self.reasoning.model_copy(update={"effort": effort})
        variables = self.template_variables(verbosity=self.text.verbosity)
        request = self._request([Conversation(self._turns(), variables, tools, self.read_choice())])
        return self.with_budget(replace(request, places={**request.places, "messages": "input"}))

    def _turns(self) -> list[Turn]:
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        for turn in filter(None, (item.read(f"input.{index}") for index, item in enumerate(self.input))):
            last = turns[-1] if turns else None
            if last and turn.role == last.role == "assistant" and turn.name in ("", last.name or turn.name):
                turns[-1] = last._replace(  # The items of one answer.
                    parts=[*last.parts, *turn.parts],
                    reasoning=last.reasoning + turn.reasoning,
                    calls=[*last.calls, *turn.calls],
                    name=last.name or turn.name,
                )
            else:
                turns.append(turn)
        return turns

    def _tool_entries(self) -> list[ToolEntry]:
        return list(filter(None, [*self.tools, *(entry for item in self.input for entry in item.tools)]))

    def _model_name(self) -> str:
        """Unless it is told another, Codex asks for one of OpenAI's models, whatever the server."""
        is_codex = any(key.startswith("x-codex-") for key in self.client_metadata)
        return "" if is_codex and self.model.startswith(("gpt-", "codex-")) else self.model

    def _reply_options(self) -> dict[str, Any]:
        choice, entries = self.read_choice(), self._tool_entries()
        repeated = {
            **self.model_dump(include={"instructions", "metadata", "parallel_tool_calls"}),
            "tools": [entry.as_listed() for entry in entries],
            "tool_choice": {"type": self.tool_choice.type, "name": choice.name} if choice.name else choice.mode,
        }
        if references := [item.id for item in self.input if item.is_reference]:
            repeated["omitted_items"] = references
        as_json = {name: orjson.dumps(value) for name, value in repeated.items()}
        as_json["max_output_tokens"] = json.dumps(self.max_output_tokens).encode()  # Of any size.
        client_tools = {tool.name: known for entry in entries for tool, known in entry.members()}
        return {"repeated": as_json, "client_tools": client_tools}

    def _output_formats(self) -> dict[str, OutputFormat]:
        return super()._output_formats() | {"text.format": self.text.format}
