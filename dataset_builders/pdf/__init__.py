"""Decodes books into Unicode paragraphs: PDFs in pre-Unicode fonts, and text copied out of such fonts.

Each font is treated as a substitution cipher whose symbols are its glyphs. The steps are:

1. `extraction` (with `fonts` and `layout`) or `legacy_text` reads the book as lines of ciphertext;
2. `glyph_classifier` or `arabic_shapes` scores each glyph's shape against reference typefaces;
3. `solver` finds each font's key from `priors` and `word_likelihood`, and `word_decoding` applies it;
   `font_screening` sets aside fonts of other scripts, and `arabic_solver` solves Arabic-script books;
4. `bidi`, `page_cleanup`, `notes`, `glossary` and `paragraphs` turn the deciphered lines into passages.

`decoder` runs step 3. The entry points are in `files`, for one book, and `books`, for many.
`scans` adds the lines of scanned pages before step 4.

This module has the cache of decoded books and reference glyphs. Any change to the package invalidates it.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tiwizi import __version__
from tiwizi.utils.files import get_cache_directory, write_atomically


def get_cache_path(name: str) -> Path:
    return get_cache_directory("books") / f"{_hash_code_version()}-{name}"


def ensure_cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of the cache entry `name`, creating it atomically with `write` if it is missing."""
    path = get_cache_path(name)
    if not path.exists():
        with write_atomically(path) as temporary_path:
            write(temporary_path)
    return path


@cache
def _hash_code_version() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + f"{__version__} {version('pymupdf')}".encode()).hexdigest()[:12]
