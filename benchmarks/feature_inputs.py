"""The inputs of `benchmarks.features`, at one size.

The Kabyle is Tatoeba's test sets, with 14 books at the large size: not the corpus that `build` was tuned on.
The Persian is the end of the only instruction set that there is.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from tests.support.legacy_pdf import SPECIAL, Face, encipher_text, generate_key, typeset_book
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.textfiles import read_lines

T = TypeVar("T")


@dataclass
class Inputs:
    data: Path
    directory: Path
    size: str

    def select_by_size(self, small: T, large: T) -> T:
        return small if self.size == "small" else large

    def write_lines(self, name: str, lines: list[str]) -> str:
        (self.directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(self.directory / name)

    def _read_tatoeba(self, name: str) -> list[str]:
        return read_lines(self.data / "kab/parallel/tatoeba_challenge" / name)[
            : self.select_by_size(500, None)
        ]

    @cached_property
    def kabyle_lines(self) -> list[str]:
        books = self.select_by_size([], sorted(self.data.glob("kab/books/*.txt")))
        lines = [*self._read_tatoeba("fra-kab.kab"), *self._read_tatoeba("eng-kab.kab")]
        return lines + [line for book in books for line in read_lines(book)]

    @cached_property
    def kabyle(self) -> str:
        return self.write_lines("kabyle.txt", self.kabyle_lines)

    @cached_property
    def sources(self) -> list[str]:
        """The same lines as people have them: a workbook, a table and books."""
        french, english = self.directory / "french.xlsx", self.directory / "english.csv"
        pl.DataFrame({code: self._read_tatoeba(f"fra-kab.{code}") for code in ("kab", "fra")}).write_excel(
            french
        )
        pl.DataFrame({code: self._read_tatoeba(f"eng-kab.{code}") for code in ("kab", "eng")}).write_csv(
            english
        )
        return [str(french), str(english), *self.select_by_size([], [str(self.data / "kab/books")])]

    @cached_property
    def paragraphs(self) -> list[str]:
        # A legacy font lacks the letters whose code points it reuses.
        usable = re.compile(f"(?i)[a-nq-uw-z{SPECIAL} ,.?!-]+").fullmatch
        lines = list(filter(usable, map(Normalizer(load_profile("kab")), self._read_tatoeba("fra-kab.kab"))))
        return [" ".join(lines[start : start + 12]) for start in range(0, len(lines), 12)]

    @cached_property
    def legacy_pdf(self) -> str:
        return str(
            typeset_book(
                self.directory / "legacy.pdf", self.paragraphs, Face(generate_key(2027)), head="Tullisin"
            )
        )

    @cached_property
    def legacy_text(self) -> str:
        return self.write_lines(
            "legacy.txt", [encipher_text(text, generate_key(2027)) for text in self.paragraphs]
        )

    @cached_property
    def preferences(self) -> str:
        """Pairs that prefer a sentence's translation to that of the next sentence."""
        prompts, answers = (self._read_tatoeba(f"eng-kab.{code}")[::10][:41] for code in ("eng", "kab"))
        pairs = zip(prompts, answers, answers[1:], strict=False)
        rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
        return self.write_lines("preferences.jsonl", list(map(json.dumps, rows)))

    @cached_property
    def persian_rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in reversed(read_lines(self.data / "fa/instructions-4007.jsonl"))]

    def write_instructions(self, count: int) -> str:
        return self.write_lines("instructions.jsonl", list(map(json.dumps, self.persian_rows[:count])))

    @cached_property
    def persian_lines(self) -> list[str]:
        rows = self.persian_rows[: self.select_by_size(100, None)]
        return [line for row in rows for line in row["output"].splitlines()]
