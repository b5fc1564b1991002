"""The live page in Chromium, while real workers and a real router die."""

import json
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from ekiden.core.images import MAX_IMAGE_BYTES
from ekiden.core.settings import format_size
from tests.servers import ByHand, wait_for
from tests.vision import file_of, picture, png_that_claims, said

KEY = "sesame"
ROLES = "decode", "prefill", "encoder"
FLAGS = {
    "router": ("--api-key", KEY),
    "decode": ("--host-cache", "16MiB", "--drain-seconds", 600),
    "encoder": ("--memory", "2GiB"),
}
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'
PHOTO = file_of(picture(200, 150, 7))
ENDLESS = {"ignore_eos": True, "max_tokens": 4000, "n": 8}
AWAY = "No answer from the router"
IMAGES_WAIT = "requests with images wait up to 60 s, then fail."
SOME_SECONDS = r"([2-9]|\d\d|\d+ min \d+) s"


class Services(ByHand):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.processes, self.http.headers["Authorization"] = {}, f"Bearer {KEY}"

    def run(self, *roles):
        """Have the router and only these roles up. What runs is kept, since a start takes seconds."""
        for role in self.processes.keys() - {"router", *roles}:
            self.kill(role)
        for role in {"router", *roles} - self.processes.keys():
            self.processes[role] = self.start(role, *FLAGS.get(role, ()))
        pids = {self.processes[role].pid for role in roles}

        def have_joined():
            assert all(process.poll() is None for process in self.processes.values()), self.log.read_text()
            return self.health() and {worker["pid"] for worker in self.workers()} == pids

        wait_for(have_joined, 180)

    def kill(self, role):
        (process := self.processes.pop(role)).kill()
        process.wait()


@pytest.fixture(scope="module")
def services(checkpoint, program, tmp_path_factory):
    with ExitStack() as stack:
        services = Services(stack, tmp_path_factory.mktemp("page"), checkpoint("qwen3-vl"), program("redis-server"))
        stack.enter_context(services.http)
        services.start_redis()
        yield services


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a router's page. None may raise an error, break its policy, or ask another server."""
    context, faults = browser.new_context(), []

    def open_page(router, key=KEY):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{router.url}/") or faults.append(request.url))
        if key:
            page.add_init_script(f"sessionStorage.setItem('key', '{key}')")
        assert "default-src 'none'" in page.goto(router.url).headers["content-security-policy"]
        expect(page.locator("#state")).not_to_have_text("Connecting")
        return page

    yield open_page
    context.close()
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name).click()


def attach(page, file, content):
    file.write_bytes(content)
    page.get_by_label("Image", exact=True).set_input_files(file)


def send(page, tokens=9, **more):
    """`more` goes into the request, for what the form has no field for."""
    if more:
        page.route("**/completions", lambda to: to.continue_(post_data=to.request.post_data_json | more), times=1)
    for label, text in ("Message", "What?"), ("Most tokens", str(tokens)), ("Seed", "1"):
        page.get_by_label(label).fill(text)
    press(page, "Send")


def shows(page, **texts):
    for id_, text in texts.items():
        expect(page.locator(f"#{id_}")).to_be_visible()
        expect(page.locator(f"#{id_}")).to_contain_text(text)


def header_says(page, state, *gaps):
    expect(page.locator("#state")).to_have_text(state)
    expect(page.locator("#gaps li")).to_have_text(list(gaps))


def cell(page, worker, heading):
    row = page.locator("#workers tr", has=page.locator("td:first-child", has_text=worker["id"]))
    return row.locator(f"[data-heading='{heading}']")


def looks_stale(page):
    return page.locator("table").evaluate("table => getComputedStyle(table).opacity < 1")


def off_screen(page):
    beyond = "one => one.getBoundingClientRect().right > innerWidth || one.getBoundingClientRect().left < 0"
    clipped = "one => one.matches('td, div, p, pre') && one.scrollWidth > one.clientWidth"
    return page.locator("body *").evaluate_all(
        f"all => [...all.filter({beyond}), ...all.filter({clipped})].map(one => one.outerHTML)"
    )


