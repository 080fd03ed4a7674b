import random
import shutil
from collections import Counter
from itertools import batched

import polars as pl
import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, generate_words, write_source
from tests.support.decisions import save_row_decision
from tiwizi.charmodel.model import load_model
from tiwizi.decisions import DocumentDecision, save_decision

SENTENCES = generate_texts(120, words=9)


def join_sentences(sentences, count):
    return [" ".join(group) for group in batched(sentences, count)]


def write_book(path, rows, **keys):
    return write_source(path, rows, continuous=True, **keys)


def count_words(texts):
    return Counter(word for text in texts for word in text.split())


SEGMENTATIONS = {
    "sentences": lambda sentences: sentences,
    "paragraphs": lambda sentences: join_sentences(sentences, 7),
    "one row": lambda sentences: [" ".join(sentences)],
    "lines": lambda sentences: ["\n".join(group) for group in batched(sentences, 4)],
    "windows": lambda sentences: join_sentences(" ".join(sentences).split(), 31),
}


@pytest.mark.parametrize("segmentation", SEGMENTATIONS)
@pytest.mark.parametrize(("licence", "is_book"), [("cc0-1.0", False), ("cc-by-sa-4.0", True)])
def test_every_word_of_two_overlapping_copies_is_kept_once(tmp_path, segmentation, licence, is_book):
    first, second = SENTENCES[:50] + SENTENCES[51:100], SENTENCES[20:70] + SENTENCES[71:]
    book = write_book(tmp_path / "book", join_sentences(first, 5))
    copy = write_source(tmp_path / "copy", SEGMENTATIONS[segmentation](second), licence, continuous=is_book)
    corpus = build_corpus(tmp_path / "out", book, copy)
    assert count_words(corpus.get_texts()) == count_words(SENTENCES)
    assert corpus.manifest.counts["words"] == 9 * len(SENTENCES)
    retained = corpus.read_rows().filter(source="book" if is_book else "copy")
    assert count_words(retained["text"]) == count_words(first if is_book else second)


@pytest.mark.parametrize("seed", range(3))
def test_the_edition_with_fewer_misspellings_is_retained(tmp_path, seed):
    generator, lexicon = random.Random(seed), sorted(load_model("kab_Latn").counts)
    words = generator.sample([word for word in lexicon if word.isalpha() and len(word) > 3], 1500)
    sentences = [" ".join(group).capitalize() + "." for group in batched(words, 10)]

    def misspell(word):
        return generator.choices([word, word[0] + "qq" + word[1:], f"{word[:2]} {word[2:]}"], [30, 2, 1])[0]

    misspelled = [" ".join(map(misspell, sentence.split())) for sentence in sentences]
    sources = [
        write_book(tmp_path / "misspelled", join_sentences(misspelled, 6)),
        write_book(tmp_path / "clean", sentences),
    ]
    generator.shuffle(sources)
    rows = build_corpus(tmp_path / "out", *sources).read_rows()
    assert rows.filter(source="clean").height == len(sentences)
    assert count_words(rows["text"]).total() <= 1.02 * len(words)


def test_a_stored_copy_keeps_its_ids_and_splits_when_another_is_added(tmp_path):
    stored = write_book(tmp_path / "stored", SENTENCES[:100])
    before = build_corpus(tmp_path / "out", stored, splits={"test": 0.1}).read_rows()
    longer = write_book(tmp_path / "longer", join_sentences(SENTENCES, 7))
    after = build_corpus(tmp_path / "out", longer, stored).read_rows()
    assert set(before["split"]) == {"train", "test"}
    assert after.filter(source="stored").equals(before)
    assert count_words(after["text"]) == count_words(SENTENCES)
    assert build_corpus(tmp_path / "out", longer, stored).read_rows().equals(after)


def test_a_removed_row_is_logged_with_a_retained_row_that_overlaps_it(tmp_path):
    book = write_book(tmp_path / "book", join_sentences(SENTENCES, 6))
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "list", SENTENCES), book)
    log = corpus.rejected.join(corpus.read_rows(), left_on="duplicate_of", right_on="id")
    assert log.select("reason", "kept_in", "similarity").rows() == [("duplicate_passage", "book", None)] * 120
    assert all(text in retained for text, retained in log.select("text", "text_right").rows())


