"""Refuses the fields that other servers honour and Ekiden does not."""

import json
from collections.abc import Container, Mapping

from ekiden.core.errors import InvalidRequestError

# Each field that would change the answer, with the values beside null that ask for nothing.
Unsupported = dict[str, tuple[object, ...]]
NULL: tuple[object, ...] = ()
FALSE: tuple[object, ...] = (False,)
EMPTY: tuple[object, ...] = (False, "", [], {})


def refuse_unsupported(fields: Mapping[str, object], table: Unsupported, honoured: Container[str] = ()) -> None:
    """Raise for the first field of `table` that asks for something."""
    for name, neutral in table.items():
        if (value := fields.get(name)) is not None and value not in neutral and name not in honoured:
            allowed = f", except as {json.dumps(neutral[0])}" if neutral and neutral[0] else ""
            raise InvalidRequestError(name, f"is not supported{allowed}")
