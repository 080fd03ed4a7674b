"""Releases and work directories among the sources."""

import shutil
from pathlib import Path

import pytest

from tests.support.corpora import build_corpus, generate_texts, write_source
from tests.support.sources import fetch_location, read_source_texts, write_source_files
from tiwizi.errors import TiwiziError

PUBLIC, SECRET = generate_texts(100), generate_texts(3, seed=1)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    private = write_source(directory / "diary", SECRET, private=True)
    return build_corpus(directory / "out", write_source(directory / "open", [*PUBLIC, PUBLIC[0]]), private)


@pytest.fixture
def release(original, tmp_path):
    return shutil.copytree(original.directory, tmp_path / "texts/out")


def make_archive(directory, archive_format, with_root):
    root = directory.parent if with_root else directory
    target = str(directory.parents[1] / "copy")
    return Path(shutil.make_archive(target, archive_format, root, directory.name if with_root else "."))


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("packing", [None, ("zip", True), ("zip", False), ("gztar", True)])
def test_a_copy_of_a_release_gives_its_default_config_and_stays_private(release, has_manifest, packing):
    if not has_manifest:
        (release / "manifest.json").unlink()
    location = make_archive(release, *packing) if packing else release
    assert sorted(read_source_texts(location)) == sorted(PUBLIC + SECRET)
    assert fetch_location(location, licence="cc-by-4.0").input.private


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("pattern", ["local", "local/data", "local/rejected", "local/data/default/*"])
def test_a_part_of_a_release_is_private(release, has_manifest, pattern):
    if not has_manifest:
        (release / "manifest.json").unlink()
    assert fetch_location(next(release.glob(pattern)), licence="cc-by-4.0").input.private


def test_a_shard_that_was_copied_elsewhere_is_private(release, tmp_path, capsys):
    write_source_files(tmp_path / "other", {"a.txt": "Azul."})
    shutil.copy(next(release.glob("local/data/default/*")), tmp_path / "other")
    assert fetch_location(tmp_path / "other", licence="cc-by-4.0").input.private
    assert "is treated as private" in capsys.readouterr().err


def test_a_zip_of_a_public_release_keeps_its_terms_and_splits(tmp_path):
    first = build_corpus(tmp_path / "a/out", write_source(tmp_path / "open", PUBLIC), splits={"test": 0.3})
    second = build_corpus(tmp_path / "b", str(make_archive(first.directory, "zip", True)))
    assert second.get_splits() == first.get_splits()
    assert second.manifest.inputs[0].publishable


@pytest.mark.parametrize("manifest", ["intact", "lost", "truncated", "newer", "zipped"])
def test_a_release_in_a_directory_is_skipped_and_reported(release, manifest, capsys):
    path = release / "manifest.json"
    match manifest:
        case "lost":
            path.unlink()
        case "truncated":
            path.write_text(path.read_text()[:50])
        case "newer":
            path.write_text('{"format": 99, "tiwizi": "9.0"}')
        case "zipped":
            make_archive(release, "zip", False).rename(release.with_suffix(".zip"))
            shutil.rmtree(release)
    write_source_files(release.parent, {"a.txt": "Azul."})
    assert read_source_texts(release.parent) == ["Azul."]
    assert "skipped Tiwizi's own output in out" in capsys.readouterr().err


@pytest.mark.parametrize(
    "manifest", ['{"name": "tiwizi"}', '{"tiwizi": "an association"}', '["tiwizi"]', '{"tiwizi": ']
)
def test_a_foreign_manifest_hides_nothing(tmp_path, hub, manifest):
    files = {"manifest.json": manifest, "a.txt": "Azul.", "app/manifest.json": manifest, "app/b.txt": "Ih."}
    assert read_source_texts(write_source_files(tmp_path / "texts", files)) == ["Azul.", "Ih."]
    hub.add("dataset", "o/d", files)
    assert read_source_texts("o/d") == ["Azul.", "Ih."]


def test_only_a_work_directory_with_our_files_is_skipped(tmp_path):
    ours = {"a.work/replies.jsonl": '{"text": "x"}', "b.work/checkpoints/0123456789ab/c/config.json": "{}"}
    assert read_source_texts(write_source_files(tmp_path, ours | {"field.work/notes.txt": "Azul."})) == [
        "Azul."
    ]


@pytest.mark.parametrize("member", ["a.json", "a.xlsx", "a.parquet", "a.docx", "a.txt"])
@pytest.mark.parametrize("keys", [{}, {"name": "mine"}])
@pytest.mark.parametrize("is_nested", [True, False])
def test_an_error_in_an_archive_names_the_archive_and_the_member(tmp_path, member, keys, is_nested):
    content = b'[{"text": ' if member.endswith("json") else b"caf\xe9 noir"
    write_source_files(tmp_path / "content", {member: content})
    archive = Path(shutil.make_archive(str(tmp_path / "texts/letters"), "zip", tmp_path / "content"))
    with pytest.raises(TiwiziError, match=rf"letters\.zip.*{member}") as error:
        read_source_texts(archive.parent if is_nested else archive, **keys)
    assert "archives" not in str(error.value)


def test_a_reviews_decisions_are_not_read_as_text(tmp_path):
    write_source(tmp_path / "open", PUBLIC)
    write_source(tmp_path / "corpus.decisions.private.jsonl", SECRET)
    assert sorted(read_source_texts(tmp_path)) == sorted(PUBLIC)
