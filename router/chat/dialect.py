"""What a model's chat template can do, and conversations in the shape that it needs."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from ekiden.core import harmony, xtml
from ekiden.core.chat_template import TemplateRefusedError, utc_today
from ekiden.core.errors import InvalidRequestError
from ekiden.core.images import Kind
from ekiden.core.tokenizer import Tokenizer
from ekiden.router.chat import kimi_tools, rewrites, samples
from ekiden.router.chat.conversation import ROLES, Conversation, Tool, Turn
from ekiden.router.chat.formats import (
    DEFAULT_FORMAT,
    FORMATS,
    GEMMA_THINK_TAGS,
    HARMONY_FORMAT,
    KIMI_FORMAT,
    THINK_TAGS,
    XTML_FORMAT,
    ToolFormat,
)
from ekiden.router.chat.rewrites import Rewrite, Turns, join_texts
from ekiden.router.chat.tracer import Tracer

Message = dict[str, Any]
_SAMPLE_DAY = date(2000, 1, 1)
_OTHER_DAY = timedelta(400)  # It differs in year, month, day and weekday.


class _Draft(NamedTuple):
    """The arguments of the template."""

    messages: list[Message]
    options: dict[str, Any]


class Dialect:
    """Puts all of a conversation into a prompt, whatever the template.

    A conversation is rendered as it is, if that loses nothing. Otherwise it gets the rewrites that samples of each
    kind have shown this template to need. The last resort leaves only alternating user and assistant messages.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self._image_token = "" if tokenizer.image_token_id is None else tokenizer.decode([tokenizer.image_token_id])
        self.think = GEMMA_THINK_TAGS if GEMMA_THINK_TAGS.end in tokenizer.chat_template else THINK_TAGS
        self.reasons = self.think.end in tokenizer.chat_template
        self.lead = self._find_lead() if self.reasons else ""
        template_format, self._arguments_as_text = self._find_format()
        self.format = template_format or DEFAULT_FORMAT
        tags = harmony.TOKENS if self._template.is_harmony else xtml.TOKENS if self._template.is_xtml else ()
        markup = tags or "".join([*self.format.markup, *self.think])
        self.markup_ids = {id_ for text, id_ in tokenizer.added_tokens.items() if text in markup}
        self._rewrites = _rewrites_in_order(self.format)

        # These need no trace: the answer's parser knows only some formats, and a flag has no room for a mark.
        always = set() if template_format else {"tools as text", "calls as text"}
        if self._template.is_harmony:  # A result's header has room only for its function's name.
            always |= {"tool names as text", "merge opening systems"}
        if self._template.is_xtml:  # So has its tag.
            always.add("tool names as text")
        if self.format.is_gemma:  # Its template puts the text after the results, and ends the model's turn there.
            always.add("split text from calls")
        render = partial(self._render_sample, form=self.format, arguments_as_text=self._arguments_as_text)
        if render(samples.FAILED_CALL) == render(samples.ONE_CALL):
            always.add("errors as text")
        needed = self._find_rewrites(always)
        self._last_resort = {*needed, *self._rewrites, "tools as text"}
        self._plans = [always, needed, self._last_resort]
        self.rewrites = ", ".join(sorted(needed))

    def encode(
        self,
        conversation: Conversation,
        max_tokens: int,
        today: date | None = None,
        record: Callable[[str], object] = lambda fact: None,
        on_fallback: Callable[[], object] = lambda: None,
    ) -> list[int]:
        """Return the prompt's ids, with one for each file. If it depends on the date, that is passed to `record`."""
        conversation.check()
        self._check_kinds(conversation)
        conversation, today = replace(conversation, turns=list(self._prepare(conversation.turns))), today or utc_today()
        self._check_size(conversation, max_tokens)
        tracer, variables = self._tracer(conversation), conversation.template_variables
        for plan in self._plans:
            try:
                self._trace(conversation, tracer, plan, today)
                draft = self._draft(conversation, plan)
                ids = self._tokenizer.encode_chat(draft.messages, max_tokens, variables, today, **draft.options)
                for kind, placeholder in self._tokenizer.placeholders.items():
                    _check_rendered(conversation, kind, ids.count(placeholder))
            except TemplateRefusedError:
                if plan is self._last_resort:
                    raise
            else:
                break
        if plan is self._last_resort:
            on_fallback()
        if self._template.reads_date and self._shows_date(draft, variables, today):
            record(f"date {today}")
        return ids

    def _shows_date(self, draft: _Draft, variables: Mapping[str, Any], today: date) -> bool:
        other_day = today + _OTHER_DAY if today < date.max - _OTHER_DAY else today - _OTHER_DAY
        texts = {self._template.render(draft.messages, variables, day, **draft.options) for day in (today, other_day)}
        return len(texts) > 1

    def _prepare(self, turns: Turns) -> Iterator[Turn]:
        """Join each turn's texts, and name a result only if its place does not show which call it answers."""
        shows_ids = "tool_call_id" in self._template.source
        calls: dict[str, tuple[int, str]] = {}
        position = 0
        for turn in turns:
            name = turn.name
            if turn.role != "tool" and (position or not turn.calls):
                calls, position = {}, 0
            for call in turn.calls:
                calls[call.id] = len(calls), call.name
            if turn.role == "tool" and turn.answers in calls:
                index, function = calls[turn.answers]
                if index != position and len(calls) > 1 and not shows_ids:
                    name = f"{name or function} (call {index + 1})"
                name, position = "" if name == function else name, position + 1
            parts = join_texts(turn.parts, "" if self._image_token else "\n")
            yield turn._replace(role="system" if turn.role == "developer" else turn.role, parts=parts, name=name)

    def _check_kinds(self, conversation: Conversation) -> None:
        for source in conversation.images:
            if source.kind not in self._tokenizer.placeholders:
                model = "this model takes images, but" if self._image_token else "this is a text model, and takes"
                raise InvalidRequestError(source.field, f"{model} no {source.kind}s")

    def _check_size(self, conversation: Conversation, max_tokens: int) -> None:
        """Refuse a conversation that is far too long, before anything is rendered."""
        texts = (part for turn in conversation.turns for part in (turn.name, *turn.parts) if isinstance(part, str))
        calls = [call.arguments for turn in conversation.turns for call in turn.calls]
        tools = [tool.describe() for tool in conversation.tools]
        check = partial(self._tokenizer.check_text, max_tokens=max_tokens)
        check("messages", "".join(texts))
        check("messages", json.dumps(calls, ensure_ascii=False))
        check("tools", json.dumps(tools, ensure_ascii=False))
        check("chat_template_kwargs", "".join(map(str, conversation.template_variables.values())))

    def _tracer(self, conversation: Conversation) -> Tracer:
        return Tracer(conversation.turns, conversation.tools, partial(self._tokenizer.special_pattern.sub, "_"))

    def _trace(self, conversation: Conversation, tracer: Tracer, plan: set[str], today: date | None = None) -> str:
        """Render the tracer's copy under this plan. Raises TemplateRefusedError unless every piece is there."""
        draft = self._draft(replace(conversation, turns=tracer.turns, tools=tracer.tools), plan)
        try:
            text = self._template.render(draft.messages, conversation.template_variables, today, **draft.options)
        except TemplateRefusedError as error:
            raise TemplateRefusedError(error.field, tracer.unmark(error.problem)) from None
        if field := tracer.first_loss(text):
            raise TemplateRefusedError(field.partition(".")[0], f"the model's chat template leaves out {field}")
        return text

    def _draft(self, conversation: Conversation, plan: set[str]) -> _Draft:
        turns, tools = conversation.turns, conversation.tools
        if tools and "tools as text" in plan:
            turns, tools = rewrites.describe_tools(turns, tools, self.format), ()
        for name, rewrite in self._rewrites.items():
            if name in plan:
                turns = list(rewrite(turns))
        options: dict[str, Any] = {
            "tools": [tool.describe() for tool in tools] or None,
            "add_generation_prompt": conversation.ending == "new turn",
            "continue_final_message": conversation.ending == "last turn",
        }
        if tools and self.format is KIMI_FORMAT:
            options |= kimi_tools.tool_options(options["tools"], self._template.source)
        if tools and self.format is HARMONY_FORMAT:
            options["tools"] = [_with_defaults_as_text(tool).describe() for tool in tools]
        if self.format is XTML_FORMAT:
            options |= _xtml_options(conversation)
        # Gemma 4's template adds a space to a system message that comes in parts.
        as_parts = (bool(self._image_token) and not self.format.is_gemma) != ("other form of content" in plan)
        return _Draft(_messages(turns, self.format, as_parts, self._arguments_as_text), options)

    def _find_rewrites(self, plan: set[str]) -> set[str]:
        """Add to a plan what the template needs to carry each kind of conversation."""
        for sample, candidates in samples.KINDS + (samples.IMAGE_KINDS if self._image_token else []):
            plans = [plan, *(plan | {name} for name in candidates)]
            plan = next(filter(partial(self._carries, sample), plans), plan)
        return plan

    def _carries(self, sample: Conversation, plan: set[str]) -> bool:
        """Whether the template renders all of the sample under this plan."""
        with suppress(InvalidRequestError):
            text = self._trace(sample, self._tracer(sample), plan)
            _check_rendered(sample, "image", text.count(self._image_token) if self._image_token else 0)
            return True
        return False

    def _find_format(self) -> tuple[ToolFormat | None, bool]:
        """Find the format in which the template writes a call, and whether it wants the arguments as JSON text."""
        if self._template.is_harmony:
            return HARMONY_FORMAT, False
        if self._template.is_xtml:
            return XTML_FORMAT, False
        render = cache(partial(self._render_sample, samples.ONE_CALL))
        _, name, arguments = samples.CALL
        for spaces_count, as_text, form in product((True, False), (False, True), FORMATS.values()):
            wanted = form.first + form.around_arguments(name)[0] + form.write_arguments(arguments)
            text = render(form if form.id_prefix else DEFAULT_FORMAT, as_text)  # Only the call's id depends on it.
            if wanted in text or (not spaces_count and _squeeze(wanted) in _squeeze(text)):
                return form, as_text
        return None, False

    def _find_lead(self) -> str:
        """Find any line break that the model writes between the prompt and its reasoning, as GLM 4.5 does."""
        question, answer = _messages(samples.REASONED, DEFAULT_FORMAT, bool(self._image_token), False)
        with suppress(InvalidRequestError):
            render = partial(self._template.render, today=_SAMPLE_DAY)
            answered = render([question, answer], add_generation_prompt=False)
            if answered.startswith(f"{render([question])}\n{self.think.start}"):
                return "\n"
        return ""

    def _render_sample(self, turns: Turns, form: ToolFormat, arguments_as_text: bool) -> str:
        for as_parts in bool(self._image_token), not self._image_token:
            with suppress(InvalidRequestError):
                messages = _messages(turns, form, as_parts, arguments_as_text)
                return self._template.render(messages, today=_SAMPLE_DAY, tools=[samples.TOOL.describe()])
        return ""


