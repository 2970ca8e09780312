"""How the page shows replies and the server, and where it can be opened from."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from ktserve.engine.messages import LayerUse, Status
from tests.browser import LAN_HOST, REBOUND_HOST, chromium, opened

pytestmark = pytest.mark.xdist_group("web")

REPLY = """<think>A <i>thought</i></think># Title
Some **bold** and `a < b` <img src=x onerror="document.title='run'"> [bad](javascript:alert(1))
![picture](https://example.org/a.png)

1. one
   - inner
2. two

| a | b |
|---|---|
| 1 | 2 |

```html
<script>x</script>
```"""
SELECT = """([node, text]) => {
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && !walker.currentNode.data.includes(text));
  const [found, start] = [walker.currentNode, walker.currentNode.data.indexOf(text)];
  getSelection().setBaseAndExtent(found, start, found, start + text.length);
}"""


def test_a_reply_is_markdown_and_never_html(tab):
    page = tab.page
    tab.ask("<b>Hi</b>", REPLY)
    texts = {
        ".prompt": "<b>Hi</b>",
        "strong": "bold",
        "ol ul li": "inner",
        "a": "picture",
        "td + td": "2",
        "pre": "<script>x</script>",
    }
    for selector, text in texts.items():
        expect(page.locator(f"#turns {selector}")).to_have_text(text)
    expect(tab.titles).to_have_text(["<b>Hi</b>"])
    expect(page.locator(":is(#turns, #list) :is(img, script, b, i)")).to_have_count(0)
    expect(page.get_by_text("A <i>thought</i>")).to_be_hidden()
    page.locator("#turns summary").click()
    expect(page.get_by_text("A <i>thought</i>")).to_be_visible()
    tab.button("Copy code").click()
    tab.expect_copied("<script>x</script>")
    tab.button("Copy reply").click()
    tab.expect_copied(REPLY.partition("</think>")[2])


def test_a_selection_outlives_streaming(tab):
    reply = tab.begin("Hi")

    def select(text):
        expect(tab.answers).to_contain_text(text)
        tab.page.evaluate(SELECT, [tab.answers.element_handle(), text])

    def selected():
        return tab.page.evaluate("getSelection().toString()")

    reply.say("Keep these words and **bo")
    select("these words")
    reply.say("ld** more\n\n- tight")
    expect(tab.answers.locator("strong")).to_have_text("bold")
    assert selected() == "these words"
    # A blank line makes the list loose, which wraps the selected item in a paragraph.
    select("tight")
    reply.say("\n\n- loose\n\nOne\n\nTwo\n\nThree")
    reply.finish()
    expect(tab.answers).to_contain_text("Three")
    assert selected() == "tight"
    tab.page.evaluate("getSelection().empty()")
    expect(tab.answers.locator("li p")).to_have_text(["tight", "loose"])


def test_a_streamed_reply_looks_as_it_would_if_rendered_whole(tab, server):
    pieces = [
        "a\r\n\r\nb\n\nc\n\n1. x\n\n2",
        ". y\n\n| p | q |\n|-",
        "|-|\n\n```py\nif",
        " z:\n```\nd",
    ]
    reply = tab.begin("Hi")
    for piece, text in zip(pieces, itertools.accumulate(pieces), strict=True):
        reply.say(piece)
        blocks = server.http.post("/web/markdown", content=text).json()
        words = re.sub("<[^>]*>", "", "".join(block["html"].strip() for block in blocks))
        expect(tab.answers).to_have_text(words)
        expect(tab.answers.locator("> *")).to_have_count(len(blocks))


def test_the_transcript_follows_a_reply_until_the_reader_scrolls_up(tab):
    reply = tab.begin("Hi")
    reply.say("line\n\n" * 40 + "first end")
    expect(tab.page.get_by_text("first end")).to_be_in_viewport()
    tab.page.locator("#transcript").press("Home")
    expect(tab.prompts).to_be_in_viewport()
    reply.say("\n\nsecond end")
    expect(tab.page.get_by_text("second end")).to_be_attached()
    expect(tab.prompts).to_be_in_viewport()
    tab.button("Go to the end").click()
    expect(tab.page.get_by_text("second end")).to_be_in_viewport()
    reply.finish()
    expect(tab.button("Send")).to_be_visible()
    tab.ask("More", "<think>" + "thought\n" * 60 + "</think>Short")
    expect(tab.answers.last).to_have_text("Short")
    tab.page.locator("#turns summary").last.click()
    expect(tab.button("Go to the end")).to_be_visible()


def test_the_text_box_grows_and_sends_only_when_meant(tab):
    one_line = tab.box.bounding_box()["height"]
    tab.box.fill("one\ntwo")
    tab.box.press("Shift+Enter")
    assert tab.box.bounding_box()["height"] > 2 * one_line
    for composing in ({"keyCode": 229}, {"isComposing": True}):
        tab.box.dispatch_event("keydown", {"key": "Enter", **composing})
    expect(tab.box).to_have_value("one\ntwo\n")
    tab.engine.script = None
    tab.button("Send").dblclick(delay=60)
    tab.wait_until(lambda: tab.engine.requests)
    expect(tab.outcome).to_contain_text("Reading the prompt")
    assert tab.box.bounding_box()["height"] == one_line
    tab.button("Stop").click()
    expect(tab.outcome).to_contain_text("Stopped")
    tab.wait_until(lambda: tab.engine.requests[-1].id in tab.engine.cancelled)


def test_the_expert_map_shows_recent_use(tab, monkeypatch):
    polls = itertools.count(1)

    async def status():
        n = next(polls)
        counts, scores = [9000, 10 * n], [0.5, 8.5 + 1 / n]
        layers = [LayerUse(counts, [False] * 2), LayerUse(scores, [True] * 2)]
        return Status(expert_tally=(9000 + 3 * n, 0, n), layers=layers)

    monkeypatch.setattr(tab.engine, "status", status)
    expect(tab.page.locator("#hits")).to_have_text("75% found in VRAM.")
    pixels = tab.page.evaluate("[...experts.getContext('2d').getImageData(0, 0, 2, 2).data]")
    long_ago, lately, low_score, high_score = pixels[3::4]
    assert lately > 2 * long_ago and high_score > 2 * low_score
    # Blue is RAM, and orange VRAM.
    assert pixels[4] < pixels[6] and pixels[12] > pixels[14]


def test_it_works_on_a_phone_over_the_lan(browser, server):
    phone = {"viewport": {"width": 340, "height": 640}, "has_touch": True, "is_mobile": True}
    with opened(browser, server.url.replace("127.0.0.1", LAN_HOST), server.engine, **phone) as tab:
        page, table = tab.page, f"{'|heading' * 12}|\n{'|-' * 12}|"
        tab.box.fill("x" * 200)
        with tab.answered(f"{table}\n\n```\n{'code ' * 40}\n```"):
            tab.button("Send").tap()
        expect(page.locator("#turns th")).to_have_count(12)
        overflow = "node => node.scrollWidth - node.clientWidth"
        assert [page.locator(s).evaluate(overflow) for s in ("html", "#transcript")] == [0, 0]
        assert page.locator(".table").evaluate(overflow) > 0
        tab.button("Copy code").tap()
        tab.expect_copied("code " * 40)
        expect(tab.titles).to_be_hidden()
        tab.button("Chats").tap()
        tab.titles.tap()
        expect(tab.titles).to_be_hidden()


def test_a_page_under_a_rebound_name_cannot_chat(browser, server):
    with opened(browser, server.url.replace("127.0.0.1", REBOUND_HOST), server.engine) as tab:
        request = "fetch('/v1/chat/completions', {method: 'POST', body: '{}'}).then(r => r.status)"
        assert tab.page.evaluate(request) == 403


def test_ci_cannot_skip_these_tests(monkeypatch, tmp_path):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as ending, chromium():
        pass
    assert ending.type is pytest.fail.Exception
