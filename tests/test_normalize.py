import subprocess
import sys
import unicodedata

import polars as pl
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.normalize import ChatRespeller, Normalizer, normalize_lines
from tiwizi.profiles import load_profile
from tiwizi.rules import Rewriter

KABYLE = load_profile("kab")
normalize, respell = Normalizer(KABYLE), ChatRespeller(KABYLE)
EDGE_CASE_CHARACTERS = [
    *"adgiostTKεγΣΓԐɤğĞţŢțɣḍ&∑-‑– \t\n\r\xa0\xad\u200b\u200c\u0323\u034e\u0306ﬁλ=.",
    "yas",
    "www.",
    "d-",
]
texts = st.lists(st.sampled_from(EDGE_CASE_CHARACTERS) | st.characters(codec="utf-8"), max_size=25).map(
    "".join
)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("aεdaw aԑdaw ɤer γer Σli Γef Ԑica ∑li tarbaєt", "aɛdaw aɛdaw ɣer ɣer Ɛli Ɣef Ɛica Ɛli tarbaɛt"),
        ("i γ-d-yenna, yenna-γ, a\uf065daw", "i ɣ-d-yenna, yenna-ɣ, aɛdaw"),
        ("yeğğa zzwağ ğğiɣ lğameɛ iğa Ğerğer Lḥağ", "yeǧǧa zzwaǧ ǧǧiɣ lǧameɛ iǧa Ǧerǧer Lḥaǧ"),
        ("yeţţak yeţak tideţ tideţ-ik ack-iţ yewwi-ţ", "yettak yettak tidet tidet-ik ack-itt yewwi-tt"),
        ("Ţţuɣ Ţxil-k YEŢŢAK TIDEŢ yețțak", "Ttuɣ Ttxil-k YETTAK TIDET yettak"),
        ("s&iɣ &eggu cṛe& Tes&a", "sɛiɣ ɛeggu cṛeɛ Tesɛa"),
        ("\uf0b7\tAzul\n\uf0a7 Ansuf", "• Azul\n• Ansuf"),
        ("tiﬁnaɣ yeﬀeɣ", "tifinaɣ yeffeɣ"),
        ("ad\u0323ar Leqṣ\u0323er c\u030cc\u030c", "aḍar Leqṣer čč"),
        ("\ufeffta\xadmurt\u200b \u200eyel\u200cha", "tamurt yelha"),
        (
            "ɣer‑sen yuɣ–itent fell- as tigawt -agi ad d- yusa",
            "ɣer-sen yuɣ-itent fell-as tigawt-agi ad d-yusa",
        ),
        ("  azul \xa0\tfell-ak \r\n tura\u2028kan ", "azul fell-ak\ntura kan"),
    ],
)
def test_repairs(raw, expected):
    assert normalize(raw) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Ad d-yenna-yas m'ara yaweḍ ɣer Tizi Wezzu: ḌḤṚṢṬẒČǦƐƔ.",
        "γεια σου, Σωκράτης, λόγος-nni, ε > 0, ∑x, γ-globuline",
        "Erdoğan dağ yağmur değil DEĞİL ağabey olduğu Ağrı eğitim öğretmen gideceğim Tuğrul",
        "L'Algérie d'Aït Ahmed, où l'œuvre coûte 3 € ; Paris–Alger, pré- et post-colonial",
        "Constanţa, naţional",
        "R&D AT&T Q&a rock&roll &quot; Tom & Mary a=b&cd=e https://a.io/?aa&ii",
        "Yenna - d acu? Yenna -d acu?",
        'Aru:\n```python\nif x:\n    print("aεdaw",  3.14)\n```',
        "می\u200cروم 👩\u200d🌾 m² ½",
    ],
)
def test_correct_text_is_unchanged(text):
    assert normalize(text) == text


@given(texts)
def test_a_second_pass_changes_nothing(text):
    once = normalize(text)
    assert normalize(once) == once
    assert unicodedata.is_normalized("NFC", once)


@given(st.lists(texts.map(lambda text: regex.sub("[\r\n]", "", text)), max_size=5))
def test_lines_are_neither_joined_nor_split(lines):
    text = "\n".join(lines)
    assert normalize(text).count("\n") == text.count("\n")


@settings(max_examples=60)
@given(st.lists(st.text(KABYLE.letters + "AɣḌƐ", min_size=1, max_size=8), min_size=1, max_size=6), st.data())
def test_standard_spelling_is_restored_from_any_unicode_form(words, data):
    text = " ".join(words)
    stored = [
        data.draw(st.sampled_from([letter, unicodedata.normalize("NFD", letter) + "\xad"])) for letter in text
    ]
    assert normalize(text) == normalize("".join(stored)) == text


@given(texts)
def test_prefilters_do_not_change_the_result(text):
    without_prefilters = Rewriter(
        [{key: rule[key] for key in rule.keys() - {"when"}} for rule in normalize.rules]
    )
    assert normalize(text) == without_prefilters(text)


@given(st.lists(texts, min_size=1, max_size=5))
def test_a_column_is_repaired_as_its_rows_are(rows):
    assert normalize.column(pl.Series(rows)).to_list() == [normalize(row) for row in rows]


def test_chat_spelling():
    assert respell("Ɣur-k, ad d-yečč cḥal, a Ɛli, 1990-1995") == "Ghurk, ad dyechch chhal, a 3li, 1990-1995"
    assert respell("achu tchid") == "achu tchid"


@given(st.lists(st.text("acChčɣƐḥ- 1", max_size=12), min_size=1, max_size=5))
def test_a_column_is_respelled_as_its_rows_are(rows):
    assert respell.column(pl.Series(rows)).to_list() == [respell(row) for row in rows]


def test_the_command_writes_one_line_per_input_line():
    command = [sys.executable, "-m", "tiwizi", "normalize", "--lang", "kab"]
    process = subprocess.run(
        command, input="γer\r\n\n\u200b\na\x0cb\u2028c\nε".encode(), capture_output=True, check=True
    )
    assert process.stdout.decode().split("\n") == ["ɣer", "", "", "a b c", "ε"]


def test_no_lookalike_is_left_in_a_word_of_the_real_books(data):
    text = normalize(
        "\n".join(path.read_text(encoding="utf-8") for path in (data / "kab/books").glob("*.txt"))
    )
    assert len(text) > 1_000_000
    assert regex.findall(r"\p{Latin}[εγΣΓԐԑɤğţ]|[εγΣΓԐԑɤğţ]\p{Latin}", text) == []


def test_a_closed_multiline_code_fence_is_unchanged():
    code = ["```python\n", "    aεdaw  = 1\n", "```\n"]
    lines = ["γer\n", *code, "γer\n", "```\n", "γer"]
    assert list(normalize_lines(lines, "kab")) == ["ɣer\n", *code, "ɣer\n", "```\n", "ɣer"]


def test_a_table_keeps_its_tabs(cli, tmp_path):
    (tmp_path / "a.tsv").write_text("γer \t\taεdaw\n", encoding="utf-8")
    assert cli("normalize", "--lang", "kab", tmp_path / "a.tsv").out == "ɣer\t\taɛdaw\n"


def test_chat_spelling_skips_urls():
    respell, texts = ChatRespeller(load_profile("kab")), ["Ɣur-k https://a.com/c-d", "Ɣur-k"]
    expected = ["Ghurk https://a.com/c-d", "Ghurk"]
    assert respell.column(pl.Series(texts)).to_list() == list(map(respell, texts)) == expected
