"""The bodies of OpenAI's completion and chat requests, and of vLLM's for tokens."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictInt

from ekiden.core.constraints import JsonArguments, parse_json
from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import Detail
from ekiden.core.sampling import MAX_CHOICES, MAX_LOGPROBS
from ekiden.core.unsupported import EMPTY, FALSE, NULL, Unsupported
from ekiden.router.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Tool, ToolCall, ToolChoice, Turn
from ekiden.router.gateways.http.body import Body, GenerationBody
from ekiden.router.gateways.http.fields import Fields, Many, Text, UnlessEmpty, agreed, required, text_as_parts
from ekiden.router.gateways.http.reasoning import ReasoningOptions
from ekiden.router.gateways.http.tool_details import ToolDetails
from ekiden.router.gateways.http.unsupported_fields import GENERATION_FIELDS, PROMPT_FIELDS
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.processor_options import Count, DetailLevel, Rate, read_level
from ekiden.router.request import Request

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def _as_arguments(given: object) -> object:
    """Parse a call's arguments leniently, as agents send back whatever a model once wrote."""
    if not isinstance(given, str):
        return given
    with suppress(ValueError):
        if isinstance(parsed := parse_json(given.strip() or "null"), dict | None):
            return parsed or {}
    return {"malformed": given}


Arguments = Annotated[JsonArguments, BeforeValidator(_as_arguments)]


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(GenerationBody):
    stream_options: StreamOptions = StreamOptions()
    return_tokens_as_token_ids: bool = False

    def _reply_options(self) -> dict[str, Any]:
        return {"include_usage": self.stream_options.include_usage, "tokens_as_ids": self.return_tokens_as_token_ids}


class CompletionBody(OpenAiBody):
    unsupported: ClassVar[Unsupported] = GENERATION_FIELDS | {"add_generation_prompt": (True, False)}

    prompt: Annotated[Any, Field(description="Text, token ids, or a list of either.", examples=["Once upon a"])]
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda value: None if value is False else value)] = None
    prompt_logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def request(self) -> Request:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts[: MAX_CHOICES + 1])):
            raise InvalidRequestError("prompt", "must be text, a list of token ids, or a list of either")
        tops = [top for top in (self.prompt_logprobs, self.logprobs if self.echo else None) if top is not None]
        return self._request(
            prompts,
            self.logprobs,
            echo=self.echo,
            prompt_logprobs=max(tops, default=None),
            add_special_tokens=self.add_special_tokens,
        )

    def _reply_options(self) -> dict[str, Any]:
        own = {"logprobs": self.logprobs, "prompt_logprobs": self.prompt_logprobs, "echo": self.echo}
        return super()._reply_options() | own


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class _Bounded(Fields):
    """Qwen's clients give an image or a video bounds of its own, in its part or beside its URL."""

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("total_pixels", "resized_height", "resized_width", "nframes", "min_frames", "video_start", "video_end"), NULL
    )

    min_pixels: Count = None
    max_pixels: Count = None
    fps: Rate = None
    max_frames: Count = None

    @property
    def bounds(self) -> Detail:
        return Detail(self.min_pixels or 0, self.max_pixels or 0, fps=self.fps or 0, max_frames=self.max_frames or 0)


class ImageUrl(_Bounded):
    unsupported: ClassVar[Unsupported] = _Bounded.unsupported | {
        "max_dynamic_patch": NULL,
        "max_long_side_pixel": NULL,
        "min_dynamic_patch": NULL,
    }

    url: str
    detail: DetailLevel = "auto"


