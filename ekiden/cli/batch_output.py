"""Appends a batch's results to its output, which is also the only record of how far the batch has come."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import orjson

from ekiden.cli.batch_input import ID_PREFIX, BatchInput, Line
from ekiden.core.errors import EkidenError

MAX_REPLY_BYTES = 2**28
_MAX_RESULT_BYTES = 2 * MAX_REPLY_BYTES
_RESULT_START = b'{"id":"' + ID_PREFIX.encode()
_RESULT_ID = re.compile(ID_PREFIX + r"([0-9]{9,18})_[0-9a-f]{16}")
_MESSAGE_LENGTH = 2048

Json = dict[str, Any]


class BatchOutput:
    """The results of one input, those of earlier runs included."""

    def __init__(self, path: Path, file: FileIO, batch: BatchInput) -> None:
        self.path, self._file, self._batch = path, file, batch
        self.done = bytearray(batch.last_line + 1)  # By line number.
        self.num_done = self.num_failed = 0
        self.first_failure = ""
        self.model: str | None = None  # The one that gave these results.
        self._write_error: EkidenError | None = None

    def resume(self) -> None:
        """Take in the results of earlier runs. The file is changed only once all of it is known to be this batch's."""
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            text = b"\n"
            for position, text in enumerate(iter(lambda: reader.readline(_MAX_RESULT_BYTES), b""), 1):
                try:
                    result = orjson.loads(text)
                except orjson.JSONDecodeError:
                    if text.isspace():
                        continue
                    if _is_torn(text) and not reader.peek(1):
                        self._file.truncate(reader.tell() - len(text))
                        return
                    result = None
                self._count(self._find_line(result, position), result)
        if not text.endswith(b"\n"):
            self._append(b"\n")

    def write_reply(
        self, line: Line, status: int, request_id: str, body: bytes, failure: tuple[str, str] | None
    ) -> None:
        """Write a router's reply. `body` is valid JSON, and `failure` the code and message of an error."""
        one_line = orjson.Fragment(body.translate(None, b"\r\n"))
        response = {"status_code": status, "request_id": request_id, "body": one_line}
        self._write(line, response, _error(line, *failure) if failure else None)

    def write_error(self, line: Line, code: str, problem: str) -> None:
        self._write(line, None, _error(line, code, problem))

    def _write(self, line: Line, response: Json | None, error: Json | None) -> None:
        result_id = self._batch.result_id(line.number)
        result = {"id": result_id, "custom_id": line.content.custom_id, "response": response, "error": error}
        self._append(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
        self._count(line.number, result)

    def _append(self, text: bytes) -> None:
        if self._write_error:  # Only the last line may be torn.
            raise self._write_error
        try:
            while text:
                text = text[self._file.write(text) :]
        except OSError as error:
            self._write_error = _cannot_write(self.path, error)
            raise self._write_error from None

    def _find_line(self, result: Any, position: int) -> int:
        """Return the number of the input's line that a result answers."""
        place = f"line {position} of {self.path}"
        if not (isinstance(result, dict) and (match := _RESULT_ID.fullmatch(str(result.get("id"))))):
            raise EkidenError(f"{place} is not a result of run-batch, so the file is left as it is. Give another -o")
        number = int(match[1])
        if number > self._batch.last_line or result["id"] != self._batch.result_id(number):
            raise EkidenError(
                f"{place} answers another request than line {number} of {self._batch.path}: the input was edited, or "
                "is another one. Give another -o, or delete the results of the lines that have changed"
            )
        return number

    def _count(self, number: int, result: Any) -> None:
        if self.done[number]:
            return
        self.done[number] = True
        self.num_done += 1
        match result:
            case {"error": {"message": str(message)}}:
                self.num_failed += 1
                self.first_failure = self.first_failure or message
            case {"response": {"body": {"model": str(model)}}}:
                self.model = model


@contextmanager
def open_output(path: Path, batch: BatchInput) -> Iterator[BatchOutput]:
    """Open and lock an output, and read what it holds. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise EkidenError(f"{path} is not a regular file, which the output must be for a batch to resume")
            if path.exists() and path.samefile(batch.path):
                raise EkidenError(f"{path} is the input. Give another -o")
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            output = BatchOutput(path, file, batch)
            output.resume()
        except BlockingIOError:
            raise EkidenError(f"another run-batch is writing to {path}") from None
        except OSError as error:
            raise _cannot_write(path, error) from None
        yield output
        try:
            os.fsync(file)  # A network's disk may report only now that it is full.
        except OSError as error:
            raise _cannot_write(path, error) from None


def _is_torn(text: bytes) -> bool:
    """Say whether this is the start of a result. After a power cut, zeros may stand for its rest."""
    start = text.rstrip(b"\0")[: len(_RESULT_START)]
    return not text.endswith(b"\n") and bool(start) and _RESULT_START.startswith(start)


def _error(line: Line, code: str, problem: str) -> Json:
    return {"code": code, "message": f"line {line.number}: {problem[:_MESSAGE_LENGTH]}"}


def _cannot_write(path: Path, error: OSError) -> EkidenError:
    return EkidenError(f"cannot write to {path}: {error.strerror}")