def test_a_private_copy_takes_nothing_from_a_publishable_one(tmp_path):
    private = write_book(tmp_path / "private", SENTENCES, licence="cc0-1.0", private=True)
    public = join_sentences(SENTENCES[:98], 7)
    build_corpus(tmp_path / "out", private, write_book(tmp_path / "public", public))
    assert sorted(pl.read_parquet(tmp_path / "out/data/default")["text"]) == sorted(public)


def test_a_shortened_row_that_equals_another_row_is_a_duplicate(tmp_path):
    book = write_book(tmp_path / "book", [KABYLE[0], *generate_texts(20, seed=1), *SENTENCES], trust=90)
    copy = write_book(tmp_path / "copy", join_sentences([*SENTENCES[:118], KABYLE[0]], 7))
    assert set(build_corpus(tmp_path / "out", book, copy).read_rows()["source"]) == {"book"}


def test_a_pair_is_never_shortened(tmp_path):
    texts = join_sentences(SENTENCES, 7)
    rows = [{"text": text, "en": f"Paragraph {index}."} for index, text in enumerate(texts)]
    pairs = write_source(tmp_path / "pairs", rows, translation_column="en", translation_language="eng")
    corpus = build_corpus(tmp_path / "out", write_book(tmp_path / "book", SENTENCES[:100]), pairs)
    assert corpus.get_texts("parallel_eng") == sorted(texts)


def test_variants_stubs_and_quotations_are_not_passages(tmp_path):
    variants = [sentence.replace(" ", " daɣen ", 1) for sentence in SENTENCES]
    template = generate_texts(6, seed=1)
    stubs = [
        {"text": sentence.replace(" ", f" {name} ", 1), "document": name}
        for name in generate_words(random.Random(0), 4)
        for sentence in template
    ]
    quotation = [f"{line} {KABYLE[0]} {KABYLE[1]}" for line in generate_texts(2, seed=2, words=20)]
    books = [
        {"text": text, "document": f"book {index}"}
        for index, line in enumerate(quotation)
        for text in (line, KABYLE[index + 2])
    ]
    sources = {"a": SENTENCES, "b": variants, "stubs": stubs, "books": books}
    corpus = build_corpus(
        tmp_path / "out", *(write_source(tmp_path / name, rows) for name, rows in sources.items())
    )
    assert corpus.get_texts() == sorted([*SENTENCES, *variants, *(row["text"] for row in stubs + books)])


def test_a_variant_that_one_list_inserts_beside_its_sentence_is_kept(tmp_path):
    sentences = generate_texts(200, words=5)
    variants = [sentence.replace(".", "t.") for sentence in sentences[::20]]
    sources = [
        write_book(tmp_path / "a", sorted(sentences), trust=90),
        write_book(tmp_path / "b", sorted(sentences + variants)),
    ]
    assert build_corpus(tmp_path / "out", *sources).get_texts() == sorted(sentences + variants)


@pytest.mark.parametrize(("original", "replacement"), [("tmeɣra", "uqbel"), ("1954", "1956"), ("3.5", "35")])
def test_a_sentence_with_another_word_or_number_is_not_a_respelling(tmp_path, original, replacement):
    first, second = (f"Acuɣer ur d-tusiḍ ara {word}?" for word in (original, replacement))
    sources = [
        write_book(tmp_path / "a", [*SENTENCES[:60], first, *SENTENCES[60:]], trust=90),
        write_book(tmp_path / "b", join_sentences([*SENTENCES[:60], second, *SENTENCES[60:]], 7)),
    ]
    assert build_corpus(tmp_path / "out", *sources).get_texts() == sorted([*SENTENCES, first, second])


