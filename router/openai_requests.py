"""The bodies of OpenAI's completion and chat requests."""

import dataclasses
import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)

from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import first_problem
from ekiden.core.sampling import MAX_CHOICES, MAX_LOGPROBS, SamplingParams
from ekiden.router.image_files import ImageSource
from ekiden.router.prompts import Conversation, Prompt
from ekiden.router.router import Request

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_LONGEST_DEADLINE = 7 * 24 * 3600
_MAX_MESSAGES = 4096
_MAX_PARTS = 16384
# Parsing holds up every stream, and arrays and objects cost the most.
_MAX_BRACKETS = 2**19
# Fields that would change the answer and are not honoured, with the values that ask for nothing.
_NOT_SUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "echo": (False,),
    "functions": ([],),
    "logit_bias": ({},),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


class _Fields(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(_Fields):
    include_usage: bool = False


class Body(_Fields):
    model: Annotated[str, Field(max_length=4096)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: Annotated[str, Field(min_length=0)] = ""
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    deadline_seconds: Annotated[float, Field(gt=0, le=_LONGEST_DEADLINE)] | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        if raw.count(b"[") + raw.count(b"{") > _MAX_BRACKETS:
            raise InvalidRequestError("body", f"must have at most {_MAX_BRACKETS} opening brackets and braces")
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError("body", f"is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequestError("body", "must be a JSON object")
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise first_problem(error) from None
        for name, value in (body.model_extra or {}).items():
            if name in _NOT_SUPPORTED and value not in _NOT_SUPPORTED[name]:
                raise InvalidRequestError(name, "is not supported")
        return body

    def _request(self, prompts: list[Prompt], **sampling: Any) -> Request:
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _SAMPLING_FIELDS}
        return Request(
            self.model,
            prompts,
            given | sampling,
            self.cache_salt,
            priority=self.priority,
            deadline=self.deadline_seconds,
        )


class CompletionBody(Body):
    prompt: Any
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_not_zero(cls, value: object) -> object:
        return None if value is False else value

    def request(self) -> Request:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts[: MAX_CHOICES + 1])):
            raise InvalidRequestError("prompt", "must be text, a list of token ids, or a list of either")
        return self._request(prompts, logprobs=self.logprobs)


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class ImageUrl(_Fields):
    url: str


def _as_image_url(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class Part(_Fields):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_image_url)] = None

    def read(self, place: str) -> str | ImageSource:
        if self.type == "text" and self.text is not None:
            return self.text
        if self.type == "image_url" and self.image_url:
            return ImageSource(f"{place}.image_url", self.image_url.url)
        raise InvalidRequestError(f"{place}.{self.type}", "Field required")


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Fields):
    role: str
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)] = []
    tool_calls: Annotated[list[Any], Field(max_length=0)] = []


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)]
    max_tokens: Any = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    chat_template_kwargs: Annotated[dict[str, StrictBool | int | float | str], Field(max_length=32)] = {}

    @field_validator("messages", mode="before")
    @classmethod
    def _count_parts_first(cls, messages: object) -> object:
        contents = (
            (one.get("content") for one in messages if isinstance(one, dict)) if isinstance(messages, list) else ()
        )
        if sum(len(content) for content in contents if isinstance(content, list)) > _MAX_PARTS:
            raise ValueError(f"they must have at most {_MAX_PARTS} parts in all")
        return messages

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        messages = [
            (message.role, [part.read(f"messages.{index}.content.{at}") for at, part in enumerate(message.content)])
            for index, message in enumerate(self.messages)
        ]
        request = self._request(
            [Conversation(messages, self.chat_template_kwargs)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return (
            dataclasses.replace(request, max_tokens_field="max_completion_tokens")
            if self.max_completion_tokens
            else request
        )
