"""The review page in Chromium."""

import re

import httpx2
import pytest
from playwright.sync_api import expect

from tests.review.conftest import FRENCH, MARKUP
from tests.support.browser import PHONE, browser, phone  # noqa: F401
from tests.support.corpora import KABYLE
from tests.support.instructions import read_released_rows
from tests.support.legacy_pdf import STORY
from tiwizi.review.page import serve_review


@pytest.fixture
def tab(phone):  # noqa: F811
    phone.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else pytest.fail("alert"))
    return phone


def open_view(tab, name):
    tab.locator("#views").get_by_text(name).tap()
    expect(tab.locator("#list")).to_have_attribute("aria-busy", "false")


def test_a_speaker_corrects_a_corpus_and_the_rebuild_applies_it(tab, build_release):
    directory = build_release().directory
    cards, progress = tab.locator("#list article"), tab.locator("#progress")
    with serve_review(directory) as url:
        assert httpx2.get(url + "config", headers={"Host": "example.com"}).status_code == 400
        tab.goto(url)
        expect(cards.filter(has_text=MARKUP)).to_contain_text("rejected: markup")
        cards.filter(has_text=FRENCH).get_by_role("button", name="Keep").tap()
        expect(progress).to_contain_text("Reviewed: 1 row.")

        # By keyboard alone.
        tab.keyboard.press("/")
        tab.keyboard.type("TISURA")
        tab.keyboard.press("Enter")
        expect(cards).to_have_count(1)
        cards.focus()
        tab.keyboard.press("e")
        tab.keyboard.press("Control+a")
        tab.keyboard.type("Ddu ")
        tab.get_by_role("button", name="ɣ").tap()
        tab.keyboard.type("er ssuq.")
        tab.keyboard.press("Control+Enter")
        expect(cards).to_contain_text(re.compile(r"Edited.*Ddu ɣer ssuq\.", re.S))

        open_view(tab, "Sample")
        tab.get_by_text("These kept rows").click()
        first_text = cards.first.locator(".text").inner_text()
        for key in ("ArrowDown", "d", "k", "k", "ArrowUp", "u"):
            tab.keyboard.press(key)
        expect(cards.nth(1)).to_contain_text("Kept")
        expect(cards.nth(2)).to_be_focused()
        expect(progress).to_contain_text(re.compile(r"Sample: [12] wrong of 2 "))

        open_view(tab, "Fonts")
        glyph = cards.filter(has_text="ta\ufffdrzuft")
        glyph.get_by_role("button", name="ẓ").tap()
        expect(cards.locator(".words").first).to_have_text("taẓrzuft")

        open_view(tab, "Browse")
        tab.get_by_role("searchbox").fill("Amγar")
        tab.keyboard.press("Enter")
        expect(cards).to_have_count(1)
        cards.locator(".text").tap()
        image = cards.get_by_role("img", name="story.pdf")
        expect(cards.locator("figcaption")).to_contain_text("Page 2")
        expect(image).to_have_js_property("naturalWidth", 1100)
        cards.get_by_role("button", name="Previous page").tap()
        expect(cards.locator("figcaption")).to_contain_text("Page 1")
        tab.set_viewport_size({"width": 1200, "height": 800})
        assert image.bounding_box()["x"] > 500
        tab.set_viewport_size(PHONE)

    cards.get_by_role("button", name="Drop", exact=True).tap()
    expect(tab.get_by_role("alert")).to_contain_text("not running")
    expected = {*KABYLE, *STORY, FRENCH, "Ddu ɣer ssuq.", "Yufa-d taẓrzuft deg uxxam-nni ɣer tmeddit."} - {
        KABYLE[2],
        first_text,
    }
    assert build_release().get_texts() == sorted(expected)


def test_a_conversation_is_edited_right_to_left(tab, tmp_path, curate_release):
    curate_release()
    cards = tab.locator("#list article")
    with serve_review(tmp_path / "set") as url:
        tab.goto(url)
        expect(cards.first).to_contain_text("rejected: wrong language")
        expect(cards.first.locator(".text [dir] > div")).to_have_count(2)
        directions = "lines => lines.map((line) => line.dir)"
        assert cards.first.locator(".typed > div, .typed span").evaluate_all(directions) == [
            "rtl",
            "ltr",
            "ltr",
        ]

        cards.first.get_by_role("button", name="Drop document").tap()
        expect(cards.filter(has_text="Document dropped")).to_have_count(4)
        cards.first.get_by_role("button", name="Restore document").tap()
        cards.first.get_by_role("button", name="Edit").tap()
        answer = tab.get_by_label("assistant")
        expect(answer).to_have_css("direction", "rtl")
        answer.fill(" ")
        tab.get_by_role("button", name="Save").tap()
        expect(tab.get_by_role("alert")).to_contain_text("use Drop")
        answer.fill("پاسخ درست این است")
        tab.get_by_role("button", name="Save").tap()
        expect(cards.first).to_contain_text("Edited")
    assert curate_release().counts["kept"] == 4
    assert "پاسخ درست این است" in str(read_released_rows(tmp_path / "set")["messages"].to_list())
