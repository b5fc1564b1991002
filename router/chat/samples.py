"""Small conversations that show what a chat template can carry."""

from typing import Any

from ekiden.router.chat.conversation import ROLES, Conversation, Tool, ToolCall, Turn
from ekiden.router.inputs.image_files import ImageSource

TOOL = Tool(name="sample", description="a", parameters={"type": "object", "properties": {"key": {"type": "string"}}})
CALL = ToolCall("", "sample", {"key": "value"})
_SYSTEM, _USER, _ANSWER, _RESULT = (Turn(role, ["a"]) for role in ROLES)
_CALLING = Turn("assistant", [], calls=[CALL])
REASONED = [_USER, _ANSWER._replace(reasoning="a")]
ONE_CALL = [_USER, _CALLING, _RESULT]
FAILED_CALL = [_USER, _CALLING, _RESULT._replace(is_error=True)]


def _with_calls(calling: Turn = _CALLING, result: Turn = _RESULT) -> Conversation:
    """Two rounds of calls, as some templates treat the first apart."""
    return Conversation([_USER, calling, *[result] * len(calling.calls), _ANSWER] * 2 + [_USER], tools=[TOOL])


def _for_each_role(**fields: Any) -> dict[str, Conversation]:
    """Conversations in which that role's turn has these fields."""
    return {
        "system": Conversation([_SYSTEM._replace(**fields), _USER]),
        "user": Conversation([_USER._replace(**fields)]),
        "assistant": Conversation([_USER, _ANSWER._replace(**fields), _USER]),
        "tool": _with_calls(result=_RESULT._replace(**fields)),
    }


# Each kind of conversation, with the rewrites to try if it is not carried. A kind may build on those before it.
KINDS = [
    (Conversation([_USER, _ANSWER, _USER]), ["other form of content"]),
    (Conversation([_USER, _USER, _ANSWER, _ANSWER, _USER]), ["merge repeated roles"]),
    (Conversation([_ANSWER, _USER]), ["open with the user"]),
    (Conversation([_SYSTEM, _USER]), ["other form of content", "opening systems as user"]),
    (Conversation([_SYSTEM, _SYSTEM, _USER]), ["merge opening systems"]),
    (Conversation([_SYSTEM]), ["open with the user"]),
    (Conversation([_SYSTEM, _USER, _ANSWER, _SYSTEM, _USER, _SYSTEM]), ["later systems as user"]),
    (Conversation([_USER], tools=[TOOL]), ["tools as text"]),
    (_with_calls(), ["other form of content", "calls as text"]),
    (_with_calls(_CALLING._replace(calls=[CALL] * 2)), ["split calls", "parallel calls as text"]),
    (_with_calls(_CALLING._replace(parts=["a"])), ["split text from calls", "calls beside text as text"]),
    (Conversation([_USER, _RESULT, _ANSWER, _RESULT]), ["stray results as user"]),
    (Conversation([_USER, _ANSWER, _RESULT._replace(name="a")]), ["tool names as text"]),
    *((sample, [f"{role} names as text"]) for role, sample in _for_each_role(name="a").items()),
]
IMAGE_KINDS = [
    (sample, [f"{role} images to user"]) for role, sample in _for_each_role(parts=["a", ImageSource("", b"")]).items()
]
