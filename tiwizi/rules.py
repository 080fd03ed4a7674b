"""Text rewriting from rules that are plain data, so that a Space can apply them without installing Tiwizi.

A rule is a mapping with the keys:

- `find`: a pattern for the `regex` package;
- one of `replace` (a template), `table` (from the matched text to its replacement) and `form` (a Unicode
  normal form for the match);
- `when`, optional: a prefilter, without look-around, that matches in every text that the rule would change.
  Polars searches a column for it, so that only the few rows that need the rule become Python strings.

The rules are applied in order, and again until the text no longer changes.
"""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import regex

if TYPE_CHECKING:
    import polars as pl

Rule = Mapping[str, Any]
MAX_PASSES = 20
"""Correct rules converge in two or three passes; this bounds rules that undo each other."""


def _compile_rule(rule: Rule) -> Callable[[str], str]:
    substitute = partial(regex.compile(rule["find"]).sub, concurrent=False)  # Keeping the GIL is faster.
    if "table" in rule:
        return partial(substitute, lambda match: rule["table"].get(match[0], match[0]))
    if "form" in rule:
        return partial(substitute, lambda match: unicodedata.normalize(rule["form"], match[0]))
    return partial(substitute, rule["replace"])


class Rewriter:
    """Applies `rules` to a text until it no longer changes."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = [dict(rule) for rule in rules]
        self._steps = [(rule.get("when", ""), _compile_rule(rule)) for rule in rules]
        self._prefiltered_steps = [(regex.compile(when).search, rewrite) for when, rewrite in self._steps]

    def __call__(self, text: str) -> str:
        unchanged_count = 0
        for _ in range(MAX_PASSES):
            for may_apply, rewrite in self._prefiltered_steps:
                if may_apply(text) and (rewritten := rewrite(text)) != text:
                    text, unchanged_count = rewritten, 0
                elif (unchanged_count := unchanged_count + 1) == len(self._prefiltered_steps):
                    return text
        return text

    def column(self, texts: "pl.Series") -> "pl.Series":
        """Rewrite each row of `texts`. Rows that match no prefilter are skipped."""
        prefilter = "|".join(f"(?:{when})" for when, _ in self._steps)
        row_indexes, texts = texts.str.contains(prefilter).arg_true(), texts.clone()
        for _ in range(MAX_PASSES):
            if row_indexes.is_empty():
                break
            before = texts.gather(row_indexes)
            after = before.clone()
            for when, rewrite in self._steps:
                if len(indexes := after.str.contains(when).arg_true()):
                    after.scatter(indexes, [rewrite(text) for text in after.gather(indexes)])
            texts.scatter(row_indexes, after)
            row_indexes = row_indexes.filter(after != before)
        return texts
