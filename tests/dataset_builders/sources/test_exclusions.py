import json
import unicodedata
import zipfile

import pytest

from tests.support.sources import fetch_location, read_source_texts, write_source_files
from tiwizi.errors import TiwiziError

PUBLIC, DIARY, LETTER = "Azul fell-awen.", "D awal uffir.", "Tabrat n tayri."


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_source_files(tmp_path / "texts", {"public.txt": PUBLIC, "private/diary.txt": DIARY})
    with zipfile.ZipFile(tmp_path / "texts/letters.zip", "w") as archive:
        archive.writestr("2020/letter.txt", LETTER)
    return tmp_path / "texts"


@pytest.mark.parametrize("location", ["texts", "./texts/", "{texts}"])
@pytest.mark.parametrize(
    "pattern",
    [
        *("private", "private/", "./private", "private/*", "private/**", "**/private/**", "PRIVATE"),
        *("diary.txt", "private/diary.txt", "./private/diary.txt", "private\\diary.txt", "*diary*"),
        *("texts/private/diary.txt", "./texts/private/", "texts/private/*.txt", "{texts}/private"),
        *("../{parent}/texts/private", "/private", "~/texts/private"),
    ],
)
def test_each_spelling_of_a_path_excludes_it(texts, location, pattern, monkeypatch):
    monkeypatch.setenv("HOME", str(texts.parent))
    pattern = pattern.format(texts=texts, parent=texts.parent.name)
    assert read_source_texts(location.format(texts=texts), exclude=pattern) == [LETTER, PUBLIC]


@pytest.mark.parametrize(
    "pattern", ["letters.zip", "*.zip", "texts/letters.zip", "letters.zip/2020", "letter.txt"]
)
def test_an_archive_or_its_member_is_excluded(texts, pattern):
    assert read_source_texts("texts", exclude=pattern) == [DIARY, PUBLIC]


def test_an_excluded_archive_is_not_opened(texts):
    (texts / "letters.zip").write_bytes(b"damaged")
    assert read_source_texts("texts", exclude="letters.zip") == [DIARY, PUBLIC]


def test_names_match_literally_and_in_any_normalization_form(texts):
    write_source_files(texts, {unicodedata.normalize("NFD", "Ḥmed [1].txt"): "Uffir."})
    assert "Uffir." not in read_source_texts("texts", exclude="Ḥmed [1].txt")


def test_a_leading_dot_anchors_a_pattern_at_the_root(texts):
    write_source_files(texts, {"diary.txt": "Uffir."})
    assert read_source_texts("texts", exclude="./diary.txt") == [LETTER, DIARY, PUBLIC]


def test_a_symbolic_link_does_not_restore_an_excluded_file(texts):
    (texts / "shortcut.txt").symlink_to(texts / "private/diary.txt")
    assert read_source_texts("texts", exclude="private") == [LETTER, PUBLIC]


@pytest.mark.parametrize("pattern", ["dairy.txt", "priv", "other/diary.txt", "/elsewhere/diary.txt", "", "."])
def test_a_pattern_that_matches_nothing_is_an_error(texts, pattern):
    with pytest.raises(TiwiziError, match=f"exclude pattern '{pattern}' matches no file"):
        fetch_location("texts", exclude=["letters.zip", pattern])


def test_a_pattern_may_match_a_file_that_would_not_be_read(texts):
    write_source_files(texts, {"photo.png": b"\x89PNG", ".git/config": "x"})
    assert len(read_source_texts("texts", exclude=["photo.png", ".git"])) == 3


def test_an_excluded_hub_file_is_not_downloaded(hub):
    hub.add("dataset", "o/d", {"a.txt": PUBLIC, "private/diary.txt": DIARY})
    assert read_source_texts("o/d", exclude="private/") == [PUBLIC]
    assert not any("diary" in request for request in hub.requests)


def test_the_flag_applies_to_all_sources_and_is_not_recorded(texts, cli):
    sources = sorted(f"texts/{path.name}" for path in texts.iterdir())
    options = ["--lang", "kab", "--license", "mit", "--identifier", "none", "--out", "out"]
    outcome = cli("build", *sources, *options, "--exclude", "dairy.txt")
    assert outcome.code == 1 and "'dairy.txt' matches no file (did you mean 'diary.txt'?)" in outcome.err
    outcome = cli("build", *sources, *options, "--exclude", texts / "private", "--exclude", "letters.zip")
    assert outcome.code == 0, outcome.err
    manifest = (texts.parent / "out/manifest.json").read_text()
    assert [source["name"] for source in json.loads(manifest)["inputs"]] == ["public.txt"]
    assert "letters" not in manifest and str(texts) not in manifest
    assert "leave no file" in cli("build", "texts", *options, "--exclude", "texts").err


def test_a_recipe_has_an_upper_case_suffix_and_patterns_relative_to_it(texts, cli, monkeypatch):
    recipe = "lang: kab\nidentifier: none\nsources: [{location: texts, exclude: texts/private}]"
    path = write_source_files(texts.parent, {"R.YAML": recipe})
    monkeypatch.chdir(texts / "private")
    assert cli("build", path, "--audit", "--exclude", "letters.zip").out.startswith("1 rows read")


def test_a_pattern_that_the_shell_expanded_is_rejected(texts, cli):
    write_source_files(texts, {"private/notes.txt": DIARY})
    expanded = ["texts/private/diary.txt", "texts/private/notes.txt"]
    outcome = cli("build", "--lang", "kab", "--out", "out", "--exclude", *expanded, "texts")
    assert outcome.code == 2 and "give it before --exclude" in outcome.err
