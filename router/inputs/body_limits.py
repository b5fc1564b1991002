"""How large a body may be. Only files may make it very large, as parsed text takes some 25 times its size."""

from ekiden.core.errors import InvalidRequestError
from ekiden.router.chat.conversation import Conversation
from ekiden.router.inputs.preparer import Extra, Read
from ekiden.router.request import Request

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_FILES = 384 * 2**20  # A request's 256 MiB of files in base64, and its text.
MAX_BYTES_BESIDE_FILES = 32 * 2**20


class TooLargeError(InvalidRequestError):
    def __init__(self, limit: int, what: str = "") -> None:
        super().__init__("body", f"must be at most {limit} bytes{what}")


def check_beside_files(size: int) -> None:
    if size > MAX_BYTES_BESIDE_FILES:
        raise TooLargeError(MAX_BYTES_BESIDE_FILES, ", apart from files of a size that is allowed")


def read_within_limit(read: Read[Extra], raw: bytes) -> tuple[Request, Extra]:
    """Read a body, and refuse it if too much is not files. Before parsing, a gateway knows only what looks like one."""
    size = len(raw)
    request, extra = read(raw)
    sources = (source for prompt in request.prompts if isinstance(prompt, Conversation) for source in prompt.images)
    check_beside_files(size - sum(len(source.content) for source in sources))
    return request, extra


def free(raw: bytes) -> None:
    """Free a large body that has been parsed, although its callers still refer to it."""
    if isinstance(raw, bytearray):
        raw.clear()
