"""Plants a leak of each kind in the processes that a chaos run measures, if this folder is on the PYTHONPATH."""

import logging
import mmap
import socket
import sys
import threading

leaked = []


def before(owner, name, leak):
    function = getattr(owner, name)

    def leaking(*arguments, **options):
        leak(*arguments)
        return function(*arguments, **options)

    setattr(owner, name, leaking)


def on_pairing(leak):
    before(logging.Logger, "handle", lambda _, record: record.getMessage().startswith("paired with") and leak())


def plant_in_router():
    """For each request, 24 KiB from malloc and 40 of Python's small objects."""
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

    def leak(_, url):
        if url.endswith(b"/completions"):
            leaked.extend([bytes(24 * 2**10), *(object() for _ in range(40))])

    before(HttpToolsProtocol, "on_url", leak)


def plant_in_prefill():
    """A thread for each pairing."""
    on_pairing(lambda: threading.Thread(target=threading.Event().wait, daemon=True).start())


def plant_in_decode():
    """A socket for each pairing."""
    on_pairing(lambda: leaked.append(socket.socket()))


def plant_in_encoder():
    """For each image, 256 KiB that malloc knows nothing of."""
    from PIL import Image

    def leak(*_):
        leaked.append(pages := mmap.mmap(-1, 2**18))
        pages.write(bytes(len(pages)))

    before(Image, "open", leak)


match sys.orig_argv:
    case [_, "-m", "tests.chaos.probe", _, role, *_]:
        globals()[f"plant_in_{role}"]()
