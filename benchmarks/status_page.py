"""Takes docs/status-page.png, on a server that has been under load for a minute.

    python -m benchmarks.status_page

It makes a network namespace, so it needs root, Chromium, and the model in the Hub's cache.
"""

import argparse
import sys
import time

from playwright.sync_api import sync_playwright

from tests.support.network import Namespace
from tests.support.programs import require
from tests.support.server import ROOT, run_process, run_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "In two sentences, why is the sky blue?"
CHART_SPAN_S = 60


def make_greedy(route):
    route.continue_(post_data=route.request.post_data_json | {"temperature": 0})


def photograph(url, path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 400}, device_scale_factor=1.5)
        page.route("**/completions", make_greedy)
        page.goto(url)
        time.sleep(CHART_SPAN_S)
        page.get_by_label("Try a prompt").fill(PROMPT)
        page.get_by_role("button", name="Send").click()
        page.locator("#outcome").wait_for(timeout=300_000)
        page.mouse.click(0, 0)
        page.screenshot(path=path, full_page=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default=ROOT / "docs/status-page.png")
    path = parser.parse_args().output
    flags = ["--workers", 2, "--max-model-len", 2048, "--kv-cache-memory-bytes", 2**28]
    with Namespace().entered(), run_server(MODEL, *flags, env={"HF_HUB_OFFLINE": "1"}) as server:
        load = [sys.executable, "-m", "gaudi_serve", "bench", server.url]
        with run_process([*load, "--workload", "mixed", "--requests", "5000"]):
            photograph(server.url, path)


if __name__ == "__main__":
    main()