def _check_rendered(conversation: Conversation, kind: Kind, rendered: int) -> None:
    if rendered != (count := sum(source.kind == kind for source in conversation.images)):
        raise TemplateRefusedError("messages", f"the model's chat template made room for {rendered} of {count} {kind}s")


def _rewrites_in_order(tool_format: ToolFormat) -> dict[str, Rewrite]:
    calls_as_text = partial(rewrites.calls_as_text, tool_format)
    return {
        "errors as text": rewrites.errors_as_text,
        **{f"{role} names as text": partial(rewrites.names_as_text, role) for role in ROLES},
        "merge opening systems": rewrites.merge_opening_systems,
        "later systems as user": rewrites.later_systems_as_user,
        "opening systems as user": rewrites.opening_systems_as_user,
        "calls as text": partial(calls_as_text, lambda turn: True),
        "parallel calls as text": partial(calls_as_text, lambda turn: turn.calls[1:]),
        "calls beside text as text": partial(calls_as_text, lambda turn: turn.parts),
        "stray results as user": rewrites.stray_results_as_user,
        "split text from calls": rewrites.split_text_from_calls,
        "split calls": rewrites.split_calls,
        **{f"{role} images to user": partial(rewrites.images_to_user, role) for role in ROLES if role != "user"},
        "open with the user": rewrites.open_with_user,
        "merge repeated roles": rewrites.merge_repeated_roles,
    }


