"""Font keys on disk: a book's editable key file, and a language's known legacy encodings."""

import shutil
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import ConfigDict, StringConstraints

from tiwizi.dataset_builders.pdf.datatypes import Book, Glyph
from tiwizi.decisions import DECISIONS_FILE_PATTERN, Decisions, LetterDecision, read_events
from tiwizi.errors import TiwiziError, check_format_version, suggest_choice
from tiwizi.profiles import Profile
from tiwizi.recipes import Recipe, read_yaml, validate_recipe
from tiwizi.utils.files import get_cache_directory, hash_path, hash_text, write_atomically

KEY_FILE_HEADER = """\
# Under each font: what the text layer says -> the letter that it stands for.
# Correct or add lines, then pass this file back with --keys. null marks an unsolved glyph, '#12' is glyph
# number 12 of its font, and an arrow before a mark puts it on the next letter. Put signs in quotes: '&': ɛ
"""

FONTS_FILENAME = "fonts.yaml"


class KeyFile(Recipe):
    """A key file: glyph mappings that a person can correct and pass back with `--keys`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    format: Literal[1] = 1
    """The version of the key file format."""
    book: str = ""
    """The name of the file that the keys were solved for."""
    sha256: str | None = None
    """The hash of that file. Without it, the keys apply to fonts of the same name in any book."""
    fonts: dict[str, dict[str, Annotated[str, StringConstraints(pattern=r"^\S{0,8}$")] | None] | None]
    """For each font, a map from glyph name to plaintext, or to null if it is unsolved."""

    def resolve_plaintexts(self, glyphs: Sequence[Glyph]) -> dict[int, str]:
        """Return the plaintexts that this file specifies, by index in `glyphs`."""
        if self.sha256:
            fonts = {glyph.font for glyph in glyphs}
            for font in self.fonts.keys() - fonts:
                raise TiwiziError(
                    f"{self.book} lacks the font '{font}' of its key file; {suggest_choice(font, fonts)}"
                )
        normalize = partial(unicodedata.normalize, "NFC")
        keys = {
            font: {normalize(name): plaintext for name, plaintext in (mapping or {}).items()}
            for font, mapping in self.fonts.items()
        }
        plaintexts = {}
        for index, glyph in enumerate(glyphs):
            key = keys.get(glyph.font, {})
            plaintext = next((key[name] for name in map(normalize, glyph.names) if name in key), None)
            if plaintext is not None:
                plaintexts[index] = plaintext
        return plaintexts


class ReviewedKey(KeyFile):
    """The letters that were chosen in `tiwizi review` for one book. They override those of a key file."""


def read_keys(path: str | Path | None) -> list[KeyFile]:
    """Read the key file or the review's decisions file at `path`, or all those in the directory `path`."""
    files = _list_key_files(path)
    decisions_files = [file for file in files if file.match(DECISIONS_FILE_PATTERN)]
    decisions = Decisions(event for file in decisions_files for event in read_events(file))
    keys = [_read_key_file(file) for file in files if file not in decisions_files]
    return [*keys, *build_reviewed_keys(decisions.letters.values())]


def _list_key_files(path: str | Path | None) -> list[Path]:
    if path is None:
        return []
    if not Path(path).is_dir():
        return [Path(path)]
    files = sorted(
        file
        for file in Path(path).iterdir()
        if file.suffix.lower() in (".yaml", ".yml") or file.match(DECISIONS_FILE_PATTERN)
    )
    if not files:
        raise TiwiziError(f"{path} contains no key file (*.yaml or *.yml)")
    return files


def build_reviewed_keys(letters: Iterable[LetterDecision]) -> list[ReviewedKey]:
    """Return a key for each book that one of `letters` belongs to."""
    books: dict[str, dict[str, Any]] = {}
    for letter in letters:
        book = books.setdefault(letter.sha256, {"book": letter.document, "fonts": {}})
        book["fonts"].setdefault(letter.font, {})[letter.glyph] = letter.letter
    return [ReviewedKey(sha256=sha256, **fields) for sha256, fields in books.items()]


