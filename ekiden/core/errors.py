"""Errors whose message is meant for the user."""


class EkidenError(Exception):
    """The base of every error that Ekiden raises on purpose."""


class StartupError(EkidenError):
    """The model, the flags or the machine do not allow a start."""


class InvalidRequestError(EkidenError, ValueError):
    """A request that can never be served. `field` names the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class GrammarFailedError(InvalidRequestError):
    def __init__(self) -> None:
        super().__init__("structured_outputs", "the grammar became too complex to follow, or allowed no token")


class UnavailableError(EkidenError):
    """No worker can serve the request now."""


class OverloadedError(EkidenError):
    """Too many requests are already waiting."""


class DeadlineError(EkidenError):
    """The request's deadline has passed."""


class InternalError(EkidenError):
    """A valid request that has no answer, and would fail again."""


class NonFiniteError(InternalError):
    def __init__(self) -> None:
        super().__init__(
            "the model's logits are NaN or infinite for this request. If it runs in float16, try --dtype bfloat16"
        )


class FatalRequestError(InternalError):
    """Quarantine found that this request kills workers. Sending it again would kill more."""

    def __init__(self) -> None:
        super().__init__("workers keep dying while they run this request, also when it is the only one under suspicion")