@pytest.mark.parametrize("segmentation", ["sentences", "paragraphs", "one row"])
@pytest.mark.parametrize("copy_trust", [10, 90])
def test_a_dropped_row_does_not_return_from_another_copy(tmp_path, segmentation, copy_trust):
    out, paragraphs = tmp_path / "out", join_sentences(SENTENCES, 3)
    book = write_book(tmp_path / "book", paragraphs, trust=50)
    save_row_decision(
        out, "drop", build_corpus(out, book).read_rows().filter(text=paragraphs[9]).row(0, named=True)
    )
    copy = write_book(tmp_path / "copy", SEGMENTATIONS[segmentation](SENTENCES), trust=copy_trust)
    for _ in range(2):
        texts = build_corpus(out, book, copy).get_texts()
        assert count_words(texts) == count_words(paragraphs[:9] + paragraphs[10:])
        shutil.rmtree(out)  # A clone of the project has the decisions and no earlier release.


def test_a_word_that_a_reviewer_replaced_does_not_return_from_another_copy(tmp_path):
    out, words = tmp_path / "out", SENTENCES[60].split()
    edited = " ".join([*words[:4], "tameṭṭut", *words[5:]])
    book = write_book(tmp_path / "book", SENTENCES, trust=90)
    copy = write_book(tmp_path / "copy", join_sentences(SENTENCES, 7))
    rows = build_corpus(out, book, copy).read_rows()
    save_row_decision(out, "edit", rows.filter(text=SENTENCES[60]).row(0, named=True), [edited])
    assert build_corpus(out, book, copy).get_texts() == sorted([*SENTENCES[:60], edited, *SENTENCES[61:]])


def respell(sentence):
    """Change two of the words of `sentence`, as another edition would."""
    words = sentence.split()
    return " ".join(f"{word[:2]}h{word[2:]}" if index in (1, 7) else word for index, word in enumerate(words))


def respell_range(start, stop):
    return [*SENTENCES[:start], *map(respell, SENTENCES[start:stop]), *SENTENCES[stop:]]


@pytest.mark.parametrize("segmentation", ["sentences", "paragraphs"])
@pytest.mark.parametrize("copy_trust", [10, 90])
@pytest.mark.parametrize("copied", [SENTENCES, respell_range(45, 59)], ids=["verbatim", "respelled"])
def test_deleted_sentences_do_not_return_from_another_copy(tmp_path, segmentation, copy_trust, copied):
    out, paragraphs = tmp_path / "out", join_sentences(SENTENCES, 15)
    book = write_book(tmp_path / "book", paragraphs, trust=50)
    row = build_corpus(out, book).read_rows().filter(text=paragraphs[3]).row(0, named=True)
    save_row_decision(out, "edit", row, [SENTENCES[59]])
    copy = write_book(tmp_path / "copy", SEGMENTATIONS[segmentation](copied), trust=copy_trust)
    texts = build_corpus(out, book, copy).get_texts()
    assert count_words(texts) == count_words(SENTENCES[:45] + SENTENCES[59:])


@pytest.mark.parametrize("copy_trust", [10, 90])
def test_a_deleted_sentence_is_cut_from_a_copy_that_joins_it_to_the_next(tmp_path, copy_trust):
    out, before, after = tmp_path / "out", SENTENCES[:60], SENTENCES[61:]
    rest = SENTENCES[60].lower()
    paragraph, copied = (
        f"Ḥebseɣ-t : {left} ah! anwa i d-yusan? {right} {rest}" for left, right in ('""', "«»")
    )
    book = write_book(tmp_path / "book", [*before, paragraph, *after], trust=50)
    row = build_corpus(out, book).read_rows().filter(pl.col("text").str.ends_with(rest)).row(0, named=True)
    save_row_decision(out, "edit", row, [rest])
    copy = write_book(tmp_path / "copy", [*before, copied, *after], trust=copy_trust)
    assert build_corpus(out, book, copy).get_texts() == sorted([*before, rest, *after])


