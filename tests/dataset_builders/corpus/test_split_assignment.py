import random
from collections import Counter
from itertools import groupby

import polars as pl
import pytest

from tests.support.corpora import build_corpus, generate_texts, generate_words, write_source
from tiwizi.errors import TiwiziError
from tiwizi.hub.publish import push

LARGE_FRACTIONS = {"validation": 0.3, "test": 0.3}


def test_each_split_gets_its_fraction_of_unrelated_rows(tmp_path):
    rows = write_source(tmp_path / "a", generate_texts(3000))
    sizes = Counter(
        build_corpus(tmp_path / "out", rows, splits={"validation": 0.1, "test": 0.2}).get_splits().values()
    )
    assert sizes["validation"] == pytest.approx(300, rel=0.15)
    assert sizes["test"] == pytest.approx(600, rel=0.15)


def test_each_split_gets_its_fraction_when_most_rows_have_variants(tmp_path):
    texts = generate_texts(1500) + add_variants(add_variants(generate_texts(1000, seed=1)))
    sizes = Counter(build_corpus(tmp_path / "out", write_source(tmp_path / "a", texts)).get_splits().values())
    assert (sizes["validation"] + sizes["test"]) / sizes.total() == pytest.approx(0.04, rel=0.2)


def test_a_file_of_one_sentence_per_line_is_split_by_line(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(generate_texts(500)), encoding="utf-8")
    corpus = build_corpus(tmp_path / "out", str(tmp_path / "a.txt"))
    assert set(corpus.get_splits().values()) == {"train", "validation", "test"}


def replace_word(words):
    return [*words[:2], "nniḍen", *words[3:]]


def insert_word(words):
    return [*words[:1], "daɣen", *words[1:]]


def replace_letter(words):
    return ["t" + words[0][1:], *words[1:]]


def change_two_letters(words):
    return [*replace_letter(words)[:-1], words[-1] + "t"]


def quote_in_paragraph(words):
    return [*generate_words(random.Random(words[0]), 60), ":", *words, ".", "Dayen"]


def change_every_20th_word(words):
    return [word + "t" * (index % 20 == 0) for index, word in enumerate(words)]


@pytest.mark.parametrize(
    ("length", "make_variant"),
    [
        (4, replace_word),
        (3, insert_word),
        (1, replace_letter),
        (2, replace_letter),
        (14, change_two_letters),
        (6, quote_in_paragraph),
        (200, change_every_20th_word),
    ],
)
def test_variants_share_a_split(tmp_path, length, make_variant):
    generator = random.Random(length)
    originals = [generate_words(generator, length) for _ in range(60)]
    pairs = [(" ".join(words), " ".join(make_variant(words))) for words in originals]
    one, other = (
        write_source(tmp_path / name, texts)
        for name, texts in zip("ab", zip(*pairs, strict=True), strict=True)
    )
    splits = build_corpus(tmp_path / "out", one, other, splits=LARGE_FRACTIONS).get_splits()
    assert [splits[text] for text, _ in pairs] == [splits[variant] for _, variant in pairs]
    assert set(splits.values()) == {"train", "validation", "test"}


def write_books(directory, count):
    directory.mkdir(exist_ok=True)
    books = {f"book-{n}.txt": [f"- {line}" for line in generate_texts(12, seed=n)] for n in range(count)}
    for name, lines in books.items():
        (directory / name).write_text("\n".join(lines), encoding="utf-8")
    return {"location": str(directory), "licence": "cc-by-4.0"}, books


def test_a_book_shares_a_split_with_its_deduplicated_lines(tmp_path):
    book_source, books = write_books(tmp_path / "books", 30)
    quotes = write_source(
        tmp_path / "quotes", [lines[0] for lines in list(books.values())[:15]], licence="cc0-1.0"
    )
    splits = build_corpus(tmp_path / "out", book_source, quotes, splits=LARGE_FRACTIONS).get_splits()
    assert [len({splits[line] for line in lines}) for lines in books.values()] == [1] * 30
    assert set(splits.values()) == {"train", "validation", "test"}


