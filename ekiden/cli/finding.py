"""A line of `ekiden doctor`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    subject: str
    state: Literal["ok", "note", "warning", "failed"]
    found: str
    remedy: str = ""