def _xtml_options(conversation: Conversation) -> dict[str, Any]:
    """Kimi K3 is told in its prompt whether it must call a tool, and what JSON it must write."""
    options: dict[str, Any] = {}
    if conversation.tools and conversation.tool_choice.mode != "auto":
        options["tool_choice"] = conversation.tool_choice.mode
    if (structure := conversation.structure) and structure.json_schema is not None:
        options["response_format"] = {"type": "json_schema", "json_schema": {"schema": structure.json_schema}}
    elif structure and structure.json_object:
        options["response_format"] = {"type": "json_object"}
    return options


def _with_defaults_as_text(tool: Tool) -> Tool:
    """gpt-oss's template fails on the default of an `enum` or a `oneOf` that is no string."""
    if not (tool.parameters and isinstance(properties := tool.parameters.get("properties"), dict)):
        return tool
    mended = {
        key: schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
        for key, schema in properties.items()
        if isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if not isinstance(schema.get("default", ""), str)
    }
    return tool.model_copy(update={"parameters": {**tool.parameters, "properties": properties | mended}})


def _messages(turns: Turns, form: ToolFormat, as_parts: bool, arguments_as_text: bool) -> list[Message]:
    """Convert turns to the template's messages. Calls are numbered, so that their random ids change no prompt."""
    messages, count = [], 0
    known: dict[str, Message] = {}
    for turn in turns:
        message: Message = {"role": turn.role, "content": _content(turn, as_parts)}
        if turn.role == "tool":
            message |= known.get(turn.answers, {})
        optional = {"name": turn.name, "reasoning_content": turn.reasoning, "is_error": turn.is_error}
        if form is HARMONY_FORMAT:
            optional["thinking"] = turn.reasoning
        message |= {key: value for key, value in optional.items() if value}
        for call in turn.calls:
            known[call.id], count = {"tool_call_id": form.call_id(call.name, count), "name": call.name}, count + 1
            arguments = json.dumps(call.arguments, ensure_ascii=False) if arguments_as_text else call.arguments
            function = {"name": call.name, "arguments": arguments}
            entry = {"id": known[call.id]["tool_call_id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        messages.append(message)
    return messages


def _content(turn: Turn, as_parts: bool) -> str | list[dict[str, str]]:
    """Return a message's content. Texts that touch are joined, or they could spell a special token between them."""
    parts = join_texts(turn.parts)
    if all(isinstance(part, str) for part in parts) and (not as_parts or (turn.calls and not parts)):
        return "".join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in parts or [""]]


def _squeeze(text: str) -> str:
    return "".join(text.split())
