import io
import zipfile

import pytest

from tests.support.sources import read_source_rows, read_source_texts, write_source_files
from tiwizi.errors import TiwiziError

# Model-written.
PARAGRAPHS = [
    "Mi d-yuɣal xali seg yiger, yewwi-d yid-s tazart d uzemmur. Nekk d gma nella netturar deg ufrag n uxxam.",
    "Yemma tessewwa-d imensi, tessawel-aɣ-d ad nekcem. Nečča, neswa, syin akin nesla i tmacahut n setti.",
    "Azekka-nni nekker zik, nuli ɣer udrar akken ad d-nawi isɣaren uqbel ad d-taweḍ tegrest.",
]
PAGE = """<!DOCTYPE html><html><head><meta charset="{charset}"><title> Ass n ssuq </title>
<link rel="canonical" href="https://example.org/ssuq"><script>var text = "Azul";</script></head><body>
<ul class="menu"><li><a href="/">Asebter agejdan</a></li><li><a href="/a">Imagraden</a></li></ul>
<div id="content"><p>{0}<sup><a href="#n1">[1]</a></sup></p><p style="display: none">Yeffer.</p>
<p><span>{1}</span></p><p>{2}</p></div>
<div id="comments"><div class="message"><b class="author">Isem</b><p>Tanemmirt ɣef umagrad.</p></div></div>
<footer>Akk izerfan ttwaḥerzen.</footer></body></html>"""


def build_epub(chapters, **members):
    items = "".join(
        f'<item id="{name}" href="text/{name}%201.xhtml" media-type="application/xhtml+xml"'
        + (' properties="nav"/>' if name == "nav" else "/>")
        for name in sorted(chapters)
    )
    spine = "".join(f'<itemref idref="{name}"/>' for name in chapters)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        package.writestr(
            "META-INF/container.xml", '<container><rootfile full-path="book/a.opf"/></container>'
        )
        package.writestr(
            "book/a.opf",
            '<package xmlns="http://www.idpf.org/2007/opf"><metadata xmlns:dc="dc"><dc:title>Adlis</dc:title>'
            f"</metadata><manifest>{items}</manifest><spine>{spine}</spine></package>",
        )
        for name, body in chapters.items():
            page = (
                f'<?xml version="1.0" encoding="utf-8"?><html><head><title/></head><body>{body}</body></html>'
            )
            package.writestr(f"book/text/{name} 1.xhtml", page)
        for name, content in members.items():
            package.writestr(f"META-INF/{name}.xml", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "charset", "encoding"),
    [("a.html", "utf-8", "utf-8"), ("a.htm", "iso-8859-1", "latin-1"), ("a.php", "iso-8859-1", "utf-8")],
)
def test_a_web_page_gives_its_main_text(tmp_path, name, charset, encoding):
    paragraphs = [*PARAGRAPHS[:2], "« Azul » i d-yenna. " + PARAGRAPHS[2]]
    page = PAGE.format(*paragraphs, charset=charset).encode(encoding, "xmlcharrefreplace")
    rows = read_source_rows(write_source_files(tmp_path, {name: page}))
    assert rows["text"].to_list() == paragraphs
    assert set(rows.select("title", "url", "chat").rows()) == {
        ("Ass n ssuq", "https://example.org/ssuq", False)
    }


def test_a_short_page_keeps_its_paragraphs_apart_and_an_empty_one_is_reported(tmp_path):
    files = {"a.html": "<nav>Umuɣ</nav><p>Azul fell-awen.</p><p>Amek tellam?</p>", "b.html": "<html></html>"}
    rows = read_source_rows(write_source_files(tmp_path, files))
    assert rows.select("text", "problem").rows() == [
        ("Azul fell-awen.", None),
        ("Amek tellam?", None),
        ("", "no main text"),
    ]


