import bz2
import gzip
import io
import lzma
import sys

import pyarrow as pa
import pytest

from tiwizi import textfiles
from tiwizi.errors import TiwiziError
from tiwizi.textfiles import open_text, read_lines, read_text, read_text_blocks

TEXT = "Azul fell-aneɣ.\nسلام\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_encoding_and_line_ending_gives_the_same_text(tmp_path, encoding, line_end):
    path = tmp_path / "a.txt"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT
    assert list(read_text_blocks(path)) == [(1, TEXT)]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".BZ2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_and_truncation_is_reported(tmp_path, suffix, compress):
    path = tmp_path / f"a.txt{suffix}"
    path.write_bytes(compress(TEXT.encode("utf-16")))
    assert read_text(path) == next(read_text_blocks(path))[1] == TEXT
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(TiwiziError, match="is truncated"):
        read_text(path)


def test_a_legacy_encoding_is_rejected_with_context_unless_specified(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("azul\ncafé noir\n".encode("cp1252"))
    with pytest.raises(TiwiziError, match=r"is not UTF-8 text \(byte 0xE9 after 'azul\\ncaf'"):
        read_text(path)
    with pytest.raises(TiwiziError, match="not UTF-8 text"):
        list(read_text_blocks(path))
    assert read_lines(path, "cp1252") == ["azul", "café noir"]


def test_standard_input_stays_open(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-16"))))
    with open_text(None) as text:
        assert text.read() == TEXT
    assert not sys.stdin.closed


def test_blocks_have_complete_lines_and_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "BLOCK_CHARACTERS", 5)
    (tmp_path / "a").write_text("ab\ncdef\n\ngh")
    assert list(read_text_blocks(tmp_path / "a")) == [(1, "ab\ncdef\n"), (3, "\ngh\n")]


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    for limit in ("BLOCK_CHARACTERS", "MAX_LINE_LENGTH", "MAX_UNSTREAMED_BYTES"):
        monkeypatch.setattr(textfiles, limit, 100)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"ok\n" + b"a" * 1000))
    with pytest.raises(TiwiziError, match="line 2, is over the limit"):
        list(read_text_blocks(tmp_path / "a.gz"))
    with pytest.raises(TiwiziError, match="read whole"):
        read_text(tmp_path / "a.gz")