def write_key_directory(path: str | Path | None, letters: Sequence[LetterDecision]) -> Path:
    """Return a cached directory for `read_keys` with both the key files at `path` and `letters`."""
    files = _list_key_files(path)
    lines = "".join(letter.model_dump_json() + "\n" for letter in letters)
    name = hash_text(repr([(file.name, hash_path(file)) for file in files]) + lines)[:16]
    directory = get_cache_directory(f"font-keys/{name}")
    for file in files:
        suffix = "" if file.match(DECISIONS_FILE_PATTERN) else ".yaml"
        with write_atomically(directory / (file.name + suffix)) as temporary_path:
            shutil.copyfile(file, temporary_path)
    with write_atomically(directory / f"{name}.decisions.jsonl") as temporary_path:
        temporary_path.write_text(lines, encoding="utf-8")
    return directory


def _read_key_file(path: Path) -> KeyFile:
    content = read_yaml(path)
    if isinstance(version := content.get("format"), int):
        check_format_version(version, 1, path)
    return validate_recipe(KeyFile, content, str(path))


def select_key(sha256: str, keys: Sequence[KeyFile]) -> KeyFile | None:
    """Return the one of `keys` for the book with hash `sha256`, or else the book-independent ones merged.

    The book's `ReviewedKey`, if there is one, overrides the glyphs that it lists.
    """
    key = _select_key_file(sha256, [key for key in keys if not isinstance(key, ReviewedKey)])
    reviewed = next((key for key in keys if isinstance(key, ReviewedKey) and key.sha256 == sha256), None)
    if not (key and reviewed):
        return key or reviewed
    merged = {font: (key.fonts.get(font) or {}) | (mapping or {}) for font, mapping in reviewed.fonts.items()}
    return key.model_copy(update={"fonts": key.fonts | merged})


def _select_key_file(sha256: str, keys: Sequence[KeyFile]) -> KeyFile | None:
    if matching := [key for key in keys if key.sha256 == sha256]:
        return matching[0]
    general = {font: mapping for key in keys if key.sha256 is None for font, mapping in key.fonts.items()}
    return KeyFile(fonts=general) if general else None


def write_key(book: Book, path: Path) -> None:
    """Write the solved keys of `book` to `path` as YAML."""
    fonts = {font.font: {entry.name: entry.plaintext for entry in font.entries} for font in book.fonts}
    content = KeyFile(book=book.name, sha256=book.sha256, fonts=fonts).model_dump()
    path.write_text(
        KEY_FILE_HEADER + yaml.safe_dump(content, allow_unicode=True, sort_keys=False), encoding="utf-8"
    )


class KnownFonts(Recipe):
    """A language's `fonts.yaml`: prior knowledge of its legacy fonts."""

    encodings: dict[str, dict[str, str]] = {}
    """Known legacy encodings by name, each a map from keystroke to letter."""
    stand_ins: dict[str, str] = {}
    """Characters that writers type in any font for a letter that their keyboard lacks."""
    older_letters: str = ""
    """Letters of older orthographies, which legacy fonts have besides the special letters."""
    also_spelt: dict[str, list[str]] = {}
    """Alternative spellings of a letter, the most common first."""
    quoted_languages: list[str] = ["fra_Latn", "eng_Latn"]
    """Codes of the foreign languages that the books quote."""
    telltale_words: list[str] = []
    """Frequent words without special letters, which identify the language in legacy text."""


def load_known_fonts(profile: Profile) -> KnownFonts:
    """Return the `fonts.yaml` of `profile`, or the defaults if it has none."""
    return _read_known_fonts(profile.directory / FONTS_FILENAME)


@cache
def _read_known_fonts(path: Path) -> KnownFonts:
    return validate_recipe(KnownFonts, read_yaml(path), str(path)) if path.is_file() else KnownFonts()