def test_a_corpus_of_few_books_always_trains(tmp_path):
    book_source, _ = write_books(tmp_path / "books", 4)
    corpus = build_corpus(tmp_path / "out", book_source, splits={"validation": 0.49, "test": 0.49})
    assert set(corpus.get_splits().values()) == {"train"}


def write_books_with_shared_sentence(tmp_path, count, lines):
    rows = [
        {"text": text, "document": f"book {n}"}
        for n in range(count)
        for text in [
            *generate_texts(lines, seed=n),
            f"Ur ẓriɣ ara d acu. {generate_texts(1, seed=100 + n)[0]}",
        ]
    ]
    return write_source(tmp_path / "shelf", rows)


def test_books_that_share_a_sentence_are_held_out_without_it(tmp_path):
    book_source = write_books_with_shared_sentence(tmp_path, 40, 15)
    rows = build_corpus(tmp_path / "out", book_source).read_rows()
    shared = pl.col("text").str.contains("Ur ẓriɣ ara")
    assert set(rows["split"]) == {"train", "validation", "test"}
    assert set(rows.filter(shared)["split"]) == {"train"}
    assert rows.filter(~shared).n_unique(["document", "split"]) == 40
    assert build_corpus(tmp_path / "out", book_source).read_rows().equals(rows)


def test_long_books_give_each_split_one_passage(tmp_path):
    splits = build_corpus(tmp_path / "out", write_books_with_shared_sentence(tmp_path, 1, 500)).get_splits()
    lines = generate_texts(500)
    assert Counter(splits.values()) == pytest.approx({"train": 481, "validation": 10, "test": 10}, abs=2)
    runs = [split for split, _ in groupby(splits[line] for line in lines)]
    assert runs.count("test") == 1
    assert runs[0] == runs[-1] == "train"


def test_a_shelf_gives_each_split_a_passage_of_every_long_book(tmp_path):
    rows = build_corpus(tmp_path / "out", write_books_with_shared_sentence(tmp_path, 6, 400)).read_rows()
    sizes = rows.filter(pl.col("split") != "train").group_by("document", "split").len()
    assert sizes["len"].to_list() == pytest.approx([8] * 12, abs=1)


def test_one_book_that_samples_a_split_does_not_fill_it(tmp_path):
    books = [generate_texts(100, seed=seed) for seed in range(12)]
    rows = [{"text": text, "document": f"book {index}"} for index, book in enumerate(books) for text in book]
    corpus = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", rows), splits={"validation": 0.05, "test": 0.05}
    )
    sizes = corpus.read_rows().filter(pl.col("split") != "train").group_by("document", "split").len()
    assert set(sizes["split"]) == {"validation", "test"}
    assert sizes.select((2 * pl.col("len") <= pl.col("len").sum().over("split")).all()).item()


def test_a_book_is_not_held_out_while_another_edition_of_it_trains(tmp_path):
    lines = generate_texts(400)
    resegmented = [*lines[:380], *(part for line in lines[380:] for part in line.split(" ", 4)[::4])]
    rows = [
        {"text": text, "document": name} for name, book in (("a", lines), ("b", resegmented)) for text in book
    ]
    assert set(build_corpus(tmp_path / "out", write_source(tmp_path / "a", rows)).get_splits().values()) == {
        "train"
    }


def test_books_that_an_earlier_version_trained_on_are_not_held_out(tmp_path):
    book_source = write_books_with_shared_sentence(tmp_path, 1, 500)
    build_corpus(tmp_path / "out", book_source, splits={"validation": 0, "test": 0})
    assert set(build_corpus(tmp_path / "out", book_source).get_splits().values()) == {"train"}


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_a_corpus_used_as_a_source_keeps_its_splits_and_its_authors(tmp_path, hub, on_the_hub):
    rows = [{"text": text, "by": f"user{n}"} for n, text in enumerate(generate_texts(100))]
    first = build_corpus(
        tmp_path / "v1", write_source(tmp_path / "a", rows, author_column="by"), splits=LARGE_FRACTIONS
    )
    if on_the_hub:
        push(first.directory, "someone/corpus", "v1.0.0")
    second = build_corpus(tmp_path / "v2", "someone/corpus" if on_the_hub else str(first.directory))
    assert second.get_splits() == first.get_splits()
    assert sorted(second.read_rows()["author"]) == sorted(first.read_rows()["author"])


