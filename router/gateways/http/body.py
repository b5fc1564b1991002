"""What the bodies of all requests share."""

import dataclasses
from itertools import count
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError

from ekiden.core.constraints import JsonObject
from ekiden.core.errors import InvalidRequestError
from ekiden.core.request import first_problem
from ekiden.core.sampling import SamplingParams
from ekiden.core.unsupported import Unsupported
from ekiden.router.gateways.http.fields import Fields, Many, Text, UnlessEmpty, agreed
from ekiden.router.gateways.http.json_body import parse_json
from ekiden.router.gateways.http.output_format import PLAIN_TEXT, OutputFormat
from ekiden.router.gateways.http.reply import ReplyOptions
from ekiden.router.gateways.http.unsupported_fields import GENERATION_FIELDS
from ekiden.router.inputs.processor_options import ProcessorOptions
from ekiden.router.request import LONGEST_DEADLINE, Prompt, Request

SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {"logprobs", "prompt_logprobs"}
# Other names for the fields of `SamplingParams`, and for the keys of its `structured_outputs`.
_SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
}
# These contradict no other name.
_NEUTRAL: dict[str, tuple[object, ...]] = {"min_tokens": (0,), "stop": ("", []), "include_stop_str_in_output": (False,)}
_STRUCTURE_SYNONYMS = {
    "ebnf": "grammar",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_json": "json",
    "guided_regex": "regex",
    "json_schema": "json",
    "regex": "regex",
}


class Body(Fields):
    model: Annotated[str, Field(max_length=4096)] = ""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        if not isinstance(fields := parse_json(raw), dict):
            raise InvalidRequestError("body", "must be a JSON object")
        try:
            return cls.model_validate(fields, context=count())
        except ValidationError as error:
            raise first_problem(error) from None


class GenerationBody(Body):
    """The fields of any request to generate.

    Every API also takes the fields of `SamplingParams`, which the router checks.
    """

    unsupported: ClassVar[Unsupported] = GENERATION_FIELDS

    stream: bool = False
    return_token_ids: bool = False
    cache_salt: UnlessEmpty[Text] = None
    extra_key: UnlessEmpty[Text] = None  # SGLang's name for it.
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    deadline_seconds: Annotated[float, Field(gt=0, le=LONGEST_DEADLINE)] | None = None

    max_completion_tokens: int | None = None
    max_new_tokens: int | None = None
    max_output_tokens: int | None = None
    min_new_tokens: int | None = None
    no_stop_trim: bool | None = None
    sampling_seed: int | None = None
    stop_sequences: UnlessEmpty[Many[str]] = None

    response_format: OutputFormat = PLAIN_TEXT
    ebnf: UnlessEmpty[str] = None
    guided_choice: UnlessEmpty[Many[str]] = None
    guided_grammar: UnlessEmpty[str] = None
    guided_json: UnlessEmpty[JsonObject] = None
    guided_regex: UnlessEmpty[str] = None
    json_schema: UnlessEmpty[JsonObject] = None
    regex: UnlessEmpty[str] = None

    @classmethod
    def read(cls, raw: bytes) -> tuple[Request, ReplyOptions]:
        body = cls.parse(raw)
        return body.request(), ReplyOptions(body.stream, body.return_token_ids, **body._reply_options())

    def request(self) -> Request:
        raise NotImplementedError

    def _model_name(self) -> str:
        """Return the name that must be the served model's, or "" if any model will do."""
        return self.model

    def _reply_options(self) -> dict[str, Any]:
        return {}

    def _output_formats(self) -> dict[str, OutputFormat]:
        """Return the output formats, by their places in this body."""
        return {"response_format": self.response_format}

    def _request(self, prompts: list[Prompt], logprobs: int | None = None, **more: Any) -> Request:
        settings = {name: agreed(by_place) for name, by_place in self._sampling_by_place().items()}
        sampling = {name: value for name, (_, value) in settings.items() if value is not None}
        places = {name: place for name, (place, _) in settings.items() if place not in ("", name)}
        salt_place, salt = agreed({"cache_salt": self.cache_salt, "extra_key": self.extra_key})
        return Request(
            self._model_name(),
            prompts,
            sampling | {"logprobs": logprobs},
            salt or "",
            places | {"cache_salt": salt_place},
            self.priority,
            self.deadline_seconds,
            detail=self.mm_processor_kwargs.detail,
            **more,
        )

    def _sampling_by_place(self) -> dict[str, dict[str, Any]]:
        """For each field of `SamplingParams`, what the body has under each of its names."""
        settings = {name: {name: (self.model_extra or {}).get(name)} for name in sorted(SAMPLING_FIELDS)}
        for synonym, name in _SYNONYMS.items():
            settings[name][synonym] = getattr(self, synonym)
        for name, defaults in _NEUTRAL.items():
            settings[name] = {place: value for place, value in settings[name].items() if value not in defaults}
        structures = settings["structured_outputs"]
        for synonym, key in _STRUCTURE_SYNONYMS.items():
            if (value := getattr(self, synonym)) is not None:
                structures[synonym] = {key: value}
        structures |= {place: form.structure(place) for place, form in self._output_formats().items()}
        return settings

    def _check_one_choice(self) -> None:
        if (self.model_extra or {}).get("n", 1) != 1:
            raise InvalidRequestError("n", "must be 1, as this API has no room for more")
