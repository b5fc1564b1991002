"""The bodies of OpenAI's completion and chat requests, and of vLLM's for tokens."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field, StrictInt

from ekiden.core.constraints import JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.core.sampling import MAX_CHOICES, MAX_LOGPROBS
from ekiden.router.chat.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    TemplateVariables,
    Tool,
    ToolCall,
    ToolChoice,
    Turn,
)
from ekiden.router.http.body import (
    Body,
    Fields,
    GenerationBody,
    Many,
    Text,
    Unsupported,
    effort,
    required,
    text_as_parts,
)
from ekiden.router.image_files import ImageSource
from ekiden.router.request import Request

Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_OLDER_NAMES = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


def _as_arguments(given: object) -> object:
    """Agents send back whatever a model once wrote."""
    if not isinstance(given, str):
        return given
    with suppress(ValueError):
        if isinstance(parsed := orjson.loads(given.strip() or "null"), dict | None):
            return parsed or {}
    return {"malformed": given}


Arguments = Annotated[JsonObject, BeforeValidator(_as_arguments)]


class StreamOptions(Fields):
    include_usage: bool = False


class Schema(Fields):
    content: Annotated[JsonObject, Field(alias="schema")] = {"type": "object"}


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def structure(self) -> dict[str, Any] | None:
        if self.type == "json_schema":
            return {"json": required(self.json_schema, "response_format.json_schema").content}
        return {"json_object": True} if self.type == "json_object" else None


class OpenAiBody(GenerationBody):
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    def _structure(self) -> dict[str, tuple[str, Any]]:
        given = [(name, {_OLDER_NAMES[name]: value}) for name, value in self if name in _OLDER_NAMES]
        given += [("response_format", own)] if (own := self.response_format.structure()) else []
        if len(given) > 1:
            raise InvalidRequestError(given[1][0], f"cannot go with {given[0][0]}")
        return {"structured_outputs": given[0]} if given else {}


class CompletionBody(OpenAiBody):
    unsupported: ClassVar[Unsupported] = _UNSUPPORTED | {"suffix": ("",), "tools": ([],)}

    prompt: Annotated[Any, Field(description="Text, token ids, or a list of either.", examples=["Once upon a"])]
    logprobs: Annotated[Top | None, BeforeValidator(lambda value: None if value is False else value)] = None
    prompt_logprobs: Top | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def request(self) -> Request:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts[: MAX_CHOICES + 1])):
            raise InvalidRequestError("prompt", "must be text, a list of token ids, or a list of either")
        tops = [top for top in (self.prompt_logprobs, self.logprobs if self.echo else None) if top is not None]
        return self._request(
            prompts,
            {"logprobs": ("logprobs", self.logprobs)} | self._structure(),
            echo=self.echo,
            prompt_logprobs=max(tops, default=None),
            add_special_tokens=self.add_special_tokens,
        )


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class ImageUrl(Fields):
    url: str


class Part(Fields):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[
        ImageUrl | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ] = None

    def read(self, place: str) -> str | ImageSource:
        content = required(getattr(self, self.type), place := f"{place}.{self.type}")
        return ImageSource(place, content.url) if isinstance(content, ImageUrl) else content


class CalledFunction(Fields):
    name: Text
    arguments: Arguments = {}


class Call(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Annotated[str, Field(examples=["user"])]
    content: Annotated[Many[Part], text_as_parts()] = []
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[Call] = []
    tool_call_id: str = ""

    def read(self, place: str) -> Turn:
        parts = [part.read(f"{place}.content.{at}") for at, part in enumerate(self.content)]
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return Turn(self.role, parts, self.reasoning_content or self.reasoning, calls, self.tool_call_id)


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Tool


class Name(Fields):
    name: Annotated[str, Field(min_length=1)]


class Choice(Fields):
    type: Literal["auto", "none", "required", "function"]
    function: Name | None = None


def _as_choice(choice: object) -> object:
    """Also as the Responses API writes it."""
    if isinstance(choice, dict) and "name" in choice:
        return {**choice, "function": choice}
    return {"type": choice} if isinstance(choice, str) else choice


class ToolOptions(Fields):
    tool_choice: Annotated[Choice, BeforeValidator(_as_choice)] = Choice(type="auto")
    parallel_tool_calls: bool = True

    def read_choice(self) -> ToolChoice:
        if (choice := self.tool_choice).type == "function":
            return ToolChoice("required", required(choice.function, "tool_choice.function").name, parallel=False)
        return ToolChoice(choice.type, parallel=self.parallel_tool_calls)


class Chat(ToolOptions):
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] = []
    tools: Annotated[Many[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    reasoning_effort: Text | None = None
    chat_template_kwargs: TemplateVariables = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        return Conversation(
            [message.read(f"messages.{index}") for index, message in enumerate(self.messages)],
            effort(self.reasoning_effort) | self.chat_template_kwargs,
            [tool.function for tool in self.tools],
            self.read_choice(),
            "last turn" if self.continue_final_message else "new turn" if self.add_generation_prompt else "none",
        )


class ChatBody(OpenAiBody, Chat):
    unsupported: ClassVar[Unsupported] = _UNSUPPORTED | {
        "add_special_tokens": (False,), "audio": (), "chat_template": (), "documents": ([],), "echo": (False,),
        "functions": ([],), "modalities": (["text"],), "prompt_logprobs": (), "web_search_options": (),
    }  # fmt: skip

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Top = 0

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        renamed: dict[str, tuple[str, Any]] = {
            "max_tokens": ("max_completion_tokens", self.max_completion_tokens),
            "logprobs": ("top_logprobs", self.top_logprobs if self.logprobs else None),
        }
        return self._request([self.conversation()], renamed | self._structure())


class TokenizeBody(Body, Chat):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def read(self) -> str | Conversation:
        if (self.prompt is None) != bool(self.messages):
            raise InvalidRequestError("prompt", "give exactly one of prompt and messages")
        return self.conversation() if self.prompt is None else self.prompt


class DetokenizeBody(Body):
    tokens: Many[StrictInt]