def test_the_page_wants_the_key_and_shows_answers_as_text(services, visit, tmp_path):
    services.run(*ROLES)
    page = visit(services, key=None)
    for state, key in ("A key is needed", "wrong"), ("That key is wrong", KEY):
        header_says(page, state)
        assert not page.locator("#workers tr").count()
        page.get_by_label("API key").fill(key)
        press(page, "Open")
    header_says(page, "Serving")

    (wanted,) = services.chat(said(PHOTO, "What?"), seed=1, max_tokens=9, ignore_eos=False)["choices"]
    attach(page, tmp_path / "photo.png", PHOTO)
    send(page)
    shows(page, outcome="9 out")
    assert page.locator("#answer").text_content() == wanted["message"]["content"]
    send(page, 99999)
    shows(page, outcome="Most tokens: This model's maximum context length is 4096")
    send(page, 99, structured_outputs={"choice": [MARKUP]})  # So that the model really writes it.
    shows(page, outcome="Done")
    assert (page.locator("#answer").text_content(), page.locator("#answer *").count()) == (MARKUP, 0)
    assert page.title() == "Ekiden"


def test_latency_and_throughput_are_left_to_the_dashboard(services, visit):
    services.run(*ROLES)
    page = visit(services)
    assert not re.search(r"p50|p99|\bms\b|per second", page.locator("body").inner_text())
    assert not page.locator("svg, canvas").count()
    routes = page.evaluate("performance.getEntriesByType('resource').map(one => new URL(one.name).pathname)")
    assert set(routes) == {"/page.css", "/page.js", "/v1/models", "/v1/cluster"}

    dashboard = json.loads((Path(__file__).parents[2] / "helm/files/dashboard.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ()))
    for series in "ttft_seconds_bucket", "token_gap_seconds_bucket", "generated_tokens_total", "sequences":
        assert f"ekiden_{series}" in queries


def test_every_figure_is_the_routers_and_has_its_unit(services, visit):
    services.run(*ROLES)
    services.chat(said(picture(200, 150), "What?"), max_tokens=1)  # It crosses both links.
    services.assert_idle()
    page = visit(services)
    assert services.total("host_cache_bytes")
    for worker in services.workers():
        for heading in "Weights", "Reserve", "Pool", "Host cache":
            size = worker[f"{heading.lower().replace(' ', '_')}_bytes"]
            number, _, unit = cell(page, worker, heading).inner_text().partition("\xa0")
            if size:
                wanted, wanted_unit = format_size(size).split()
                assert (float(number), unit) == (pytest.approx(float(wanted), abs=0.011), wanted_unit)
            else:
                assert number == "none"
        for heading in "Running", "Waiting":
            expect(cell(page, worker, heading)).to_have_text(f"0 {'image' if 'links' not in worker else 'sequence'}s")
        use = "0 held, {cached:,} cached of {total:,} blocks".format(**worker["blocks"])
        expect(cell(page, worker, "Pool use")).to_contain_text(use)
        for link in worker.get("links", ()):
            text = cell(page, worker, "Reads from").inner_text()
            if not link["bytes_per_second"]:
                assert f"{link['peer']}: not measured yet" in text
                continue
            number, prefix = re.search(rf"{link['peer']}: ([\d.]+)\s([kMG]?)B/s", text).groups()
            scale = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9}[prefix]
            assert float(number) * scale == pytest.approx(link["bytes_per_second"], rel=0.01)
    shows(page, workers="B/s")


def test_a_workers_name_stays_selected_while_its_counts_change(services, visit):
    services.run(*ROLES)
    page = visit(services)
    (decode,) = [worker for worker in services.workers() if worker["role"] == "decode"]
    cell(page, decode, "Worker").locator("div").first.select_text()
    use = cell(page, decode, "Pool use").inner_text()
    services.chat(said(picture(200, 150, 11), "What else?"), max_tokens=70)
    expect(cell(page, decode, "Pool use")).not_to_have_text(use, use_inner_text=True)
    assert page.evaluate("getSelection().toString()") == decode["id"]


def test_a_keep_alive_is_no_part_of_the_answer(services, visit):
    def after_a_keep_alive(route):
        route.fulfill(response=(reply := route.fetch()), body=": keep-alive\n\n" + reply.text())

    services.run(*ROLES)
    (page := visit(services)).route("**/completions", after_a_keep_alive)
    send(page)
    shows(page, outcome="Done")


def test_nothing_is_off_screen_at_any_width(services, visit, tmp_path):
    services.run(*ROLES)
    page = visit(services)
    send(page, 300, structured_outputs={"choice": ["w" * 100]})
    shows(page, outcome="Done")
    attach(page, tmp_path / f"{'long' * 30}.png", b"no image")
    shows(page, unfit="is not a PNG")
    for width in 1280, 1190, 768, 360:
        page.set_viewport_size({"width": width, "height": 740})
        assert off_screen(page) == []
    weights = cell(page, services.workers()[0], "Weights")
    expect(weights).to_be_visible()
    assert weights.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Weights"'


def test_an_unfit_file_is_refused_in_plain_words_unsent_and_can_be_removed(services, visit, tmp_path):
    services.run(*ROLES)
    page, posts = visit(services), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    wrong = "is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF image."
    for name, content, problem in (
        ("<b>notes.png", b"only words", wrong),
        ("empty.png", b"", wrong),
        ("huge.png", PHOTO.ljust(MAX_IMAGE_BYTES + 1), "is larger than the limit of 20.00 MiB."),
    ):
        attach(page, tmp_path / name, content)
        shows(page, unfit=f"{name} {problem}")
        send(page)
        shows(page, outcome=f"Nothing was sent. {name} {problem}")
    assert posts == []

    press(page, "Remove image")
    expect(page.locator("#unfit")).to_be_empty()
    send(page)
    shows(page, outcome="Done")
    assert "image_url" not in posts[0].post_data

    for format_ in "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF":
        attach(page, tmp_path / "named wrongly.txt", file_of(picture(64, 64), format_))
        send(page, 1)
        shows(page, outcome="Done")
    attach(page, tmp_path / "vast.png", png_that_claims(9000, 9000))  # Only an encoder can tell.
    send(page)
    shows(page, outcome=re.compile(r"^The image must have at most \d+ pixels"))


def test_a_text_model_needs_no_encoder_offers_no_upload_and_has_its_own_limit(services, visit, tiny, tmp_path):
    with ExitStack() as stack:
        other = ByHand(stack, tmp_path, tiny, None)
        stack.enter_context(other.http)
        other.start("router", EKIDEN_REDIS=services.redis_url)  # It ignores the workers of another model.
        wait_for(other.health)
        page = visit(other, key=None)
        header_says(
            page, "Not serving", "No decode worker is up: no new request is served.", "No prefill worker is up."
        )
        expect(page.get_by_label("Image", exact=True)).to_be_hidden()
        send(page)
        shows(page, outcome="No decode worker is up")
        page.get_by_label("Message").evaluate("box => { box.hidden = true; box.value = 'a'.repeat(2 ** 24) }")
        press(page, "Send")
        shows(page, outcome="Nothing was sent. The request is larger than the limit of 16.00 MiB.")


def test_figures_go_stale_while_the_router_is_frozen_and_recover(services, visit):
    services.run(*ROLES)
    page, router = visit(services), services.processes["router"]
    router.send_signal(signal.SIGSTOP)
    try:
        send(page)
        shows(page, state=AWAY, age=re.compile(f"{SOME_SECONDS} old"), progress="The router does not answer.")
        assert looks_stale(page)
    finally:
        router.send_signal(signal.SIGCONT)
    header_says(page, "Serving")
    shows(page, outcome="Done")
    wait_for(lambda: page.locator("#age").is_hidden() and not looks_stale(page))


def test_a_routers_death_ends_the_answer_and_marks_the_figures_until_it_is_back(services, visit):
    services.run(*ROLES)
    page = visit(services)
    send(page, **ENDLESS)
    shows(page, progress="Answering")
    services.kill("router")
    shows(page, outcome="The connection to the router was lost. The answer is incomplete.", state=AWAY)
    expect(page.locator("#progress")).to_be_hidden()
    shows(page, age=re.compile(f"{SOME_SECONDS} old"))
    expect(page.locator("#age")).not_to_have_text(page.locator("#age").inner_text())  # It goes on counting.
    assert (looks_stale(page), page.locator("#workers tr").count()) == (True, 3)
    send(page)
    shows(page, outcome="The connection to the router was lost. There is no answer.")

    services.run(*ROLES)
    header_says(page, "Serving")
    wait_for(lambda: page.locator("#age").is_hidden() and not looks_stale(page))


def test_the_header_names_dead_encoder_and_prefill_and_an_image_visibly_waits(services, visit, tmp_path):
    services.run(*ROLES)
    page, no_encoder = visit(services), f"No encoder worker is up: {IMAGES_WAIT}"
    services.kill("encoder")
    header_says(page, "Serving text only", no_encoder)
    attach(page, tmp_path / "new.png", file_of(picture(64, 64)))
    send(page)
    shows(page, progress=re.compile(f"Waiting for the first token: {SOME_SECONDS}. No encoder worker is up."))
    press(page, "Stop")
    shows(page, outcome="Stopped.")

    services.kill("prefill")
    no_prefill = "No prefill worker is up: decode computes prompts itself."
    for one in page, (opened_later := visit(services)):
        header_says(one, "Serving text only", no_prefill, no_encoder)
    send(opened_later)
    shows(opened_later, outcome="Done")


def test_a_prefill_worker_that_cannot_pair_counts_as_missing(services, visit):
    services.run("decode")
    page, (decode,) = visit(services), services.workers()
    services.processes["unlike"] = services.start("prefill", "--dtype", "bfloat16")
    wait_for(lambda: services.workers("prefill"), 180)
    shows(page, gaps="No prefill worker can pair with decode: decode computes prompts itself")
    expect(cell(page, decode, "Reads from")).to_contain_text(re.compile("cannot pair: .*bfloat16"))


def test_a_request_visibly_waits_for_a_dead_decode_worker_and_reports_the_whole_wait(services, visit):
    services.run("decode")
    page = visit(services)
    services.kill("decode")
    gaps = "No decode worker is up: no new request is served.", "No prefill worker is up.", "No encoder worker is up."
    for one in page, visit(services):
        header_says(one, "Not serving", *gaps)
    send(page, deadline_seconds=240)  # A loaded machine may need over 60 s to start a worker.
    shows(page, progress=re.compile(f"Waiting for the first token: {SOME_SECONDS}. No decode worker is up."))
    waited = int(re.search(r"(\d+) s", page.locator("#progress").inner_text())[1])

    services.run("decode")
    shows(page, outcome="Done", state="Serving text only")
    first = re.search(r"after ([\d,]+) ms", page.locator("#outcome").inner_text())[1]
    assert int(first.replace(",", "")) >= 1000 * waited


def test_a_draining_worker_is_marked_and_a_stalled_answer_says_so(services, visit):
    services.run("decode")
    page, (worker,) = visit(services), services.workers()
    send(page, **ENDLESS)  # A worker drains only as long as it has work.
    shows(page, progress="Answering")
    services.processes["decode"].terminate()
    try:
        shows(page, gaps="Every decode worker is draining: no new request is served.", state="Not serving")
        shows(page, gaps=f"Draining, and taking no new work: {worker['id']}.")
        expect(cell(page, worker, "Worker")).to_contain_text("draining")
        expect(cell(page, worker, "Running")).to_have_text(re.compile(r"^[1-8] sequence"))
        expect(cell(page, worker, "Pool use")).to_have_text(re.compile(r"^[1-9][\d,]* held"))
    finally:
        services.kill("decode")
    shows(page, progress=re.compile(f"No token for {SOME_SECONDS}. No decode worker is up."))
