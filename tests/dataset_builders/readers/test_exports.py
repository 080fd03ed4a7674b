import bz2

import pytest

from tests.support.sources import (
    build_tarball,
    build_wiki_dump,
    fetch_location,
    read_source_rows,
    read_source_texts,
    write_source_files,
)
from tiwizi import textfiles
from tiwizi.dataset_builders.readers.mediawiki import extract_plain_text
from tiwizi.errors import TiwiziError

DATES = "\t\\N\t2020-01-01 10:00:00\n"
DETAILED = (
    f'1\tkab\t"Azul\tuser1{DATES}2\tkab\tYiwen\\\nsin\\\tkraḍ \\\\\t\\N{DATES}4\tkab\tIh.\tuser2{DATES}'
)


@pytest.mark.parametrize("block", [5, 50, 10**6])
def test_tatoeba_has_escapes_and_no_quoting(tmp_path, monkeypatch, block):
    monkeypatch.setattr(textfiles, "BLOCK_CHARACTERS", block)
    rows = read_source_rows(
        write_source_files(tmp_path, {"kab_sentences_detailed.tsv.bz2": bz2.compress(DETAILED.encode())})
    )
    assert rows.select("line", "text", "author").rows() == [
        (1, '"Azul', "user1"),
        (2, "Yiwen\nsin\tkraḍ \\", None),
        (4, "Ih.", "user2"),
    ]
    assert rows["url"][-1] == "https://tatoeba.org/sentences/show/4"


def test_a_broken_tatoeba_row_is_counted(tmp_path):
    rows = read_source_rows(
        write_source_files(tmp_path, {"kab_sentences_detailed.tsv": DETAILED + "5\tkab\tcut"})
    )
    assert rows.drop_nulls("problem").select("line", "problem").rows() == [(5, "ragged row")]


def test_links_give_translations_and_dangling_ones_are_ignored(tmp_path):
    files = {
        "kab_sentences.tsv": "1\tkab\tAzul.\n2\tkab\tIh.\n",
        "kab_sentences_detailed.tsv": f"1\tkab\tAzul.\tuser1{DATES}2\tkab\tIh.\tuser1{DATES}",
        "kab-fra_links.tsv": "1\t11\n1\t10\n2\t99\n98\t10\n",
        "fra_sentences.tsv": "10\tfra\tSalut.\n11\tfra\tBonjour.\n12\tfra\tNon.\n",
    }
    rows = read_source_rows(write_source_files(tmp_path, files))
    assert rows.select("text", "translation", "translation_language", "author").rows() == [
        ("Azul.", "Salut.", "fra", "user1"),
        ("Azul.", "Bonjour.", "fra", "user1"),
        ("Ih.", None, None, "user1"),
    ]
    assert fetch_location(tmp_path).input.licence == "cc-by-2.0-fr"


def test_no_file_beside_an_export_is_lost(tmp_path):
    files = {
        "kab_sentences.tsv": "1\tkab\tAzul.\n",
        "kab_sentences (1).tsv": "2\tkab\tIh.\n",
        "old/kab_sentences_detailed.tsv": f"3\tkab\tAla.\tuser1{DATES}",
        "links of my village.txt": "Ansuf.\n",
    }
    assert sorted(read_source_texts(write_source_files(tmp_path, files))) == [
        "Ala.",
        "Ansuf.",
        "Azul.",
        "Ih.",
    ]


@pytest.mark.parametrize(("mark", "quote"), [(",", ""), (";", ""), ("\t", '"')])
def test_an_export_that_a_spreadsheet_saved_keeps_its_license_and_credit(tmp_path, mark, quote):
    rows = [
        ("1", "kab", '"Azul, a ""gma""."', "user1"),
        ("2", "kab", "Ih.", "user2"),
        ("3", "fra", "Oui.", "x"),
    ]
    lines = (mark.join([f"{quote}{row[0]}{quote}", *row[1:], "\\N", "\\N"]) for row in rows)
    write_source_files(tmp_path, {"sentences_detailed.csv": "\n".join(lines), "links.csv": f"2{mark}3\n"})
    assert read_source_rows(tmp_path).select("text", "author", "translation").rows() == [
        ('Azul, a "gma".', "user1", None),
        ("Ih.", "user2", "Oui."),
    ]
    assert fetch_location(tmp_path).input.licence == "cc-by-2.0-fr"


def test_the_full_export_gives_one_language(tmp_path):
    files = {
        "sentences.csv": "1\teng\tYes.\n2\tkab\tIh.\n3\tpes\tبله.\n4\t\\N\t?\n",
        "links.csv": "1\t2\n2\t1\n",
    }
    assert read_source_rows(write_source_files(tmp_path, files)).select("text", "translation").rows() == [
        ("Ih.", "Yes.")
    ]
    assert read_source_texts(tmp_path, lang="fa") == ["بله."]


def test_a_table_that_only_looks_like_tatoeba_does_not_get_its_license(tmp_path):
    path = write_source_files(tmp_path, {"mine.tsv": "1\tkab\tAzul.\n2\tkab\tIh.\n"})
    assert fetch_location(path).input.licence == "unknown"
    assert read_source_rows(path).select("text", "url").rows() == [("Azul.", None), ("Ih.", None)]