def test_a_split_depends_on_neither_the_order_nor_the_source_nor_unrelated_rows(tmp_path):
    texts = generate_texts(300)
    first = build_corpus(tmp_path / "v1", write_source(tmp_path / "a", texts), splits=LARGE_FRACTIONS)
    second = build_corpus(
        tmp_path / "v2",
        write_source(tmp_path / "b", generate_texts(300, seed=1) + texts[::-1]),
        splits=LARGE_FRACTIONS,
    )
    assert set(first.read_rows().select("id", "split").rows()) < set(
        second.read_rows().select("id", "split").rows()
    )


def add_variants(texts):
    return texts + [text.replace(" ", " daɣen ", 1) for text in texts]


def test_without_the_previous_version_another_source_moves_no_row_out_of_training(tmp_path):
    first = write_source(tmp_path / "a", texts := generate_texts(300))
    before = build_corpus(tmp_path / "v1", first, splits=LARGE_FRACTIONS).get_splits()
    after = build_corpus(
        tmp_path / "v2", first, write_source(tmp_path / "b", add_variants(texts)), splits=LARGE_FRACTIONS
    ).get_splits()
    transitions = Counter((before[text], after[text]) for text in texts)
    held_out = ("validation", "test")
    assert set(transitions) == {
        ("train", "train"),
        *((old, new) for old in held_out for new in (old, "train")),
    }


@pytest.mark.parametrize("storage", ["the same directory", "another directory", "the Hub"])
def test_rows_keep_their_split_and_new_variants_inherit_it(tmp_path, hub, storage):
    texts = generate_texts(200)
    before = build_corpus(
        tmp_path / "v1", write_source(tmp_path / "a", texts), splits=LARGE_FRACTIONS
    ).get_splits()
    if storage == "the Hub":
        push(tmp_path / "v1", "someone/corpus", "v1.0.0")
    previous = {"another directory": str(tmp_path / "v1"), "the Hub": "someone/corpus@v1.0.0"}.get(storage)
    out = tmp_path / ("v2" if previous else "v1")
    second = build_corpus(out, write_source(tmp_path / "a", add_variants(texts)), previous=previous)
    assert second.get_splits() == dict(
        zip(add_variants(texts), [before[text] for text in texts] * 2, strict=True)
    )
    assert second.manifest.details["changes"]["configs"]["default"] == {
        "added": 200,
        "removed": 0,
        "moved": 0,
    }


def test_push_rejects_a_version_that_moves_published_rows(tmp_path, hub):
    first = write_source(tmp_path / "a", texts := generate_texts(100))
    push(build_corpus(tmp_path / "v1", first, splits=LARGE_FRACTIONS).directory, "someone/corpus", "v1.0.0")
    more = write_source(tmp_path / "b", generate_texts(20, seed=1))
    push(
        build_corpus(tmp_path / "v2", first, more, splits=LARGE_FRACTIONS).directory,
        "someone/corpus",
        "v1.1.0",
    )
    grown = write_source(tmp_path / "a", add_variants(texts))
    with pytest.raises(TiwiziError, match="build it again with --previous someone/corpus,"):
        push(
            build_corpus(tmp_path / "v3", grown, splits=LARGE_FRACTIONS).directory, "someone/corpus", "v1.2.0"
        )
    push(
        build_corpus(tmp_path / "v3", grown, previous="someone/corpus").directory, "someone/corpus", "v1.2.0"
    )
    assert list(hub.repos["dataset", "someone/corpus"].tags) == ["v1.0.0", "v1.1.0", "v1.2.0"]


