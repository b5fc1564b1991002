"""Errors whose message is meant for the user."""

from copy import copy
from typing import Any, ClassVar, Self

# Either may quote a request.
_FIELD_LENGTH, _PROBLEM_LENGTH = 256, 2048


class EkidenError(Exception):
    """The base of every error that Ekiden raises on purpose."""

    cause: ClassVar[str] = "failed"  # How the log and the metrics name a request that ends so.

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.args), self.__dict__  # A subclass's arguments are not its message.


def _restore(kind: type[EkidenError], arguments: tuple[Any, ...]) -> EkidenError:
    return kind.__new__(kind, *arguments)


class StartupError(EkidenError):
    """The model, the flags or the machine do not allow a start."""


class InvalidRequestError(EkidenError, ValueError):
    """A request that can never be served. `field` names the part at fault."""

    cause = "invalid"

    def __init__(self, field: str, problem: str) -> None:
        self.field, self.problem = field[:_FIELD_LENGTH], problem[:_PROBLEM_LENGTH]
        super().__init__(f"{self.field}: {self.problem}")

    def renamed(self, field: str) -> Self:
        error = copy(self)
        InvalidRequestError.__init__(error, field, self.problem)
        return error


class UnknownModelError(InvalidRequestError):
    def __init__(self, served: tuple[str, ...]) -> None:
        super().__init__("model", f"this server has only {', '.join(served)}")


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and `max_tokens`, exceed the context. Clients match on this wording, OpenAI's."""

    def __init__(self, field: str, context: int, prompt_tokens: int, max_tokens: int = 0, whole: bool = True) -> None:
        """`max_tokens` is 0 if no answer would fit. Unless the prompt is `whole`, it has even more tokens."""
        self.context, self.prompt_tokens, self.max_tokens = context, prompt_tokens, max_tokens
        at_least = "" if whole else "at least "
        problem = f"This model's maximum context length is {context} tokens. However, "
        if max_tokens:
            problem += (
                f"you requested {at_least}{prompt_tokens + max_tokens} tokens ({prompt_tokens} in the messages, "
                f"{max_tokens} in the completion). Please reduce the length of the messages or completion: "
                f"at most {context - prompt_tokens} fit."
            )
        else:
            problem += (
                f"your messages resulted in {at_least}{prompt_tokens} tokens, so no room is left to generate. "
                "Please reduce the length of the messages."
            )
        super().__init__(field, problem)


class GrammarFailedError(InvalidRequestError):
    def __init__(self) -> None:
        super().__init__(
            "structured_outputs",
            "the grammar has no way on, or none that bad_words and allowed_token_ids leave, or it became too complex "
            "to follow, as with over 2,000 optional keys or many long repeats",
        )


class UnavailableError(EkidenError):
    """No worker can serve the request now."""

    cause = "unavailable"


class OverloadedError(EkidenError):
    """Too many requests are already waiting."""

    cause = "overloaded"


class DeadlineError(EkidenError):
    cause = "deadline"

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the deadline of {seconds:.4g} s has passed")


class StalledError(EkidenError):
    """The client has stopped sending its request, or reading its answer."""

    cause = "stalled"


class InternalError(EkidenError):
    """A valid request that has no answer, and would fail again."""


class NonFiniteError(InternalError):
    cause = "non_finite"

    def __init__(self) -> None:
        super().__init__(
            "the model's logits are NaN or infinite for this request. If it runs in float16, try --dtype bfloat16"
        )


class FatalRequestError(InternalError):
    """Quarantine found that this request kills workers. Sending it again would kill more."""

    cause = "fatal"

    def __init__(self) -> None:
        super().__init__("workers keep dying while they run this request, also when it is the only one under suspicion")
