"""`run-batch` with bad lines, damaged outputs, and a scripted router that fails in ways a shared cluster must not."""

import json
import os
import pty
import resource
import signal
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ekiden import EkidenError
from ekiden.cli import batch_input, batch_progress, batch_runner
from tests.batches import command, completion, encode, results, run_batch, write_batch
from tests.servers import wait_for


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.thawed.wait()
        self.reply(200, {"data": [{"id": self.server.model}], "workers": [{"role": "decode"}]})

    def do_POST(self):
        router, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with router.lock:
            router.requests.append((self.path, body))
            router.running += (admitted := router.running < router.capacity)
            router.most_running = max(router.most_running, router.running)
        if not admitted:
            self.reply(429, {})
            return
        status = router.script(body)
        with router.lock:
            router.running -= 1
        if status:  # Or else the connection just closes.
            self.reply(status, {"model": router.model, "text": body["prompt"]})

    def reply(self, status, body):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status = 401
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body, indent=1).encode())

    def log_message(self, *_):
        """Keeps the command's standard error to itself."""


class ScriptedRouter(ThreadingHTTPServer):
    request_queue_size = 256
    model, key, capacity, running, most_running = "model", None, 256, 0, 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.flags = "--url", f"http://127.0.0.1:{self.server_port}"
        self.lock, self.thawed, self.requests = threading.Lock(), threading.Event(), []
        self.script = lambda body: 200
        self.thawed.set()

    def prompts(self):
        return sorted(body["prompt"] for _, body in self.requests)


@pytest.fixture
def router(monkeypatch):
    monkeypatch.setattr(batch_runner, "_TICK_SECONDS", 0.05)
    with ScriptedRouter() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.thawed.set()
        server.shutdown()


def named(names):
    return [completion(name, prompt=name) for name in names]


def answered(folder):
    assert not any(result["error"] for result in results(folder))
    return "".join(result["response"]["body"]["text"] for result in results(folder))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (json.dumps(completion("a")).encode("utf-16"), "Save the file as UTF-8"),
        (json.dumps(named("ab"), indent=2).encode(), "it is not JSON"),
    ],
)
def test_a_file_in_another_form_is_refused_before_any_result(router, tmp_path, content, problem):
    write_batch(tmp_path, [content])
    with pytest.raises(EkidenError, match=f"no line of .* Line 1: .*{problem}"):
        run_batch(tmp_path, *router.flags)
    write_batch(tmp_path, named("a"))
    run_batch(tmp_path, *router.flags)
    assert answered(tmp_path) == "a"


def test_a_bad_line_gets_one_error_and_stops_nothing(router, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_input, "MAX_LINE_BYTES", 2**18)
    bad = [
        ("{", None, "invalid_json_line"),
        ("{", None, "invalid_json_line"),
        ("[]", None, "invalid_json_line"),
        ("[" * 2**17, None, "invalid_json_line"),
        (encode(completion("x")).replace(b"Hello", b"caf\xe9"), None, "invalid_json_line"),
        (completion("x", prompt="x" * 2**20), None, "line_too_long"),
        ({"method": "POST"}, None, "invalid_custom_id"),
        *((completion(custom_id), None, "invalid_custom_id") for custom_id in (7, "", ["a"], "\ud800")),
        (completion("a"), "a", "duplicate_custom_id"),
        (completion("get") | {"method": "GET"}, "get", "invalid_method"),
        *(
            (completion("url") | {"url": url}, "url", "invalid_url")
            for url in ("/tokenize", "/v1/completions/../../tokenize", f"{router.flags[1]}/v1/completions", [], None)
        ),
        (completion("body") | {"body": "text"}, "body", "invalid_body"),
    ]
    write_batch(tmp_path, [*named("a"), *(line for line, _, _ in bad), *named("b")])
    for _ in range(2):
        said = run_batch(tmp_path, *router.flags)
        assert f"2 succeeded, {len(bad)} failed\nThe first failure is line 2: it is not JSON" in said
        first, *failed, last = results(tmp_path)
        assert (first["error"], last["error"]) == (None, None)
        assert [(result["custom_id"], result["error"]["code"]) for result in failed] == [case[1:] for case in bad]
        for number, result in enumerate(failed, 2):
            assert result["error"]["message"].startswith(f"line {number}: ")
            assert result["response"] is None
    assert router.prompts() == ["a", "b"]


def test_a_body_reaches_the_router_as_it_is_but_for_stream(router, tmp_path):
    line = completion("a", seed=2**70, user="\ud800 é", stream=True)
    run_batch(write_batch(tmp_path, [line]), *router.flags)
    del line["body"]["stream"]
    assert router.requests == [("/v1/completions", line["body"])]


