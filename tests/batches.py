"""Files and commands for the tests of `run-batch`."""

import json
import sys

import typer
from typer.testing import CliRunner

from ekiden.cli import run_batch as module

app = typer.Typer(pretty_exceptions_enable=False)
app.command(cls=module.BatchCommand)(module.run_batch)


def completion(custom_id, **fields):
    body = {"prompt": "Hello", "max_tokens": 2} | fields
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def encode(line):
    return line if isinstance(line, bytes) else (line if isinstance(line, str) else json.dumps(line)).encode()


def write_batch(folder, lines):
    (folder / "in.jsonl").write_bytes(b"".join(encode(line) + b"\n" for line in lines))
    return folder


def _arguments(folder, arguments):
    return list(map(str, ("-i", folder / "in.jsonl", "-o", folder / "out.jsonl", *arguments)))


def command(folder, *arguments):
    return [sys.executable, "-c", "from tests.batches import app; app()", *_arguments(folder, arguments)]


def run_batch(folder, *arguments):
    """Runs the command in this process, on the folder's in.jsonl and out.jsonl. Gives what it printed."""
    ended = CliRunner().invoke(app, _arguments(folder, arguments), catch_exceptions=False)
    assert ended.exit_code == 0, ended.output
    return ended.stderr


def results(folder):
    """The results, in the input's order."""
    return [json.loads(line) for line in sorted((folder / "out.jsonl").read_bytes().splitlines())]
