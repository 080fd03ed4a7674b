"""The chat page in Chromium."""

import gc
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser, phone  # noqa: F401
from tests.support.chat_model import EXCHANGES
from tiwizi.profiles import load_profile
from tiwizi.spaces.engine import Sampling
from tiwizi.training.export.space import apply_profile

QUESTION = "Azul, amek tettiliḍ?"
SUBMIT_AND_TYPE = """(box, [message, draft]) => {
    box.value = message;
    box.form.requestSubmit();
    box.form.requestSubmit();
    document.execCommand("insertText", false, draft);
}"""

CHARACTER_OFFSETS = """(span) => [...span.textContent].map((_, index) => {
    const range = new Range();
    range.setStart(span.firstChild, index);
    range.setEnd(span.firstChild, index + 1);
    return range.getBoundingClientRect().left;
})"""


@pytest.fixture
def labels(page):
    return page.chat.labels


@pytest.fixture
def tab(page, phone, labels):  # noqa: F811
    phone.goto(page.url)
    phone.locator("#settings > button").click()
    for setting, value in {labels.temperature: "0", labels.repeat_penalty: "1"}.items():
        phone.get_by_label(f"number input for {setting}").fill(value)
    phone.locator("#settings > button").click()
    return phone


def send_message(tab, message):
    tab.locator("#message textarea").fill(message)
    tab.keyboard.press("Enter")


def click_button(tab, name):
    tab.locator("#actions, #keys, #message").get_by_role("button", name=name, exact=True).click()


def test_a_user_can_send_stop_retry_clear_and_undo(tab, page, labels, gate):
    box, replies, refusal = (tab.locator(each) for each in ("#message textarea", "#chat .reply", "#refusal"))

    box.fill("draft")
    tab.get_by_text(QUESTION).evaluate("example => { example.click(); example.click(); }")
    gate.wait_until_blocked()
    gate.step(5)
    expect(replies).to_have_text(["Aql-i"])
    expect(box).to_have_value("draft")

    box.evaluate(SUBMIT_AND_TYPE, ["x" * 300, "next"])
    expect(refusal).to_contain_text(re.compile(labels.message_too_long.replace("{count}", r"\d+")))
    expect(box).to_have_value("x" * 300 + "\nnext")
    gate.step(2)
    expect(replies).to_have_text(["Aql-i b"])
    expect(refusal).to_be_visible()

    click_button(tab, labels.stop)
    expect(tab.locator("#chat .notice")).to_have_text(labels.stopped)
    gate.open()
    click_button(tab, labels.retry)
    expect(replies).to_have_text([EXCHANGES[QUESTION]])
    expect(refusal).to_be_empty()

    for button, reply_count in ((labels.clear, 0), (labels.undo_clear, 1), (labels.clear, 0)):
        click_button(tab, button)
        expect(replies).to_have_count(reply_count)
    box.evaluate(SUBMIT_AND_TYPE, ["html", "kept"])
    expect(replies).to_have_text(["<img src=x onerror=alert(1)> !a d"])
    expect(replies.locator("strong")).to_have_text("d")
    expect(box).to_have_value("kept")
    expect(tab.get_by_role("button", name=labels.undo_clear)).to_have_count(0)
    assert page.prompts[2:] == ["user\nhtml\nassistant\n"]

    send_message(tab, "\n".join("abcdefghijklmnopqrstuvwxyz"))
    expect(tab.locator("#chat .typed").last.get_by_text("z", exact=True)).to_be_in_viewport()
    tab.locator("#chat [role=log]").evaluate("log => log.scrollTo(0, 0)")
    expect(tab.locator("#chat .typed").first).to_be_in_viewport()
    send_message(tab, "<b>*a*</b>")
    expect(tab.locator("#chat .typed").get_by_text("<b>*a*</b>")).to_be_in_viewport()
    expect(tab.locator("#chat img, #chat b")).to_have_count(0)


