import re

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from gaudi_serve.cluster.page import add_page
from tests.support.programs import require
from tests.support.server import PATIENCE_S, wait_for

MARKUP = '<script>alert(1)</script><img src="x" onerror="alert(2)"><b>&amp; é 日本</b>'
QUIET = ["--disable-gpu", "--disable-quic"]  # Playwright turns off the background requests

expect.set_options(timeout=PATIENCE_S * 1000 / 3)


@pytest.fixture(scope="module")
def browser(namespace):
    path = require("chromium")
    with namespace.entered(), sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, server):
    """Fails its test on a script's error, a dialog or a request to anywhere else."""
    surprises = []
    with browser.new_context(base_url=server.url) as context:
        context.set_default_timeout(PATIENCE_S * 1000 / 3)
        context.on("request", lambda r: r.url.startswith(server.url) or surprises.append(r.url))
        context.on("console", lambda m: "Policy" in m.text and surprises.append(m.text))
        context.on("weberror", lambda failure: surprises.append(failure.error))
        context.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
        yield context.new_page()
    assert surprises == []


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def open_page(page, server, path="/"):
    page.goto(path)
    sign_in(page, server.api_key)
    expect(page.locator("#state")).to_have_text("ready")


def send(page, prompt, **fields):
    """`fields` join the page's request, to make a random model say something in particular."""
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | fields),
    )
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def answer_status(page, status):
    page.route("**/status", lambda route: route.fulfill(json=status))


def test_nothing_is_shown_without_the_right_key(page, server):
    page.goto("/")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    expect(page.locator("main")).to_be_hidden()
    assert "tiny" not in page.content()

    sign_in(page, server.api_key)
    expect(page.locator("#workers")).to_contain_text(f"pid {server.status()['workers'][0]['pid']}")
    page.reload()
    expect(page.locator("#state")).to_have_text("ready")
    assert server.api_key not in page.url + page.content()


@pytest.mark.parametrize("mode", ["Chat", "Continue the text"])
def test_markup_in_a_reply_or_a_name_stays_text(page, server, mode):
    open_page(page, server)
    page.get_by_label("Endpoint").select_option(label=mode)
    send(page, MARKUP, structured_outputs={"choice": [MARKUP]})
    expect(page.locator("#outcome")).to_contain_text(re.compile(r"\d+ tokens in \d"))
    assert page.locator("#reply").text_content() == MARKUP
    assert page.locator("#model-name").text_content() == server.model
    assert page.locator("#reply *, #model-name *, option *").count() == 0

    expect(page.locator("#tokens dd").first).to_have_text(
        f"{server.status()['tokens']['generated']:,}"
    )
    assert not re.search("NaN|undefined|Infinity", page.content())


def test_a_refusal_is_shown_and_stop_ends_a_request(page, server):
    open_page(page, server)
    send(page, "x " * 1000)
    expect(page.locator("#outcome.failed")).to_contain_text("512")

    num_aborted = server.status()["requests"]["abort"]
    send(page, "Hello", ignore_eos=True, max_tokens=400, n=64)
    expect(page.locator("#reply")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#outcome")).to_have_text("Stopped")
    wait_for(lambda: server.status()["queue"]["running"] == 0)
    assert server.status()["requests"]["abort"] > num_aborted


def test_it_follows_an_outage_and_the_warm_up_after_it(page, server):
    status = server.status()
    status["tokens"]["generated"] += 1000
    answer_status(page, status)
    open_page(page, server)

    page.route("**/status", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("unreachable")

    progress = {"stage": "warm-up", "done": 30, "total": 120, "seconds_left": 45.2}
    worker = {"id": MARKUP, "node": MARKUP, "pid": 7, "state": "starting", "running": 0}
    workers = [worker | {"progress": progress}, worker | {"progress": None}]
    answer_status(page, server.status() | {"workers": workers})
    expect(page.locator("#state")).to_have_text("no ready worker")
    expect(page.locator("#workers .detail").first).to_have_text("warm-up 25%, 45 s left")
    expect(page.locator("#workers code")).to_have_text([MARKUP, MARKUP])
    assert "-" not in page.locator("#throughput strong").text_content()  # the counter fell
    expect(page.get_by_role("alert")).to_be_hidden()


def test_charts_show_rates_and_means(page, server):
    status = server.status()
    page.clock.install(time=0)
    page.clock.pause_at(1)
    answer_status(page, status)
    open_page(page, server)

    status["tokens"]["generated"] += 250
    status["latency"]["first_token_s"]["count"] += 4
    status["latency"]["first_token_s"]["sum"] += 0.5
    page.clock.run_for(1000)
    expect(page.locator(".chart strong")).to_have_text(["250/s", "125 ms", "\N{EN DASH}", "0"])
    expect(page.locator("#throughput .top")).to_have_text("300/s")


def test_it_works_under_a_route_prefix(page, server):
    def gateway(route):
        url = route.request.url
        route.continue_(url=url.replace("/small/", "/")) if "/small/" in url else route.abort()

    page.route("**/*", gateway)
    open_page(page, server, "/small/")
    page.get_by_label("Try a prompt").fill("Hello")
    page.get_by_label("up to").fill("3")
    page.get_by_label("Try a prompt").press("Enter")
    expect(page.locator("#outcome")).to_contain_text("tokens in")


def test_a_route_prefix_gains_the_slash_that_relative_addresses_need():
    add_page(app := FastAPI())
    response = TestClient(app, root_path="/small").get("/small")
    assert (response.url.path, response.status_code) == ("/small/", 200)