_Url = Annotated[ImageUrl | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class Part(_Bounded):
    unsupported: ClassVar[Unsupported] = _Bounded.unsupported | {"modalities": ("image", "multi-images")}

    type: Literal["text", "image_url", "video_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: _Url = None
    video_url: _Url = None
    detail: DetailLevel = "auto"  # Where the Responses API has it.

    def read(self, place: str) -> str | ImageSource:
        content = required(getattr(self, self.type), place := f"{place}.{self.type}")
        if isinstance(content, str):
            return content
        detail = (
            read_level(self.detail if content.detail == "auto" else content.detail)
            .within(content.bounds)
            .within(self.bounds)
        )
        return ImageSource(place, content.url, detail, "video" if self.type == "video_url" else "image")


class CalledFunction(Fields):
    name: Text
    arguments: Arguments = {}


class Call(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    unsupported: ClassVar[Unsupported] = {
        "audio": NULL,
        "images": EMPTY,
        "prefix": FALSE,
        "task": EMPTY,
        "tools": EMPTY,
    }

    role: Annotated[str, Field(examples=["user"])]
    name: Text = ""
    content: Annotated[Many[Part], text_as_parts(list[Part])] = []
    refusal: str = ""
    reasoning_content: UnlessEmpty[str] = None
    reasoning: UnlessEmpty[str] = None
    tool_calls: Many[Call] = []
    function_call: CalledFunction | None = None  # The older form of a call, which the role "function" answers.
    tool_call_id: str = ""
    is_error: bool = False

    def read(self, place: str) -> Turn:
        parts = [part.read(f"{place}.content.{at}") for at, part in enumerate(self.content)]
        if self.refusal:
            parts = [*filter(None, parts), self.refusal]
        _, reasoning = agreed(
            {f"{place}.reasoning": self.reasoning, f"{place}.reasoning_content": self.reasoning_content}
        )
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        # Some clients repeat a call in both forms.
        if (older := self.function_call) and (older.name, older.arguments) not in (call[1:] for call in calls):
            calls.append(ToolCall("", older.name, older.arguments))
        role = "tool" if self.role == "function" else self.role
        return Turn(role, parts, reasoning or "", calls, self.tool_call_id, self.name, self.is_error)


class Function(ToolDetails, Tool):
    unsupported: ClassVar[Unsupported] = {"input_schema": NULL}

    def read(self) -> Tool:
        return self.model_copy(update={"description": self.full_description})


class FunctionTool(Fields):
    # They belong in `function`.
    unsupported: ClassVar[Unsupported] = {"strict": FALSE, "parameters": NULL, "input_schema": NULL}

    type: Literal["function"] = "function"
    function: Function


class Name(Fields):
    name: Annotated[str, Field(min_length=1)]


class Choice(Fields):
    type: Literal["auto", "none", "required", "function", "custom"]
    function: Name | None = None
    name: Annotated[str, Field(min_length=1)] | None = None  # As the Responses API writes it.


def _as_choice(choice: object) -> object:
    return {"type": choice} if isinstance(choice, str) else choice


class ToolOptions(Fields):
    tool_choice: Annotated[Choice, BeforeValidator(_as_choice, str | Choice)] = Choice(type="auto")
    parallel_tool_calls: bool = True

    def read_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice.type == "function" or choice.type == "custom":
            nested = choice.function.name if choice.function else None
            _, name = agreed({"tool_choice.function": nested, "tool_choice.name": choice.name})
            return ToolChoice("required", required(name, "tool_choice.function"), parallel=False)
        return ToolChoice(choice.type, parallel=self.parallel_tool_calls)


class Chat(ToolOptions, ReasoningOptions):
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] = []
    tools: Annotated[Many[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        asks_for_new_turn = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_new_turn:
            raise InvalidRequestError("add_generation_prompt", "cannot go with continue_final_message")
        return Conversation(
            [message.read(f"messages.{index}") for index, message in enumerate(self.messages)],
            self.template_variables(),
            [tool.function.read() for tool in self.tools],
            self.read_choice(),
            "last turn" if self.continue_final_message else "new turn" if self.add_generation_prompt else "none",
        )


class ChatBody(OpenAiBody, Chat):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prompt_logprobs: TopLogprobs | None = None

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        top = self.top_logprobs if self.logprobs else None
        return self.with_budget(self._request([self.conversation()], top, prompt_logprobs=self.prompt_logprobs))

    def _reply_options(self) -> dict[str, Any]:
        own = {"logprobs": self.top_logprobs if self.logprobs else None, "prompt_logprobs": self.prompt_logprobs}
        return super()._reply_options() | own


class TokenizeBody(Body, Chat):
    unsupported: ClassVar[Unsupported] = PROMPT_FIELDS | {"truncate_prompt_tokens": FALSE}

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @classmethod
    def read(cls, raw: bytes) -> tuple[Request, bool]:
        body = cls.parse(raw)
        options: dict[str, Any] = {
            "add_special_tokens": body.add_special_tokens,
            "detail": body.mm_processor_kwargs.detail,
        }
        return Request(body.model, [body._prompt()], **options), body.return_token_strs

    def _prompt(self) -> str | Conversation:
        if (self.prompt is None) != bool(self.messages):
            raise InvalidRequestError("prompt", "give exactly one of prompt and messages")
        if self.prompt is not None:
            if self.tools:
                raise InvalidRequestError("tools", "go only with messages")
            return self.prompt
        if self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise InvalidRequestError("add_special_tokens", "goes only with prompt, as a chat template writes its own")
        return self.conversation()


class DetokenizeBody(Body):
    unsupported: ClassVar[Unsupported] = {"skip_special_tokens": FALSE}

    tokens: Many[StrictInt]

    @classmethod
    def read(cls, raw: bytes) -> tuple[Request, None]:
        body = cls.parse(raw)
        return Request(body.model, [body.tokens]), None
