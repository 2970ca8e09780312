"""Chromium for tests, and the web page with the engine behind it, as a test drives them."""

import asyncio
import contextlib
import os
import queue
import shutil
import threading
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from ktserve.scheduler.requests import Output

PATIENCE_SECONDS = 60
# Chromium sends these to loopback, but treats their pages as another machine's.
LAN_HOST = "192.0.2.7"
REBOUND_HOST = "rebound.test"


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    # Chromium looks up its maker's hosts by itself, so no other name resolves.
    rules = [f"MAP {host} 127.0.0.1" for host in (LAN_HOST, REBOUND_HOST)]
    rules += ["MAP * ~NOTFOUND", "EXCLUDE 127.0.0.1"]
    flags = [f"--host-resolver-rules={', '.join(rules)}", "--no-proxy-server", "--disable-gpu"]
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


class OpenReply:
    """A request that a scripted engine has taken, and that the test answers piece by piece."""

    def __init__(self, tokenizer, request, outputs):
        self.request, self._tokenizer, self._outputs = request, tokenizer, outputs
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()

    def output(self, **fields):
        self._loop.call_soon_threadsafe(self._outputs.put_nowait, Output(self.request.id, **fields))

    def say(self, text):
        for token in self._tokenizer.encode(text):
            self.output(token=token)

    def finish(self):
        self.output(token=max(self._tokenizer.end_tokens), finish="stop")

    def drop_connection(self):
        self._loop.call_soon_threadsafe(self._task.cancel)

    @contextlib.contextmanager
    def server_frozen(self):
        thaw = threading.Event()
        self._loop.call_soon_threadsafe(thaw.wait)
        try:
            yield
        finally:
            thaw.set()


class Tab:
    def __init__(self, page, engine):
        self.page, self.engine = page, engine
        self.box = page.get_by_role("textbox", name="Message")
        self.state = page.locator("#state")
        self.prompts = page.locator(".prompt")
        self.answers = page.locator(".markdown")
        self.outcome = page.locator(".outcome").last
        self.titles = page.locator("#list a")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, reply):
        with self.answered(reply):
            self.send(text)

    @contextlib.contextmanager
    def answered(self, reply):
        """Waits for the whole of the reply to the request that the block causes."""
        self.engine.script, before = reply, len(self.engine.requests)
        yield
        self.wait_until(lambda: len(self.engine.requests) > before)
        expect(self.page.locator("#send")).to_have_text("Send")
        # The button changes at once and the transcript in the next frame. Until then, `.last`
        # would find a control of the turn before.
        self.page.evaluate("new Promise((drawn) => requestAnimationFrame(drawn))")

    def begin(self, text):
        opened, engine = queue.SimpleQueue(), self.engine

        def submit(request, outputs):
            del engine.submit
            engine.requests.append(request)
            opened.put(OpenReply(engine.tokenizer, request, outputs))

        engine.submit = submit
        self.send(text)
        self.wait_until(lambda: not opened.empty())
        return opened.get()

    def configure(self, fields):
        self.button("Settings").click()
        for label, value in fields.items():
            self.page.get_by_role("dialog").get_by_label(label).fill(value)
        self.button("Save").click()

    def wait_until(self, is_done):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_done():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(30)

    def paste(self):
        self.box.fill("")
        self.box.press("ControlOrMeta+v")
        return self.box.input_value()

    def expect_copied(self, text):
        """The page writes to the clipboard some time after the click."""
        self.wait_until(lambda: self.paste() == text)


@contextlib.contextmanager
def opened(browser, url, engine=None, prepare=lambda page: None, **options):
    """Fails on an error in any script, and on a request for another host."""
    faults = []

    def check_host(request):
        if urlsplit(request.url).netloc != urlsplit(url).netloc:
            faults.append(request.url)

    with browser.new_context(reduced_motion="reduce", **options) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("request", check_host)
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page = context.new_page()
        prepare(page)
        page.goto(url)
        yield Tab(page, engine)
    assert not faults
