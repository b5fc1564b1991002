"""Clients that are hard on a router."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

# Each token of it is 1.5 KB of JSON, so buffers soon fill.
WORDY = {
    "messages": [{"role": "user", "content": "a"}], "stream": True, "logprobs": True, "top_logprobs": 20,
    "ignore_eos": True, "return_token_ids": True, "seed": 0,
}  # fmt: skip
SLOW_REGEX = r"(?i:[\x00-\x{10ffff}]){0}" * 20_000  # Each repeat folds the case of all of Unicode.


def wide_schema(keys, required):
    properties = {f"key{index}": {"type": "integer"} for index in range(keys)}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


@asynccontextmanager
async def connected(port, sending=b""):
    """A socket with a small buffer, from which nothing is read but by `read_to_end`."""
    loop = asyncio.get_running_loop()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        connection.setblocking(False)
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, sending)
        yield connection


def posted(port, body, route="/v1/chat/completions"):
    """With HTTP/1.0's head, the connection ends with the reply."""
    content = json.dumps(body).encode()
    return connected(port, f"POST {route} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content)


async def read_to_end(connection, pause=0.0):
    pieces = []
    try:
        while piece := await asyncio.get_running_loop().sock_recv(connection, 2**14):
            pieces.append(piece)
            await asyncio.sleep(pause)
    except ConnectionResetError:
        pass
    return b"".join(pieces)


def events(reply):
    """The data of each event of a chunked stream."""
    body, chunks = reply.partition(b"\r\n\r\n")[2], []
    start = 0
    while size := int(body[start : (end := body.index(b"\r\n", start))], 16):
        chunks.append(body[end + 2 : end + 2 + size])
        start = end + size + 4
    whole = b"".join(chunks).decode().split("\n\n")[:-1]
    return [event.removeprefix("data: ") for event in whole if not event.startswith(":")]


def choices(reply):
    """Each choice's tokens and logprobs in a stream that has ended well."""
    *chunks, done = events(reply)
    assert done == "[DONE]"
    found = {}
    for (choice,) in (json.loads(chunk)["choices"] for chunk in chunks):
        tokens, logprobs = found.setdefault(choice["index"], ([], []))
        tokens += choice["token_ids"]
        logprobs += choice["logprobs"]["content"]
    return found