def test_a_deleted_sentence_does_not_return_from_a_third_copy(tmp_path):
    out, paragraphs = tmp_path / "out", join_sentences(SENTENCES, 5)
    book = write_book(tmp_path / "book", paragraphs, trust=50)
    row = build_corpus(out, book).read_rows().filter(text=paragraphs[10]).row(0, named=True)
    save_row_decision(out, "edit", row, [" ".join(SENTENCES[51:55])])
    better = write_book(tmp_path / "better", SENTENCES[:50] + SENTENCES[51:], trust=90)
    worse = write_book(tmp_path / "worse", join_sentences(respell_range(50, 51), 7), trust=10)
    texts = build_corpus(out, book, better, worse).get_texts()
    assert count_words(texts) == count_words(SENTENCES[:50] + SENTENCES[51:])


@pytest.mark.parametrize("copy_trust", [10, 90])
def test_a_corrected_sentence_and_a_repeated_one_are_kept_once(tmp_path, copy_trust):
    out, sentences = tmp_path / "out", respell_range(50, 51)
    paragraphs = join_sentences(sentences, 5)
    paragraphs[10] += f" {SENTENCES[55]}"
    book = write_book(tmp_path / "book", paragraphs, trust=50)
    row = build_corpus(out, book).read_rows().filter(text=paragraphs[10]).row(0, named=True)
    save_row_decision(out, "edit", row, [" ".join(SENTENCES[50:55])])
    texts = build_corpus(out, book, write_book(tmp_path / "copy", sentences, trust=copy_trust)).get_texts()
    assert count_words(texts) == count_words(SENTENCES if copy_trust < 50 else sentences)


@pytest.mark.parametrize(("copied", "trust"), [(SENTENCES, 50), (respell_range(100, 105), 95)])
def test_a_dropped_remainder_does_not_return_from_a_better_copy(tmp_path, copied, trust):
    out = tmp_path / "out"
    book = write_book(tmp_path / "book", SENTENCES[:100] + SENTENCES[105:], trust=90)
    copy = write_book(tmp_path / "copy", join_sentences(SENTENCES, 7), trust=10)
    save_row_decision(
        out, "drop", build_corpus(out, book, copy).read_rows().filter(source="copy").row(0, named=True)
    )
    texts = build_corpus(out, book, copy, write_book(tmp_path / "new", copied, trust=trust)).get_texts()
    assert texts == sorted(SENTENCES[:100] + SENTENCES[105:])


def test_a_dropped_row_does_not_return_from_a_near_duplicate(tmp_path):
    out, text = tmp_path / "out", " ".join(SENTENCES[:12])
    source = write_source(tmp_path / "source", [KABYLE[0], text, f"{text} {SENTENCES[12]}"])
    save_row_decision(out, "drop", build_corpus(out, source).read_rows().filter(text=text).row(0, named=True))
    assert build_corpus(out, source).get_texts() == [KABYLE[0]]


def test_dropping_a_remainder_leaves_the_retained_copy_and_its_variant(tmp_path):
    out, variant = tmp_path / "out", SENTENCES[60].replace(" ", " tameṭṭut ", 1)
    book = write_book(tmp_path / "book", SENTENCES, trust=90)
    copy = write_book(tmp_path / "copy", join_sentences([*SENTENCES[:60], variant, *SENTENCES[61:]], 7))
    save_row_decision(
        out, "drop", build_corpus(out, book, copy).read_rows().filter(text=variant).row(0, named=True)
    )
    assert build_corpus(out, book, copy).get_texts() == sorted(SENTENCES)


def test_another_copy_replaces_a_dropped_document(tmp_path):
    out, paragraphs = tmp_path / "out", join_sentences(SENTENCES, 7)
    sources = [write_book(tmp_path / "book", SENTENCES, trust=90), write_book(tmp_path / "copy", paragraphs)]
    document = build_corpus(out, *sources).read_rows()["document"][0]
    save_decision(out, DocumentDecision(action="drop", source="book", document=document))
    assert build_corpus(out, *sources).get_texts() == sorted(paragraphs)


def test_a_pdf_and_a_corrected_transcript_give_one_book(tmp_path, data):
    locations = [str(data / "kab/shelf/aberrani.pdf"), str(data / "kab/books/aberrani.txt")]
    corpus = build_corpus(tmp_path / "out", *locations)
    assert 27_000 < corpus.manifest.counts["words"] < 28_000
