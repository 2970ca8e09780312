"""The web page in headless Chromium."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from ktserve.engine.messages import LayerUse, Loading, Status
from tests.scripted import scripted_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# Chromium looks up its maker's hosts by itself, so no name but loopback resolves.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
    pytest.mark.xdist_group("web"),
]

REPLY = """<think>A <i>thought</i></think># Title
Some **bold** and `a < b` <img src=x onerror="document.title='run'"> [bad](javascript:alert(1))

1. one
   - inner
2. [two](https://example.org/)

| a | b |
|---|---|
| 1 | 2 |

```html
<script>x</script>
```"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def opened(browser, tiny_granite):
    with scripted_server(tiny_granite.folder, api_key="clé") as clients:
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith(clients.url) or faults.append(sent.url))
        page.goto(clients.url)
        page.get_by_label("API key").fill("clé")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Ready")
        yield page, clients.engine
        page.close()
        assert not faults


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_reply_is_markdown_and_never_html(opened):
    page, engine = opened
    engine.script = REPLY
    send(page, "<b>Hi</b>")
    expect(page.locator(".assistant .note")).to_contain_text("tokens/s")
    texts = {
        ".user": "<b>Hi</b>",
        "strong": "bold",
        "ol ul li": "inner",
        "a": "two",
        "td + td": "2",
        "pre": "<script>x</script>",
    }
    for selector, text in texts.items():
        expect(page.locator(f"#turns {selector}")).to_have_text(text)
    expect(page.locator("#turns :is(img, script, b, i)")).to_have_count(0)
    expect(page.get_by_text("A <i>thought</i>")).to_be_hidden()
    page.get_by_text("Thinking").click()
    expect(page.get_by_text("A <i>thought</i>")).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.locator("html").bounding_box()["width"] == page.evaluate(
        "document.body.scrollWidth"
    )
    send(page, "More")
    expect(page.locator(".assistant .note").nth(1)).to_contain_text("tokens/s")
    assert "[user]<b>Hi</b>[assistant]# Title" in engine.prompt


def test_stop_cancels_the_generation(opened):
    page, engine = opened
    engine.script = None
    send(page, "Hi")
    while not engine.requests:
        time.sleep(0.01)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    while not engine.cancelled:
        time.sleep(0.01)


def test_the_live_view(opened):
    page, engine = opened
    sizes = {"weights": 2e9, "kv_cache": 0, "expert_cache": 0, "workspace": 0}
    layers = [LayerUse([1, 1], [True, False])]
    engine.state = Status(1, 7, 100, 25, (3, 0, 1), {"cuda:0": sizes}, layers)
    for selector, text in {
        "#waiting": "7",
        "#kv": "25%",
        "#memory": "cuda:02.00",
        "#hits": "75%",
    }.items():
        expect(page.locator(selector)).to_contain_text(text)
    pixels = page.evaluate("[...experts.getContext('2d').getImageData(0, 0, 2, 1).data]")
    assert pixels == [0xD9, 0x68, 0x0F, 255, 0x25, 0x63, 0xC9, 255]
    engine.service.loading = Loading("loading weights", 0.4)
    expect(page.get_by_role("status")).to_have_text("Loading: loading weights, 40%")