def test_blank_lines_a_bom_and_crlf_are_fine_even_between_runs(router, tmp_path):
    a, b = map(encode, named("ab"))
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + a + b"\r\n\r\n \t\r\n" + b)
    assert "2 succeeded, 0 failed" in run_batch(tmp_path, *router.flags)
    run_batch(write_batch(tmp_path, [a, "", "", b, "", *named("c")]), *router.flags)
    assert (answered(tmp_path), router.prompts()) == ("abc", ["a", "b", "c"])


@pytest.mark.parametrize("lines", [[], ["{", "{}"]])
def test_no_cluster_starts_if_no_line_needs_one(tmp_path, lines):
    assert f"0 succeeded, {len(lines)} failed" in run_batch(write_batch(tmp_path, lines), tmp_path / "no-model")
    assert len(results(tmp_path)) == len(lines)


@pytest.mark.parametrize(("kept", "zeros", "is_lost"), [(1, 0, True), (60, 0, True), (9, 99, True), (-1, 0, False)])
def test_a_torn_last_line_is_mended(router, tmp_path, kept, zeros, is_lost):
    run_batch(write_batch(tmp_path, named("abc")), *router.flags, "--concurrency", 1)
    a, b, _ = (output := tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(a + b[:kept] + bytes(zeros))
    router.requests.clear()
    run_batch(tmp_path, *router.flags)
    assert (answered(tmp_path), router.prompts()) == ("abc", ["b", "c"] if is_lost else ["c"])


@pytest.mark.parametrize(
    "edited",
    [named("ba"), named("a"), [*named("a"), completion("b", prompt="other")], named("xy")],
    ids=["reordered", "shorter", "edited", "another"],
)
def test_the_output_of_another_input_is_left_as_it_is(router, tmp_path, edited):
    run_batch(write_batch(tmp_path, named("ab")), *router.flags)
    (output := tmp_path / "out.jsonl").write_bytes(before := output.read_bytes() + b'{"id":"batch')
    with pytest.raises(EkidenError, match="the input was edited, or is another one"):
        run_batch(write_batch(tmp_path, edited), *router.flags)
    assert output.read_bytes() == before


def test_a_line_whose_result_is_deleted_may_be_edited_but_not_into_a_duplicate(router, tmp_path):
    run_batch(write_batch(tmp_path, ["{", *named("b")]), *router.flags)
    (tmp_path / "out.jsonl").write_text(json.dumps(results(tmp_path)[1]) + "\r\n\r\n")
    with pytest.raises(EkidenError, match="another request than line 2"):
        run_batch(write_batch(tmp_path, named("bb")), *router.flags)
    assert "2 succeeded, 0 failed" in run_batch(write_batch(tmp_path, named("ab")), *router.flags)
    assert router.prompts() == ["a", "b"]


@pytest.mark.parametrize(
    "content", [b"notes", b"notes\n", b"\0\0", b"{\n", b"[1]\n", b'{"id":"batch_req_1","custom_id":"a","error":null}']
)
def test_a_file_that_is_no_output_is_left_as_it_is(router, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(EkidenError, match=r"line 1 of .* is not a result"):
        run_batch(write_batch(tmp_path, named("a")), *router.flags)
    assert (tmp_path / "out.jsonl").read_bytes() == content


def test_results_of_two_models_are_not_mixed(router, tmp_path):
    run_batch(write_batch(tmp_path, named("a")), *router.flags)
    router.model = "other"
    with pytest.raises(EkidenError, match="has results of model, and this cluster serves other"):
        run_batch(write_batch(tmp_path, named("ab")), *router.flags)
    assert answered(tmp_path) == "a"


def test_paths_that_cannot_serve_are_named(router, tmp_path):
    write_batch(tmp_path, named("a"))
    os.link(tmp_path / "in.jsonl", tmp_path / "link")
    os.mkfifo(tmp_path / "pipe")
    for flag, name, problem in (
        ("-o", "link", "is the input"),
        ("-o", "pipe", "not a regular file"),
        ("-o", "missing/out", "cannot write to .*No such file"),
        ("-i", "pipe", "not a regular file"),
        ("-i", "missing", "cannot read .*No such file"),
    ):
        with pytest.raises(EkidenError, match=problem):
            run_batch(tmp_path, *router.flags, flag, tmp_path / name)
    assert json.loads((tmp_path / "in.jsonl").read_text()) == named("a")[0]


def test_an_input_that_changes_during_the_run_stops_it(router, tmp_path):
    long = completion("b", prompt="b", user="x" * 2**20)  # More than is read ahead.
    router.script = lambda body: write_batch(tmp_path, [*named("a"), long, *named("x")]) and 200
    with pytest.raises(EkidenError, match=r"line 3 of .* changed"):
        run_batch(write_batch(tmp_path, [*named("a"), long, *named("c")]), *router.flags, "--concurrency", 1)
    assert answered(tmp_path) == "ab"


def test_a_disk_that_fills_loses_nothing(router, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    arguments = command(write_batch(tmp_path, named("abcdefgh")), *router.flags)
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    ended = subprocess.run(arguments, capture_output=True, text=True, env=environment, preexec_fn=limit_files)
    assert ended.returncode == 1
    assert "cannot write to" in ended.stderr
    assert (tmp_path / "out.jsonl").stat().st_size == 500
    run_batch(tmp_path, *router.flags)
    assert answered(tmp_path) == "abcdefgh"


@pytest.mark.parametrize(
    ("flags", "held_bytes", "most"), [((), 2**20, 8), (("--concurrency", 4), 2**20, 4), ((), 50, 2)]
)
def test_requests_in_flight_reach_their_limit_and_stay_within_it(
    router, tmp_path, monkeypatch, flags, held_bytes, most
):
    monkeypatch.setattr(batch_runner, "_MAX_HELD_BYTES", held_bytes)
    together = threading.Barrier(most, action=lambda: time.sleep(0.05), timeout=30)
    router.script = lambda body: together.wait() >= 0 and 200
    run_batch(write_batch(tmp_path, named("abcdefgh")), *router.flags, *flags)
    assert (answered(tmp_path), router.most_running) == ("abcdefgh", most)


def test_a_full_router_is_not_flooded_and_its_long_answers_are_awaited(router, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_runner, "_TICK_SECONDS", 0.2)
    names, started = [chr(0x100 + index) for index in range(40)], time.monotonic()
    router.capacity = 2
    router.script = lambda body: time.sleep(max(0, started + 1.5 - time.monotonic())) or 200
    run_batch(write_batch(tmp_path, named(names)), *router.flags, "--retry-seconds", 1)
    assert answered(tmp_path) == "".join(names)
    # Each may be refused as it is first sent. After that, one more is tried in each tick.
    assert len(router.requests) <= 2 * len(names) + (time.monotonic() - started) / 0.2


def test_passing_failures_are_tried_again(router, tmp_path):
    statuses = iter([503, None, 429, 502, 408, 504, 200])
    router.script = lambda body: next(statuses)
    run_batch(write_batch(tmp_path, named("a")), *router.flags)
    assert answered(tmp_path) == "a"


@pytest.mark.parametrize(
    ("status", "problem"),
    [(503, "no request for 1 s. It answered 503"), (None, "It does not answer"), (401, "--api-key"), (307, "307")],
)
def test_lines_that_a_lost_cluster_did_not_answer_run_next_time(router, tmp_path, status, problem):
    router.script = lambda body: 200 if body["prompt"] == "a" else status
    with pytest.raises(EkidenError, match=problem):
        run_batch(write_batch(tmp_path, named("abc")), *router.flags, "--retry-seconds", 1, "--concurrency", 1)
    assert answered(tmp_path) == "a"
    assert {path for path, _ in router.requests} == {"/v1/completions"}
    router.script = lambda body: 200
    run_batch(tmp_path, *router.flags)
    assert answered(tmp_path) == "abc"


def test_a_frozen_router_is_given_up(router, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_runner, "_PROBE_SECONDS", 1)
    router.script = lambda body: router.thawed.clear() or (router.thawed.wait() and None)
    with pytest.raises(EkidenError, match="has not answered for 1 s"):
        run_batch(write_batch(tmp_path, named("a")), *router.flags, "--retry-seconds", 1)
    assert results(tmp_path) == []


def test_a_wrong_key_stops_before_any_line_is_sent(router, tmp_path):
    router.key = "right"
    with pytest.raises(EkidenError, match="give the right --api-key"):
        run_batch(write_batch(tmp_path, named("a")), *router.flags, "--api-key", "wrong")
    assert router.requests == []
    run_batch(tmp_path, *router.flags, "--api-key", "right")
    assert answered(tmp_path) == "a"


def test_progress_is_plain_lines_in_a_log(router, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_progress, "_LINE_SECONDS", 0.02)
    router.script = lambda body: time.sleep(0.3) or 200
    said = run_batch(write_batch(tmp_path, ["{", *named("a")]), *router.flags)
    assert "50%: 1 of 2 lines, 1 failed" in said
    assert "\033" not in said


def test_a_terminal_shows_a_bar_and_ctrl_c_keeps_what_is_done(router, tmp_path):
    router.script = lambda body: 200 if body["prompt"] == "a" else interrupted.wait(60) and None
    interrupted, shown = threading.Event(), bytearray()
    screen, terminal = pty.openpty()
    with subprocess.Popen(command(write_batch(tmp_path, named("ab")), *router.flags), stderr=terminal) as process:
        os.close(terminal)
        wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"| 1 of 2 lines" in shown)
        process.send_signal(signal.SIGINT)
        wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"stopped by SIGINT" in shown)
    interrupted.set()
    os.close(screen)
    assert process.returncode == 1
    assert b"again for the other 1" in shown
    assert answered(tmp_path) == "a"