def test_an_export_of_another_language_is_named(data):
    with pytest.raises(TiwiziError, match="no sentence that Tatoeba marks 'kab'"):
        read_source_rows(data / "formats/tatoeba")


SENTENCES = 'sentence_id\tsentence\tclips_count\na\t"""Azul,"" i d-yenna."\t1\nb\t\t0\nc\t"Ih" neɣ "ala"\t2\n'
CLIPS = "client_id\tsentence\tup_votes\tage\nspeaker1\tAnsuf.\t2\tteens\nspeaker2\tRagged\n"


def test_common_voice_is_unwrapped_only_where_validly_quoted(tmp_path):
    rows = read_source_rows(write_source_files(tmp_path, {"validated_sentences.tsv": SENTENCES}))
    assert rows.select("text", "problem").rows() == [
        ('"Azul," i d-yenna.', None),
        ("", "empty"),
        ('"Ih" neɣ "ala"', None),
    ]


def test_common_voice_is_not_hosted_again_and_no_speaker_is_carried(tmp_path):
    path = write_source_files(tmp_path, {"dev.tsv": CLIPS})
    terms = fetch_location(path, licence="cc0-1.0").input
    assert (terms.licence, terms.publishable) == ("cc0-1.0", False)
    assert read_source_rows(path)["problem"].to_list() == [None, "ragged row"]
    assert "speaker" not in read_source_rows(path).write_csv()


def test_a_common_voice_release_is_read_once(tmp_path):
    files = dict.fromkeys(("kab/train.tsv", "kab/invalidated.tsv", "kab/validated.tsv"), CLIPS)
    files |= {
        "kab/validated_sentences.tsv": SENTENCES,
        "kab/clips/a.mp3": "",
        "kab/reported.tsv": "sentence\nx\n",
    }
    source = fetch_location(write_source_files(tmp_path, {"cv.tar.gz": build_tarball(files)}))
    assert [part.name for part in source.parts] == ["kab/validated_sentences.tsv"]


def test_real_common_voice_has_line_breaks_inside_quotes(data):
    rows = read_source_rows(data / "formats/commonvoice")
    assert (rows.height, rows["problem"].null_count()) == (491, 491)


def test_a_dump_gives_articles_with_their_revision(tmp_path):
    pages = {
        "Tizi Wezzu": "'''Tizi Wezzu''' d [[tamdint]].[[Tugna:x|thumb|Tawlaft]]\n[[Taggayt:Timdinin]]",
        "Tizi": "#REDIRECT [[Tizi Wezzu]]",
        "Taggayt:Timdinin": "Umuɣ.",
        "Ilem": "{{Infobox|a=b}}",
    }
    path = write_source_files(tmp_path, {"dump.xml.bz2": bz2.compress(build_wiki_dump(pages).encode())})
    assert read_source_rows(path).select("document", "text", "problem").rows() == [
        ("Tizi Wezzu", "Tizi Wezzu d tamdint.", None),
        ("Ilem", "", "empty"),
    ]
    assert (
        read_source_rows(path)["url"][0] == "https://kab.wikipedia.org/w/index.php?title=Tizi_Wezzu&oldid=100"
    )
    assert fetch_location(path).input.licence == "cc-by-sa-4.0"
    assert (
        fetch_location(
            write_source_files(tmp_path, {"b.xml": build_wiki_dump(pages, "example.org")})
        ).input.licence
        == "unknown"
    )


def test_a_truncated_dump_is_an_error(tmp_path):
    with pytest.raises(TiwiziError, match="truncated"):
        read_source_rows(write_source_files(tmp_path, {"a.xml": build_wiki_dump({"A": "Azul."})[:-30]}))


@pytest.mark.parametrize(
    ("wikitext", "text"),
    [
        ("Adrar<ref name=a>Aɣbalu</ref> [[Ǧerǧer|n Ǧerǧer]].<!-- x -->", "Adrar n Ǧerǧer."),
        ("Yiwen.\n{| class=x\n|-\n| a || b\n|}\nSin.", "Yiwen.\nSin."),
        (
            "Bgayet ({{IPA|x}}) tesɛa {{formatnum:900}} ({{lang|fr|''Bougie''}}).",
            "Bgayet tesɛa 900 (Bougie).",
        ),
        ("[[Fichier:a.JPG|thumb|x [[y]]]]Azul&nbsp;ay [[:fr:Ami|amdakkel]] [[fr:Salut]]", "Azul ay amdakkel"),
        ("A.\n== B ==\n=== C ===\nD.\n== Wali ==\n* [[E]]\n* [https://example.org F]", "A.\nB\nC\nD."),
        ("__NOTOC__''Ur yemdil ara.<br>Sin.", "Ur yemdil ara.\nSin."),
    ],
)
def test_wikitext_leaves_only_prose(wikitext, text):
    assert extract_plain_text(wikitext) == text


def test_real_dumps_leave_no_markup(data):
    rows = read_source_rows(data / "formats/mediawiki")
    assert rows.height == 7
    assert not rows["text"].str.contains(r"\{\{|\}\}|\[\[|\]\]|<ref|\{\||thumb\||''").any()