@pytest.mark.parametrize(
    "message",
    [
        '<div class="message default clearfix"><div class="pull_right date details">10:02</div>'
        '<div class="from_name">Isem</div><div class="text">{}</div></div>',
        '<section class="_a6-g"><h2 class="_2ph_ _a6-h">Isem</h2><div class="_a6-p">{}</div>'
        '<footer class="_a6-o">Jan 3, 2024</footer></section>',
        '<div class="chatlog__message"><span class="chatlog__author">Isem</span><div>{}</div></div>',
    ],
)
def test_a_chat_that_was_exported_as_html_gives_private_messages(tmp_path, message):
    page = f"<html><body>{''.join(map(message.format, PARAGRAPHS))}</body></html>"
    rows = read_source_rows(write_source_files(tmp_path, {"messages.html": page}))
    assert rows.select("text", "chat").rows() == [(text, True) for text in PARAGRAPHS]


@pytest.mark.parametrize(
    "head",
    [
        '<meta name="generator" content="Tiwizi">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:">"""
        "<title>a.pdf: font keys</title>",
    ],
)
def test_a_report_of_tiwizi_is_not_read(tmp_path, head):
    assert read_source_texts(write_source_files(tmp_path, {"a.html": f"{head}<p>{PARAGRAPHS[0]}"})) == []


def test_subtitles_without_speech_give_no_rows(tmp_path):
    files = {"a.vtt": "WEBVTT\n", "b.srt": "1\n00:00:01,000 --> 00:00:02,000\n[aẓawan]\n"}
    assert read_source_texts(write_source_files(tmp_path, files)) == []


def test_an_epub_is_read_in_spine_order_with_its_notes_marked(tmp_path):
    chapters = {
        "nav": "<p>Agbur</p>",
        "two": '<h1>Ixef</h1><p><b>T</b>amella<a epub:type="noteref" href="n.xhtml#1">a</a> n\n'
        '<span epub:type="pagebreak">12</span><a id="x"/>yemma<sup>136</sup>: 9&nbsp;m<sup>2</sup>.</p>'
        '<aside epub:type="footnote"><p>Awal aqbur.</p></aside>',
        "one": "<div>Yiwen wafir,<br/>D wayeḍ.</div>",
    }
    rows = read_source_rows(write_source_files(tmp_path, {"a.epub": build_epub(chapters)}))
    assert rows.select("text", "kind").rows() == [
        ("Ixef", None),
        ("Tamella n yemma: 9 m².", None),
        ("Awal aqbur.", "note"),
        ("Yiwen wafir,", None),
        ("D wayeḍ.", None),
    ]
    assert set(rows.select("title", "continuous").rows()) == {("Adlis", True)}


SRT = """1
00:00:01,000 --> 00:00:04,000
{\\an8}Mi d-yuɣal xali
<font color="red">Yidir</font> seg yiger,

2
00:00:04,100 --> 00:00:06,000
yewwi-d...

3
00:00:06,100 --> 00:00:08,000
<i>...tazart.</i>
4
00:00:09,000 --> 00:00:11,000
- Anwa
- [tawwurt] D nekk &amp; gma

5
00:00:31,000 --> 00:00:32,000
(aẓawan)
ar tufat
"""
VTT = """WEBVTT - Asaru

STYLE
::cue { color: red }

00:01.000 --> 00:04.000 align:start
<v Isem>Mi<00:00:01.500><c> d-yuɣal</c><00:00:02.000><c> xali Yidir seg yiger,</c>

NOTE Ad t-nsuqqel azekka.

second-cue
00:04.000 --> 00:08.000
Mi d-yuɣal xali Yidir seg yiger,
yewwi-d tazart.

00:09.000 --> 00:11.000
- Anwa
- D nekk &amp; gma

00:31.000 --> 00:32.000
♪ ar tufat ♪
"""


