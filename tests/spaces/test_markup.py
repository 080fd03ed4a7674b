import re
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiwizi.spaces.labels import Labels
from tiwizi.spaces.markup import render_letter_keys, render_reply, render_user_message

RISKY = st.lists(
    st.sampled_from(
        [
            "<",
            ">",
            "script",
            "<img src=x>",
            "![a](/b)",
            "[a](javascript:b)",
            "`",
            "\n",
            "&lt;",
            "  ",
            "س",
            '"',
        ]
    )
).map("".join)


@given(RISKY)
def test_a_user_message_is_rendered_verbatim(text):
    html = re.sub('<span dir="ltr">|</span>', "", render_user_message(text, "ltr"))
    lines = re.findall('<div dir="...">([^<]*)(?:<br>)?</div>', html)
    assert "\n".join(map(unescape, lines)) == text


@given(RISKY)
def test_a_reply_has_no_script_image_or_script_link(text):
    html = render_reply(text, "ltr")
    assert set(re.findall(r"<(\w+)", html)) <= {"div", "p", "a", "br", "code", "pre", "blockquote"}
    assert 'href="javascript' not in html


@pytest.mark.parametrize(
    ("text", "page", "directions"),
    [
        ("Python زبان ساده\u200cای است", "ltr", ["rtl", "rtl"]),
        ("دو زبان:\n\n- Python\n- Java", "rtl", ["rtl"]),
        ("این جمله را بخوانید\n\nAzul fell-awen a medden", "rtl", ["rtl", "rtl", "ltr"]),
        ("Awal-a سلام d azul s tfarsit", "rtl", ["ltr", "ltr"]),
        ("بنویس `for item in range of all the items`", "ltr", ["rtl"]),
        ("۱۲۳", "rtl", ["rtl"]),
    ],
)
def test_a_block_has_the_direction_of_its_words(text, page, directions):
    assert re.findall('dir="(...)"', render_reply(text, page)) == directions


def test_typed_code_runs_left_to_right_in_a_persian_message():
    assert re.findall('<div dir="(...)"', render_user_message("این چیست؟\n```\n})\n```", "rtl")) == [
        "rtl",
        *["ltr"] * 3,
    ]


def test_only_letters_with_capitals_get_a_shift_key():
    assert "data-shift" in render_letter_keys("ɣ", Labels())
    assert "data-shift" not in render_letter_keys("\u200c", Labels())
