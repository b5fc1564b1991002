"""Output tokens/s of streams under a JSON schema, as a ratio to that of free ones on the same server."""

import argparse
import asyncio
import secrets
import time
from pathlib import Path
from typing import Any

import uvloop
from servers import ekiden_command, free_port, running

from ekiden.client import AsyncClient

_RUNNER = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "leg": {"type": "integer"},
        "terrain": {"enum": ["flat", "uphill", "downhill"]},
        "notes": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "leg", "terrain", "notes"],
    "additionalProperties": False,
}
# So long that no answer ends early.
SCHEMA = {"type": "array", "items": _RUNNER, "minItems": 1000}


async def tokens_per_second(port: int, streams: int, tokens: int, **options: Any) -> float:
    async with AsyncClient(f"127.0.0.1:{port}") as client:
        prompts = (f"{secrets.token_hex(4)}. The runners of the relay, in JSON:" for _ in range(streams))
        start = time.perf_counter()
        answers = await asyncio.gather(
            *(client.generate(one, max_tokens=tokens, temperature=0.7, **options) for one in prompts)
        )
        return sum(len(answer.token_ids) for (answer,) in answers) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for the log")
    arguments, port = parser.parse_args(), free_port()
    arguments.out.mkdir(parents=True, exist_ok=True)
    kinds: list[dict[str, Any]] = [{"ignore_eos": True}, {"structured_outputs": {"json": SCHEMA}}]
    with running(ekiden_command(arguments.model, "--grpc-port", str(port)), arguments.out / "structured.log"):
        uvloop.run(tokens_per_second(port, 2, 4, **kinds[1]))  # The first grammar loads the tokenizer.
        for _ in range(3):
            free, held = (
                uvloop.run(tokens_per_second(port, arguments.streams, arguments.tokens, **own)) for own in kinds
            )
            print(f"free {free:,.0f}, under the schema {held:,.0f} ({held / free:.2f}x)", flush=True)


if __name__ == "__main__":
    main()
