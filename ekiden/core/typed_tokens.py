"""Keeps the special tokens that a user types apart from those that a chat template writes."""

import re
from collections.abc import Collection, Mapping
from typing import Any


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class TypedTokens:
    """Puts a mark inside each typed token, which hides it from the `pattern`."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern, self._longest = any_of(tokens), max(map(len, tokens), default=0)
        self._initials = any_of({token[0] for token in tokens})
        self._beginnings = {token[:end] for token in tokens for end in range(1, len(token))}

    def hide(self, value: Any, mark: str) -> Any:
        """Return a copy of JSON-like data with the mark in its texts."""
        if isinstance(value, str):
            return self._hide_last(self.pattern.sub(lambda found: found[0][0] + mark + found[0][1:], value), mark)
        if isinstance(value, list):
            return [self.hide(item, mark) for item in value]
        if isinstance(value, Mapping):
            return {self.hide(key, mark): self.hide(item, mark) for key, item in value.items()}
        return value

    def _hide_last(self, text: str, mark: str) -> str:
        """Mark a token's beginning at the end of a text. Templates trim texts and join them, as Gemma 4's does."""
        end = len(text.rstrip())
        starts = self._initials.finditer(text, max(0, end - self._longest), end)
        for at in reversed([found.end() for found in starts if text[found.start() : end] in self._beginnings]):
            text = text[:at] + mark + text[at:]
        return text
