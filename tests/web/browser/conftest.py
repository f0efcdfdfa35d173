"""Debian's Chromium, and a live cluster with a console."""

from contextlib import ExitStack
from threading import Event

import pytest
from playwright.sync_api import expect, sync_playwright

from onbeat import Scheduler, current_run
from onbeat.web import Console
from onbeat.web.serving import serve
from scripts import system_packages
from tests.support.waiting import wait_for
from tests.web.support import TOKEN, VIEWER_TOKEN

expect.set_options(timeout=30_000)


class Shop(ExitStack):
    """Two real nodes. `charge` fails until `accepting` is set."""

    def __init__(self, url):
        super().__init__()
        self.accepting = Event()
        self.apps = [self._app(url, name) for name in ("web-1", "web-2")]
        self.admin = self.apps[0].admin
        for app in self.apps:
            self.callback(app.admin.close)
            self.callback(app.locks.close)
            self.enter_context(app)
        wait_for(lambda: len(self.admin.nodes()) == 2, "both nodes")
        console = Console(self.apps[0], token=TOKEN, viewer_token=VIEWER_TOKEN, namespaces="all")
        self.url = self.enter_context(serve(console, "127.0.0.1", 0)).url

    def _app(self, url, name):
        app = Scheduler(url, node_name=name, shutdown_grace=0, allow_commands=True)
        app.cron("0 8 1 1 *", name="report", timezone="Europe/Berlin", group="mail")(lambda: None)
        app.cron("0 8 1 1 *", name="sync", shards=2)(lambda: None)

        @app.cron("0 8 1 1 *")
        def export():
            current_run().progress(3, 10)
            current_run().sleep("1h")

        @app.task()
        def charge(note: str):
            if not self.accepting.is_set():
                raise ValueError(f"declined {note}")

        self.charge = charge
        return app


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its thread can start no other event loop."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=system_packages.locate("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def shop(tmp_path):
    with Shop(f"sqlite:///{tmp_path}/shop.db") as shop:
        yield shop


@pytest.fixture
def visit(browser):
    """Signs in through the form. A script's error, or a breach of the policy, fails the test."""
    contexts, faults = [], []

    def open_page(shop, path="/", token=TOKEN, **options):
        contexts.append(browser.new_context(base_url=shop.url, timezone_id="Asia/Tokyo", **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        page.goto(path)
        page.get_by_label("Token").fill(token)
        page.get_by_label("Your name").fill("on-call")
        page.keyboard.press("Enter")
        expect(page.locator("#pulse")).to_contain_text("Live", use_inner_text=False)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
