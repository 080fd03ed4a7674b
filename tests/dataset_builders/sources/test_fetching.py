import hashlib
import pickle
import zipfile

import polars as pl
import pytest

from tests.support.sources import (
    build_tarball,
    build_wiki_dump,
    fetch_location,
    read_source_rows,
    read_source_texts,
    write_source_files,
)
from tiwizi.dataset_builders.readers import formats, read_parts
from tiwizi.dataset_builders.sources import Source, archives
from tiwizi.errors import TiwiziError
from tiwizi.manifest import Input, Manifest
from tiwizi.recipes import validate_recipe
from tiwizi.release import create_release


def test_a_directory_is_read_in_order_and_skipped_files_are_reported(tmp_path, capsys):
    files = {
        "b.TXT": "Sin.",
        "a/Ixef 1. Tazwara": "Yiwen.",
        "README.md": "x",
        ".git/config": "x",
        "~$a.xlsx": "x",
    }
    write_source_files(
        tmp_path, files | {"photo.png": b"\x89PNG", "blob": b"\x01\x02\xff\xfe\0\0\0\0", "c.doc": "x"}
    )
    assert read_source_rows(tmp_path).select("file", "text").rows() == [
        ("a/Ixef 1. Tazwara", "Yiwen."),
        ("b.TXT", "Sin."),
    ]
    assert "1 .doc, 1 .png, 1 without a suffix" in capsys.readouterr().err
    assert read_source_texts(tmp_path, files="*.txt") == ["Sin."]


def test_the_revision_is_the_content_hash_and_the_location_has_no_directory(tmp_path):
    path = write_source_files(tmp_path, {"a.txt": "Azul."})
    terms = fetch_location(path).input
    assert (terms.name, terms.location, terms.revision) == (
        "a.txt",
        "a.txt",
        hashlib.sha256(b"Azul.").hexdigest(),
    )
    with pytest.raises(TiwiziError, match="not to the recipe's sha256"):
        fetch_location(path, sha256="0" * 64)


def test_batches_are_bounded_and_parts_can_be_sent_to_another_process(tmp_path, monkeypatch):
    source = fetch_location(
        write_source_files(tmp_path, {f"{n}.txt": "Azul fell-awen.\n" * 100 for n in range(6)})
    )
    expected = pl.concat(source.batches())
    monkeypatch.setattr(formats, "BATCH_BYTES", 4000)
    assert 1 < len(list(source.batches())) < 6
    sent = pickle.loads(pickle.dumps(source.parts))
    assert pl.concat(rows for part in sent for rows in read_parts([part])).equals(expected)


def write_release(directory, **terms):
    with create_release(directory) as writer:
        writer.add_shard(pl.DataFrame({"text": ["Azul."]}), split="train", publishable=False)
        writer.add_shard(pl.DataFrame({"text": ["Other."]}), split="train", publishable=True, config="other")
        writer.finish(Manifest(kind="instructions", title="x", inputs=[Input(name="x", **terms)]))


def test_a_release_propagates_its_terms_and_is_skipped_inside_a_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tiwizi.release.render_card", lambda manifest: "")
    write_release(tmp_path / "out", licence="cc-by-nc-4.0", private=True)
    write_source_files(tmp_path, {"a.txt": "Ih.", "out.work/replies.jsonl": '{"text": "x"}'})
    assert read_source_texts(tmp_path) == ["Ih."]
    assert read_source_texts(tmp_path / "out") == ["Azul."]
    terms = fetch_location(tmp_path / "out", licence="cc0-1.0").input
    assert (terms.licence, terms.private) == ("cc-by-nc-4.0", True)


def test_a_format_license_covers_only_its_own_files(tmp_path):
    write_source_files(tmp_path, {"dump.xml": build_wiki_dump({"A": "Azul."}), "book.txt": "Ih."})
    assert fetch_location(tmp_path).input.licence == "unknown"
    assert fetch_location(tmp_path, licence="CC0").input.licence == "cc-by-sa-4.0"


def test_an_archive_cannot_write_outside_the_cache(tmp_path):
    path = write_source_files(
        tmp_path, {"a.tar.gz": build_tarball({"../../up.txt": "Azul.", f"{tmp_path}/abs.txt": "Ih."})}
    )
    assert sorted(read_source_texts(path)) == ["Azul.", "Ih."]
    assert all("archives" in part.path.resolve().parts for part in fetch_location(path).parts)
    assert not (tmp_path / "abs.txt").exists()


def test_archives_in_a_directory_are_read_up_to_the_size_limit(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as package:
        package.writestr("x/b.txt", "Azul.")
        package.writestr("__MACOSX/x/._b.txt", "x")
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 3)
    with pytest.raises(TiwiziError, match="over the limit"):
        fetch_location(tmp_path)
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 30)
    assert read_source_rows(tmp_path).select("file", "text").rows() == [("a.zip/x/b.txt", "Azul.")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.zip": "PK broken"}, "a.zip is damaged"),
        ({"a.tar.gz": build_tarball({"a.txt": "x" * 999})[:-40]}, "truncated|damaged"),
        ({"a.rtf": "PK"}, r"nothing to read \(1 .rtf\)"),
        ({"a.docx": "x"}, "not a Word document"),
        ({"a.txt": "café".encode("cp1252") + b" noir"}, "save the file as UTF-8"),
    ],
)
def test_an_invalid_file_error_names_the_source(tmp_path, files, cause):
    with pytest.raises(TiwiziError, match=f"^mine: .*({cause})"):
        read_source_rows(write_source_files(tmp_path, files), name="mine")


def test_a_missing_file_causes_no_hub_request(tmp_path, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    for location in ("texts/boook", "other/book.txt", "book"):
        with pytest.raises(TiwiziError, match=f"^{location}: no such file or directory$"):
            fetch_location(location)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"license": "mit"}, "did you mean 'licence'"),
        ({"licence": "cc-by-sa-4"}, "did you mean 'cc-by-sa-4.0'"),
        ({"encoding": "klingon"}, "not a text encoding"),
    ],
)
def test_an_invalid_source_key_is_explained(keys, cause):
    with pytest.raises(TiwiziError, match=cause):
        validate_recipe(Source, {"location": "a.txt", **keys}, "recipe")


def test_desktop_metadata_and_excluded_files_are_skipped_silently(tmp_path, capsys):
    metadata_files = {
        ".DS_Store": b"\0",
        "~$a.docx": b"\5",
        "Thumbs.db": b"\xd0",
        "desktop.ini": "x",
        "New.docx": b"",
    }
    write_source_files(tmp_path, metadata_files | {"drafts/b.txt": b"caf\xe9", "a.txt": "Azul."})
    assert read_source_texts(tmp_path, exclude="drafts/*") == ["Azul."]
    assert capsys.readouterr().err == ""
