import textwrap
import time

import polars as pl
import pytest

from tests.support.corpora import KABYLE, generate_texts
from tiwizi.dataset_builders.readers import Part, ReadOptions, formats, read_parts
from tiwizi.dataset_builders.readers.formats import merge_small_files
from tiwizi.dataset_builders.readers.parallel import attach_translations
from tiwizi.profiles import load_profile

LEGACY = "Ur êemmle$ ara ad qqime$ deg uxxam n baba d yemma, acku ad d-yas $er taddart ad iêemmel akk."
CONTENTS = [
    "\n".join(KABYLE).encode(),
    "\r\n\r\n".join(f"- {text}" for text in KABYLE).encode("utf-8-sig"),
    b" \n\n",
    "\n".join(KABYLE).encode("utf-16"),
    b"",
    textwrap.fill(" ".join(generate_texts(40)), 60).encode(),
    f"\n{KABYLE[0]}\n".encode(),
    f"{LEGACY}\n{LEGACY}".encode(),
    "\n".join([*KABYLE, LEGACY]).encode(),
    KABYLE[1].lower().encode(),
]


def write_parts(directory, contents, **options):
    parts = []
    for index, content in enumerate(contents):
        (path := directory / f"{index}.txt").write_bytes(content)
        parts.append(Part(path, path.name, "text", ReadOptions(**options), load_profile("kab")))
    return parts


@pytest.mark.parametrize("options", [{}, {"continuous": False, "wrapped": False}])
def test_files_give_the_same_rows_together_as_alone(tmp_path, options):
    parts = write_parts(tmp_path, CONTENTS, **options)
    alone = pl.concat(rows for part in parts for rows in read_parts([part]))
    assert pl.concat(read_parts(parts)).equals(alone)
    assert not alone["text"].str.contains("$", literal=True).any()


def test_plain_files_are_merged_up_to_the_byte_limit(tmp_path):
    parts = write_parts(tmp_path, CONTENTS[:1] * 20)
    assert [rows.height for rows in merge_small_files(parts, 10 * parts[0].size)] == [50, 50]


def test_a_file_is_divided_into_batches_whatever_precedes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_BATCH_ROWS", 7)
    monkeypatch.setitem(formats._READERS, "word", lambda _: [pl.DataFrame({"text": KABYLE, "line": 1})] * 3)
    parts = [Part(tmp_path, name, "word", ReadOptions(), load_profile("kab")) for name in "ab"]
    sizes = [rows.filter(file="b").height for rows in read_parts(parts)]
    assert [size for size in sizes if size] == [rows.height for rows in read_parts(parts[1:])] == [10, 5]


def test_translations_are_found_among_thousands_of_files_in_linear_time(tmp_path):
    profile, options = load_profile("kab"), ReadOptions()
    names = [f"kab/{index}.{code}.txt" for index in range(2000) for code in ("fr", "kab")]
    started = time.process_time()
    parts = attach_translations([Part(tmp_path / name, name, "text", options, profile) for name in names])
    assert [part.companions for part in parts] == [(tmp_path / name,) for name in names[::2]]
    assert time.process_time() - started < 5
