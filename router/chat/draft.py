"""A tool call while the model writes it, and the pieces in which it is sent."""

import secrets
from typing import Literal, NamedTuple

# Until its arguments are this long, a call is held back, so that one that is malformed can still be content.
HELD_CHARACTERS = 64
CallStatus = Literal["in_progress", "completed", "incomplete"]


class CallPiece(NamedTuple):
    """The next piece of a call in an answer, or all of it."""

    position: int  # Among the calls of its choice.
    id: str
    name: str
    arguments: str  # JSON, or only the start of it if the call ends as "incomplete".
    is_first: bool
    status: CallStatus


class CallDraft:
    """Collects a call's arguments as JSON.

    What may be sent always stops inside or before a value. So the arguments of a call that breaks off are never valid
    JSON, and a lenient parser never finds a value that was cut short.
    """

    def __init__(self, position: int = 0) -> None:
        self.position, self.id, self.name = position, "", ""
        self.status: CallStatus = "in_progress"
        self.resume_at = 0  # The place in the model's text up to which it has been released.
        self.is_doubtful = False  # Whether a value seems to hold a call's start or end. Then it releases no more.
        self._written: list[str] = []
        self._released = self._released_length = self._sent = 0  # The first and last count those pieces.

    @property
    def arguments(self) -> str:
        return "".join(self._written)

    @property
    def is_committed(self) -> bool:
        """Whether it will be returned, however it goes on."""
        return self._released_length >= HELD_CHARACTERS

    def write(self, json: str) -> None:
        self._written.append(json)

    def release(self, at: int) -> None:
        """Allow all that is written to be sent. It stands for the model's text up to `at`."""
        if self.name and not self.is_doubtful:
            self._released_length += sum(map(len, self._written[self._released :]))
            self._released, self.resume_at = len(self._written), at

    def end(self, status: CallStatus) -> None:
        self.status = status
        if status == "incomplete":
            del self._written[self._released :]
        self._released = len(self._written)

    def take_piece(self) -> CallPiece | None:
        """Return what can be sent, and has not been."""
        if self.status == "in_progress" and not (self.is_committed and self._sent < self._released):
            return None
        is_first, self.id = not self.id, self.id or f"call_{secrets.token_hex(12)}"
        text, self._sent = "".join(self._written[self._sent : self._released]), self._released
        return CallPiece(self.position, self.id, self.name, text, is_first, self.status)

    def whole(self) -> CallPiece:
        return CallPiece(self.position, self.id, self.name, self.arguments, True, self.status)
