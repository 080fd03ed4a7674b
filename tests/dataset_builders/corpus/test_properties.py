"""Invariants of a corpus, on random sources with many duplicates, variants and books."""

import random

import polars as pl
import pytest

from tests.support.corpora import build_corpus, generate_words, write_source

FRACTIONS = {"validation": 0.15, "test": 0.15}


def generate_sources(directory, seed):
    generator, sentences, sources = random.Random(seed), [], []
    for name in "abc":
        rows = []
        for _ in range(150):
            words = list(generator.choice(sentences)) if sentences and generator.random() < 0.4 else None
            words = words or generate_words(generator, generator.randint(3, 7))
            if generator.random() < 0.5:
                words[generator.randrange(len(words))] = generate_words(generator, 1)[0]
            sentences.append(words)
            text = generator.choice([str.lower, str.capitalize])(" ".join(words)) + generator.choice(
                ["", ".", " !"]
            )
            book = f"{name}{generator.randrange(8)}" if generator.random() < 0.15 else None
            rows.append({"text": text, "document": book})
        sources.append(
            write_source(directory / name, rows, licence=generator.choice(["cc0-1.0", "cc-by-4.0"]))
        )
    return sources


def split_words(text):
    return tuple(text.lower().strip(". !").split())


def get_splits_by_words(corpus):
    return {split_words(text): split for text, split in corpus.get_splits().items()}


def assert_nothing_leaks(corpus):
    seen = {}
    for words, split in get_splits_by_words(corpus).items():
        for index in range(len(words)):
            assert seen.setdefault(words[:index] + words[index + 1 :], split) == split


@pytest.mark.parametrize("seed", range(3))
def test_each_text_is_kept_once_in_one_split_as_sources_are_added(tmp_path, seed):
    sources = generate_sources(tmp_path, seed)
    first = build_corpus(tmp_path / "first", *sources[:2], splits=FRACTIONS)
    fresh = build_corpus(tmp_path / "fresh", *reversed(sources), splits=FRACTIONS)
    pinned = build_corpus(tmp_path / "pinned", *sources, splits=FRACTIONS, previous=str(first.directory))

    given = pl.concat(pl.read_ndjson(item["location"])["text"] for item in sources)
    assert sorted(map(split_words, fresh.get_texts())) == sorted({*map(split_words, given)})
    assert fresh.rejected.height == len(given) - len(fresh.get_texts())
    assert set(fresh.rejected["duplicate_of"]) <= set(fresh.read_rows()["id"])

    for corpus in (first, fresh, pinned):
        assert_nothing_leaks(corpus)
        assert set(corpus.get_splits().values()) == {"train", "validation", "test"}
    books = fresh.read_rows().filter(~pl.col("document").str.ends_with(".jsonl"))
    assert books.n_unique(["document", "split"]) == books["document"].n_unique()
    before, after = get_splits_by_words(first), get_splits_by_words(fresh)
    assert before
    assert all(after[words] in (split, "train") for words, split in before.items())
    assert before.items() <= get_splits_by_words(pinned).items()
