"""Tokens per word once Qwen's vocabulary is extended, on books and sentences that it was not learned from.

    python -m benchmarks.vocabulary CORPUS

CORPUS is `tiwizi build` of corpus-kab and kab/books. TIWIZI_DATA names the directory of real data.
"""

import argparse
import os
import time
from pathlib import Path

import polars as pl

from tests.support.bases import load_qwen_tokenizer
from tiwizi.evaluation.comparison import measure_tokens_per_word
from tiwizi.inputs import open_dataset
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.textfiles import read_lines, read_text
from tiwizi.training.adapters.extend import extend_tokenizer
from tiwizi.training.adapters.vocabulary import WORD_PATTERN, continue_bpe

# The weights of `word_counts` were chosen on these, so they are never scored.
TUNING_BOOKS = {"aklanntayri", "amezgun", "anzaren", "halima-ait-ali-toudert"}
SHARED_WORDS = 6


def extract_word_ngrams(texts):
    words = pl.DataFrame({"word": texts.str.to_lowercase().str.extract_all(r"\p{L}+")}).with_row_index("row")
    run = pl.concat_str(pl.col("word").shift(-step) for step in range(SHARED_WORDS))
    is_within_row = pl.col("row") == pl.col("row").shift(1 - SHARED_WORDS)
    return words.explode("word", empty_as_null=False).with_columns(run=run).filter(is_within_row)


def remove_overlapping_rows(rows, texts, names):
    """corpus-kab holds some of the books too, under other names."""
    repeated = extract_word_ngrams(rows["text"]).join(
        extract_word_ngrams(pl.Series(texts)), on="run", how="semi"
    )["row"]
    named = pl.col("document").str.contains_any([f"{name}.txt" for name in names])
    return rows.filter(~named & ~pl.int_range(pl.len()).is_in(repeated.implode()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--add", type=int, default=8000)
    options = parser.parse_args()
    data, normalize = Path(os.environ["TIWIZI_DATA"]), Normalizer(load_profile("kab"))
    # The books are hard-wrapped, so their lines are joined.
    books = {
        path.stem: normalize(" ".join(read_text(path).split())) for path in sorted(data.glob("kab/books/*"))
    }
    unseen = {name: text for name, text in books.items() if name not in TUNING_BOOKS}
    flores = {
        code: read_lines(data / f"kab/parallel/flores200/{code}_Latn.devtest")
        for code in ("kab", "eng", "fra")
    }
    tests = {
        f"{len(unseen)} unseen books": list(unseen.values()),
        "FLORES": [normalize(line) for line in flores["kab"]],
        "FLORES as published": flores["kab"],
        "English": flores["eng"],
        "French": flores["fra"],
        "Python": read_lines(Path(argparse.__file__)),
    }
    rows = open_dataset(options.corpus).splits["train"].select("text", "source", "document").collect()
    rows = remove_overlapping_rows(rows, [*unseen.values(), *tests["FLORES"]], unseen)
    print(f"{rows.height:,} rows, {rows['text'].str.len_chars().sum():,} characters\n")
    base = load_qwen_tokenizer(data)

    def extend_with_plain_counts():
        words = rows["text"].str.extract_all(WORD_PATTERN).explode(empty_as_null=False).value_counts()
        return continue_bpe(base.backend_tokenizer, dict(words.iter_rows()), options.add).tokenizer

    def extend_with_weights(rows):
        return extend_tokenizer(base, rows.lazy(), options.add)[0]

    factories = {
        "Qwen": lambda: base,
        "Continued BPE, plain counts": extend_with_plain_counts,
        "Tiwizi, no book in the text": lambda: extend_with_weights(
            remove_overlapping_rows(rows, list(books.values()), books)
        ),
        "Tiwizi": lambda: extend_with_weights(rows),
    }
    print("| Tokenizer |", " | ".join(tests), "| CPU s |\n|---|" + "--:|" * (len(tests) + 1))
    for name, make in factories.items():
        started = time.process_time()
        tokenizer = make()
        seconds = time.process_time() - started
        costs = " | ".join(f"{measure_tokens_per_word(tokenizer, texts):.3f}" for texts in tests.values())
        print(f"| {name} | {costs} | {seconds:.0f} |", flush=True)
    print(
        "\nBy book:",
        ", ".join(
            f"{name} {measure_tokens_per_word(tokenizer, [text]):.2f}" for name, text in unseen.items()
        ),
    )


if __name__ == "__main__":
    main()