@pytest.mark.parametrize(
    ("name", "content"), [("a.srt", SRT), ("a.vtt", VTT), ("a.srt.txt", SRT)], ids=range(3)
)
def test_subtitles_give_sentences_across_cues(tmp_path, name, content):
    path = write_source_files(tmp_path, {name: content.replace("\n", " \r\n").encode("utf-8-sig")})
    assert read_source_texts(path) == [
        "Mi d-yuɣal xali Yidir seg yiger, yewwi-d tazart.",
        "Anwa",
        "D nekk & gma",
        "ar tufat",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.epub", b"PK\x03\x04", "not an EPUB book"),
        ("a.epub", build_epub({"a": ""}, encryption='<a><b URI="book/text/a%201.xhtml"/></a>'), "DRM"),
        ("a.srt", "Azul fell-awen.\n", "no subtitle times"),
        ("a.ftl", "open-file = Ldi afaylu\n", r"\.ftl"),
        ("a.tex", "\\section{Azul}\n", r"\.tex"),
    ],
    ids=range(5),
)
def test_an_unusable_file_is_an_error_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(TiwiziError, match=message):
        read_source_rows(write_source_files(tmp_path, {name: content}))


@pytest.mark.parametrize(
    ("name", "keys"), [("a.sentences", {"format": "text"}), ("a.kab", {}), ("1. Ass n ssuq", {})]
)
def test_text_needs_a_language_suffix_no_suffix_or_the_format_option(tmp_path, name, keys):
    assert read_source_texts(write_source_files(tmp_path, {name: PARAGRAPHS[0]}), **keys) == PARAGRAPHS[:1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('<p>Azul<a href="#n">a</a> a gma<sup>2,3</sup><a href="#n">†</a>.</p>', ("Azul a gma.", None)),
        ('<p>Azul<span class="pagenum">[Pg 3]</span> a gma.<button>Nɣel</button></p>', ("Azul a gma.", None)),
        ('<p>Wali ixef wis <a href="#c">3</a> n udlis.</p>', ("Wali ixef wis 3 n udlis.", None)),
        ('<p id="v1"><a href="#v1">1</a> Di tazwara.</p>', ("Di tazwara.", None)),
        ('<div hidden="until-found">Azul.</div><p hidden>Yeffer.</p>', ("Azul.", None)),
        ('<p id="n1"><a href="a.xhtml#r1">1</a>. Awal aqbur.</p>', ("Awal aqbur.", "note")),
        ('<p><sup><a href="#r1">1</a></sup> Awal aqbur.</p>', ("Awal aqbur.", "note")),
        ('<ol class="footnotes"><li>Awal aqbur. <a href="#r">↩\ufe0e</a></li></ol>', ("Awal aqbur.", "note")),
    ],
)
def test_notes_and_navigation_are_recognized_without_epub_3_roles(tmp_path, body, expected):
    contents = '<h1>Agbur</h1><p><a href="a">Ixef amezwaru</a></p><p><a href="b">Ixef wis sin</a> 12</p>'
    book = build_epub({"contents": contents, "one": body})
    rows = read_source_rows(write_source_files(tmp_path, {"a.epub": book}))
    assert rows.select("text", "kind").rows() == [expected]


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("Iluleɣ deg\n1962", ["Iluleɣ deg 1962"]),
        ("ƐLI: Anda tellam?", ["Anda tellam?"]),
        ("- Ih. - Ala.", ["Ih.", "Ala."]),
        ("[tawwurt\ntemdel] Anwa?", ["Anwa?"]),
        ("<v Yidir>Azul</v>\n<v Tasa>Amek</v>\n<v Tasa>tellam?", ["Azul", "Amek tellam?"]),
    ],
)
def test_cues_are_read_in_time_order_with_one_row_per_speaker(tmp_path, cue, expected):
    content = f"1\n00:00:30,000 --> 00:00:31,000\nAr tufat.\n\n2\n00:00:01,000 --> 00:00:02,000\n{cue}\n"
    assert read_source_texts(write_source_files(tmp_path, {"a.srt": content})) == [*expected, "Ar tufat."]