def test_composition_and_letter_buttons_work_as_on_a_phone(tab, labels):
    box, typed = tab.locator("#message textarea"), tab.locator("#chat .typed")
    keyboard = tab.context.new_cdp_session(tab)

    def compose(word):
        for end in range(1, len(word) + 1):
            keyboard.send(
                "Input.imeSetComposition", {"text": word[:end], "selectionStart": end, "selectionEnd": end}
            )

    box.tap()
    compose("ta")
    for key in ("ɣ", labels.capitals, "ḍ"):
        tab.get_by_role("button", name=key, exact=True).tap()
    expect(box).to_have_value("taɣḌ")
    tab.keyboard.press("Control+z")
    expect(box).to_have_value("taɣ")

    compose("at")
    keyboard.send(
        "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
    )
    keyboard.send("Input.insertText", {"text": "at"})
    tab.keyboard.press("Shift+Enter")
    compose("azul")
    expect(box).to_have_value("taɣat\nazul")
    send_button = tab.get_by_role("button", name=labels.send)
    assert min(send_button.bounding_box()[side] for side in ("width", "height")) >= 44
    send_button.tap()
    compose("ih")
    expect(typed.locator("div")).to_have_text(["taɣat", "azul"])
    expect(box).to_have_value("ih")


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def test_a_lost_connection_loses_nothing_and_leaving_stops_generation(
    tab, page, labels, engine, gate, no_garbage_collection
):
    box = tab.locator("#message textarea")
    send_message(tab, QUESTION)
    gate.wait_until_blocked()
    gate.step(5)
    expect(tab.locator("#chat .reply")).to_have_text("Aql-i")
    tab.locator("#settings > button").click()
    tab.get_by_label(labels.system_prompt).fill("Ḥader")

    queued_reply = engine.submit([5], Sampling(max_tokens=1))
    tab.context.set_offline(True)
    send_message(tab, "unsent")
    expect(tab.get_by_text("Attempting reconnection").first).to_be_visible()
    expect(tab.locator("#page").get_by_text("Error", exact=True).filter(visible=True)).to_have_count(0)
    tab.keyboard.type(" draft")
    with tab.expect_event("load"):
        tab.context.set_offline(False)
    expect(tab.locator("#chat .notice")).to_have_text(labels.stopped)
    expect(box).to_have_value(re.compile(r"^unsent\s+draft$"))
    gate.step()
    assert queued_reply.started

    send_message(tab, "2")
    expect(tab.locator("#chat .typed")).to_have_text([QUESTION, "2"])
    assert page.prompts[-1] == f"system\nḤader\nuser\n{QUESTION}\nassistant\nAql-i \nuser\n2\nassistant\n"
    tab.goto("about:blank")
    while not page.replies[-1].stopped:
        tab.wait_for_timeout(100)


class TestInPersian:
    @pytest.fixture
    def model_metadata(self, model_metadata):
        return apply_profile(model_metadata, load_profile("fa"))

    def test_prose_runs_right_to_left_and_code_and_kabyle_left_to_right(self, tab, labels):
        expect(tab.locator("#chat .example").first).to_have_css("direction", "rtl")
        send_message(tab, "سلام")
        reply = tab.locator("#chat .reply")
        expect(reply.get_by_text("Azul fell-awen a medden.")).to_have_css("direction", "ltr")
        for right_to_left in (
            "#message textarea",
            "#chat .typed div",
            "#chat li >> nth=0",
            "#chat li >> nth=1",
        ):
            expect(tab.locator(right_to_left)).to_have_css("direction", "rtl")
        expect(reply.locator("pre")).to_have_css("direction", "ltr")
        assert reply.locator("pre").inner_text() == "if x:\n    f(x)\n"
        click_button(tab, labels.half_space)
        expect(tab.locator("#message textarea")).to_have_value("\u200c")

        send_message(tab, "حاصل `10 - 3` و `i++` در `for item in all the items` چیست؟")
        line = tab.locator("#chat .typed div", has_text="10 - 3")
        expect(line).to_have_css("direction", "rtl")
        offsets = line.locator("span").first.evaluate(CHARACTER_OFFSETS)
        assert offsets == sorted(offsets)
        tab.locator("#message textarea").fill("این چیست؟\n```\nf(10 - 3);\n})\n```")
        expect(tab.locator("#message textarea")).to_have_css("unicode-bidi", "plaintext")