def test_a_new_row_that_would_join_two_splits_is_rejected(tmp_path):
    texts = generate_texts(100)
    before = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", texts), splits=LARGE_FRACTIONS
    ).get_splits()
    trained, tested = (next(text for text in texts if before[text] == split) for split in ("train", "test"))
    bridge, variant = f"{trained} {tested}", trained.replace(" ", " daɣen ", 1)
    second = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", [bridge, variant, *texts]), splits=LARGE_FRACTIONS
    )
    assert second.get_splits() == before | {variant: "train"}
    assert second.rejected.select("text", "reason").rows() == [(bridge, "variant_of_held_out")]


@pytest.mark.parametrize("quoted", [["test"], ["test", "train"]])
def test_a_new_book_that_quotes_a_held_out_line_is_kept_and_trains(tmp_path, quoted):
    old = write_source(tmp_path / "a", generate_texts(100))
    before = build_corpus(tmp_path / "out", old, splits=LARGE_FRACTIONS).get_splits()
    quotes = [next(text for text in before if before[text] == split) for split in quoted]
    lines = generate_texts(30, seed=1)
    book = write_source(tmp_path / "book", quotes + lines, continuous=True)
    assert build_corpus(
        tmp_path / "out", old, book, splits=LARGE_FRACTIONS
    ).get_splits() == before | dict.fromkeys(lines, "train")


def test_a_document_inherits_the_split_of_the_near_duplicate_that_it_replaces(tmp_path):
    old = write_source(tmp_path / "old", documents := generate_texts(30, words=100))
    before = build_corpus(tmp_path / "out", old, splits=LARGE_FRACTIONS).get_splits()
    better = write_source(tmp_path / "better", [text + " Daɣen." for text in documents], licence="cc0-1.0")
    assert build_corpus(tmp_path / "out", old, better).get_splits() == {
        f"{item} Daɣen.": split for item, split in before.items()
    }


def test_redraw_ignores_the_previous_splits(tmp_path):
    rows = write_source(tmp_path / "a", generate_texts(100))
    build_corpus(tmp_path / "out", rows, splits=LARGE_FRACTIONS)
    corpus = build_corpus(tmp_path / "out", rows, splits={"validation": 0, "test": 0, "redraw": True})
    assert set(corpus.get_splits().values()) == {"train"}
    assert corpus.manifest.details["changes"]["configs"]["default"]["moved"] > 40


def test_a_chat_keeps_its_order_and_repeats_and_is_held_out_in_blocks(tmp_path):
    messages = [text for line in generate_texts(700) for text in (line, "ih", "merci beaucoup", "😂")]
    (tmp_path / "chat.txt").write_text("\n".join(messages), encoding="utf-8")
    corpus = build_corpus(tmp_path / "out", {"location": str(tmp_path / "chat.txt"), "format": "chat"})
    rows = corpus.read_rows("conversations")
    assert corpus.configs == {"conversations"}
    assert rows.filter(split="validation")["text"].to_list() == messages[400:600]
    assert rows.filter(split="test")["text"].to_list() == messages[2400:2600]
    assert (
        rows.filter(split="train")["text"].to_list() == messages[:400] + messages[600:2400] + messages[2600:]
    )
    assert rows["id"].is_unique().all()
    assert corpus.manifest.withheld_rows == len(messages)


def test_a_text_and_its_translations_share_a_split_in_every_config(tmp_path):
    english = generate_texts(100, seed=1) * 2
    pairs = [{"text": text, "en": en} for text, en in zip(generate_texts(200), english, strict=True)]
    rows = write_source(tmp_path / "a", pairs, translation_column="en", translation_language="eng")
    corpus = build_corpus(tmp_path / "out", rows, splits=LARGE_FRACTIONS)
    assert corpus.get_splits("parallel_eng") == corpus.get_splits()
    by_translation = corpus.read_rows("parallel_eng").group_by("translation").agg(pl.col("split").n_unique())
    assert set(by_translation["split"]) == {1}
    assert corpus.read_rows("respelt").select("id", "split").equals(corpus.read_rows().select("id", "split"))
