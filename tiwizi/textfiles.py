"""Opening users' text files, with byte-order marks, UTF-16, Windows line endings and compression."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tiwizi.errors import TiwiziError

BLOCK_CHARACTERS = 4_000_000
MAX_LINE_LENGTH = 32_000_000
MAX_UNSTREAMED_BYTES = 500_000_000
"""For formats that cannot be streamed."""


def _open_zstd(path: Path) -> io.BufferedReader:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(path, compression="zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], object]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without its compression suffix: `a.tsv.bz2` gives `a.tsv`."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open `path` as a binary stream, decompressed according to its suffix."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        stream = cast(BinaryIO, decompress(path)) if decompress else path.open("rb")
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
        raise TiwiziError(f"cannot read {path}: {cause}") from error
    with stream:
        try:
            yield stream
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            # Decompressors set no errno; an error with one (a full disk, a closed pipe) is the caller's.
            if not decompress or getattr(error, "errno", None):
                raise
            raise TiwiziError(f"{path} is truncated or is not a {path.suffix} file: {error}") from error


@contextmanager
def open_text(path: Path | None, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """Open `path`, or standard input for None, with universal newlines. `encoding` defaults to Unicode."""
    with open_bytes(path) if path else nullcontext(sys.stdin.buffer) as stream:
        buffered = io.BufferedReader(cast(io.RawIOBase, stream))
        text = io.TextIOWrapper(buffered, encoding or json.detect_encoding(buffered.peek(4)[:4]), errors)
        try:
            yield text
        except UnicodeDecodeError as error:
            context = error.object[: error.start][-30:].decode(text.encoding, "ignore")
            raise TiwiziError(
                f"{path or 'standard input'} is not {(encoding or error.encoding).upper()} text "
                f"(byte 0x{error.object[error.start]:02X} after {context!r}): "
                + ("it is in another encoding" if encoding else "save the file as UTF-8")
            ) from error
        finally:
            text.detach().detach()  # The wrappers would otherwise close standard input.


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Read the text file at `path`, which may be compressed. Without `encoding`, it must be Unicode."""
    path = Path(path)
    reject_oversized(path, path.stat().st_size if path.is_file() else 0)
    blocks, size = [], 0
    with open_text(path, encoding) as text:
        while block := text.read(BLOCK_CHARACTERS):
            blocks.append(block)
            reject_oversized(path, size := size + len(block))
    return "".join(blocks)


def reject_oversized(path: Path, size: int) -> None:
    """Raise if `size`, the bytes in `path`, exceeds `MAX_UNSTREAMED_BYTES`."""
    if size > MAX_UNSTREAMED_BYTES:
        raise TiwiziError(
            f"{path} is over the limit of {MAX_UNSTREAMED_BYTES // 10**6} MB for a file that is read whole: "
            "split it"
        )


def read_text_blocks(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Stream `path` as blocks of complete lines, each preceded by the number of its first line."""
    line, previous = 1, ""
    with open_text(path, encoding) as text:
        while block := text.read(BLOCK_CHARACTERS):
            line += previous.count("\n")
            rest = "" if block.endswith("\n") else text.readline(MAX_LINE_LENGTH)
            if len(rest) == MAX_LINE_LENGTH:
                long_line = line + block.count("\n")
                raise TiwiziError(
                    f"{path}, line {long_line}, is over the limit of {MAX_LINE_LENGTH:,} characters"
                )
            previous = block + rest
            yield line, previous if previous.endswith("\n") else previous + "\n"


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Return the lines of `path`. Unlike `str.splitlines`, this does not split at form feeds or U+2028."""
    text = read_text(path, encoding)
    return text.removesuffix("\n").split("\n") if text else []
