import json
import time

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.rules import Rewriter

normalize = Normalizer(load_profile("fa"))
without_prefilters = Rewriter(
    [{key: rule[key] for key in rule.keys() - {"when"}} for rule in normalize.rules]
)


def insert_half_spaces(text):
    """`^` stands for the half-space, which cannot be seen."""
    return text.replace("^", "\u200c")


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("مادر ها", "مادرها"),
        ("گل ها،", "گل^ها،"),
        ("گل ها", "گل^ها"),
        ("کتاب هایشان را", "کتاب^هایشان را"),
        ("بزرگ ترین خانه ای که دیده ام", "بزرگ^ترین خانه^ای که دیده^ام"),
        ("سریع تر و زود تر", "سریع^تر و زودتر"),
        ("نمی دانم کجا می روم.", "نمی^دانم کجا می^روم."),
        ("میخواهم بدانم چه میشود", "می^خواهم بدانم چه می^شود"),
        ("مي روم", "می^روم"),
        ("می^^روم ^به کتاب^ خانه^", "می^روم به کتاب خانه"),
        ("می^روم\u200f", "می^روم"),
        ("كتاب علي ٤٥", "کتاب علی ۴۵"),
        ("«كتاب علي را از من بگير»", "«کتاب علی را از من بگیر»"),
        ("«كتاب علي»", "«کتاب علی»"),
        ("\ufbfd", "ی"),
        ("۵ \ufdfc", "۵ ریال"),
        ("\ufeb3\ufefc\ufee1", "سلام"),
        ("\ufee3\ufbfd\ufead\ufeed\ufee1", "می^روم"),
        *((f"نامه{typed}ای و PDF{typed}ها", "نامه^ای و PDF^ها") for typed in "\xad\x1f¬\u200b\u200f\u202f"),
        ("سروده\xad\xad کیست¬؟ مادر\xadها", "سروده کیست؟ مادرها"),
        ("خانەی ما سادە است. ھمہ ڪتاب بزرګ", "خانه^ی ما ساده است. همه کتاب بزرگ"),
        (
            "\ufea7\ufec2\ufeeb\ufe8e \ufe91\ufeae\ufb92\ufeeb\ufe8e \ufe91\ufeaeف\ufeeb\ufe8e",
            "خط^ها برگ^ها برف^ها",
        ),
        ("\ufee3\ufbfdرود \ufeb7\ufbfd\ufe80 \ufea3\ufe98\ufee4\ufe8e\ufe70", "می^رود شیء حتماً"),
        ("سـلـــام  دوست", "سلام دوست"),
    ],
)
def test_repairs(raw, expected):
    assert normalize(insert_half_spaces(raw)) == insert_half_spaces(expected)


@pytest.mark.parametrize(
    "text",
    [
        "رئیس مسئله تأثیر مؤلف جزء خانهٔ خانۀ",
        "میدان میزان میوه میهن میدانی میگو",
        "جام می نوشید و می ناب خواست",
        "لباس تر و های و هوی",
        "گفته ای کاش",
        "نقیض p را ¬p می^نویسیم",
        "او گفت «ئەمە خانەی منە» و «یہ کتاب ہے»",
        "کت^اب و سوخت^و^ساز",
        "ﷺ ۞ ☃ 👩\u200d💻 ۱۴۰۰ هـ.ش",
        'ویتامین B12 و PDF^ها و 3.14 و "نقل" و a.b:c',
        "- یک\n    - دو  \n\n| ستون   | ستون |",
    ],
)
def test_correct_or_ambiguous_text_is_unchanged(text):
    assert normalize(insert_half_spaces(text)) == insert_half_spaces(text)


PROTECTED = [
    '```python\nif x:\n    print("x", 3.14, "كتاب ها  ي\u200f")\n```',
    "`علي ها`",
    'print("علي ها")',
    "https://a.io/v2/كتاب?q=٤",
    "$x_ي + ٤$",
    "$$\nي = ٢\n$$",
    r"\(ك^2\)",
    "«إنما الأعمال بالنيات»",
    '"العلم في الصغر كالنقش في الحجر"',
    "«رَبِّ زِدْنِي عِلْمًا»",
    "﴿لم يلد ولم يولد﴾",
]


@pytest.mark.parametrize("span", PROTECTED)
def test_code_addresses_maths_and_quoted_arabic_stay_byte_for_byte(span):
    assert normalize(f"كتاب ها {span} مي روم") == insert_half_spaces("کتاب^ها ") + span + insert_half_spaces(
        " می^روم"
    )


ARABIC_SENTENCES = [
    "إنما الأعمال بالنيات",
    "العلم في الصغر كالنقش في الحجر",
    "رَبِّ زِدْنِي عِلْمًا",
    "لم يلد ولم يولد",
    "السلام عليكم",
    "قل هو الله أحد",
    "ذهبت إلى السوق، فاشتريت ٣ كتب",
    "قال الكاتب: ها هو كتابي في مكتبة MIT الكبرى",
]


@pytest.mark.parametrize("sentence", ARABIC_SENTENCES)
@pytest.mark.parametrize(
    "template", ["{}", "كتاب ها.\n{}\nمي روم", "كتاب ها را گفت: {}. مي روم", "كتاب ها {} چرا مي روم"]
)
def test_unquoted_arabic_is_unchanged_and_the_persian_around_it_is_repaired(template, sentence):
    repaired_template = template.replace("كتاب ها", "کتاب^ها").replace("مي روم", "می^روم")
    assert normalize(template.format(sentence)) == insert_half_spaces(repaired_template).format(sentence)


@pytest.mark.parametrize(
    "text", ["اين كتاب فوق العاده زيبا است", "دكارت و كانت فيلسوف بودند.", "البته علي الان رسيد."]
)
def test_persian_with_arabic_loanwords_is_repaired(text):
    assert normalize(text) == text.translate(str.maketrans("يك", "یک"))


def test_real_arabic_keeps_its_letters_and_real_persian_gets_persian_ones(data):
    arabic, persian = (
        (data / f"langid/{code}_Arab.ntrex.txt").read_text(encoding="utf-8").splitlines()[::2]
        for code in ("arb", "fas")
    )
    assert sum(not set("یک").isdisjoint(normalize(line)) for line in arabic) < len(arabic) / 100
    typed_on_arabic_keyboard = [line.translate(str.maketrans("یک", "يك")) for line in persian]
    assert sum("ي" in normalize(line) for line in typed_on_arabic_keyboard) < len(persian) / 100


@pytest.mark.parametrize("code", ["ckb", "urd", "pus"])
def test_real_text_of_a_neighbor_keeps_its_letters(data, code):
    lines = (data / f"langid/{code}_Arab.ntrex.txt").read_text(encoding="utf-8").splitlines()[1::4]
    changed = [
        line for line in lines if any(normalize(line).count(item) != line.count(item) for item in "ەہګ")
    ]
    assert len(changed) <= len(lines) * 0.03


PIECES = [
    "می",
    "نمی",
    "ها",
    "ای",
    "روم",
    "خانه",
    "مادر",
    "ي",
    "ك",
    "ـ",
    "\ufbfd",
    "\u200c",
    "\u200f",
    "a",
    "،",
]


@given(
    st.lists(
        st.sampled_from([*PIECES, "في", "إن", "ە", "¬", "\xad", ".", " ", " ", "\n", "`", "«", "»", "$"]),
        max_size=14,
    ).map("".join)
)
def test_a_second_pass_changes_nothing_and_a_column_agrees(text):
    once = normalize(text)
    assert normalize(once) == once
    assert normalize.column(pl.Series([text]))[0] == once


@given(st.lists(st.sampled_from([*PIECES[:10], "\u200c", " ", "،", "\n"]), max_size=14).map("".join))
def test_no_letter_or_line_is_lost_and_prefilters_do_not_change_the_result(text):
    same = str.maketrans("يك", "یک", " \u200cـ")
    assert normalize(text).translate(same) == text.translate(same)
    assert normalize(text) == without_prefilters(text)


@pytest.mark.parametrize("piece", ["«ي", "$ي ", "\\[ي", "`ي\n", "ـ", '="ي', "می ", "ي a ", "بە ", "ب¬"])
def test_stray_delimiters_do_not_hang_it(piece):
    started = time.process_time()
    normalize(piece * 4000)
    assert time.process_time() - started < 10


def test_real_text_loses_no_letter(data):
    lines = (data / "fa/instructions-4007.jsonl").read_text(encoding="utf-8").splitlines()[::8]
    same = str.maketrans("يىك", "ییک", " \u200cـ")
    for line in lines:
        text = json.loads(line)["output"]
        assert normalize(text).translate(same) == text.translate(same)
