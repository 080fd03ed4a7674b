import multiprocessing
import random
from importlib.util import find_spec

import polars as pl
import pytest

from tests.support.corpora import build_corpus, generate_texts, generate_words, write_source

needs_text_dedup = pytest.mark.skipif(find_spec("text_dedup") is None, reason="text-dedup is not installed")
ENGINES = ["builtin", pytest.param("text-dedup", marks=needs_text_dedup)]


@pytest.mark.parametrize("engine", ENGINES)
def test_short_rows_are_deduplicated_exactly(tmp_path, engine):
    rows = write_source(tmp_path / "a", ["Azul.", "Tanemmirt.", "Azul."])
    assert build_corpus(tmp_path / "out", rows, deduplication={"engine": engine}).get_texts() == [
        "Azul.",
        "Tanemmirt.",
    ]


def test_sentences_that_differ_by_a_letter_diacritic_or_number_are_kept(tmp_path):
    long = " ".join(generate_words(random.Random(0), 35))
    texts = ["Yesleb s tidet.", "Tesleb s tidet.", "D izi.", "D iẓi.", "Deg 1998.", "Deg 1999."]
    texts += [f"Yesleb {long}.", f"Tesleb {long}."]
    assert build_corpus(tmp_path / "out", write_source(tmp_path / "a", texts)).get_texts() == sorted(texts)


def test_every_duplicate_is_logged_with_its_retained_row_and_similarity(tmp_path):
    corpus = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", ["Yeɛya aṭas."] * 8 + ["yeεya aṭas", "YEƐYA, AṬAS!"])
    )
    assert corpus.get_texts() == ["Yeɛya aṭas."]
    log = corpus.rejected
    assert log["line"].to_list() == list(range(2, 11))
    entries = log.select("reason", "duplicate_of", "kept_in", "similarity").unique().rows()
    assert entries == [("duplicate", corpus.read_rows()["id"].item(), "a", 1.0)]


@pytest.mark.parametrize(
    ("duplicate", "retained"),
    [
        ({"licence": "cc-by-sa-4.0", "trust": 100}, {"licence": "cc0-1.0", "trust": 0}),
        ({"licence": "cc-by-nc-4.0"}, {"licence": "cc-by-sa-4.0"}),
        ({"licence": "cc0-1.0", "publish": False}, {"licence": "cc-by-sa-4.0"}),
        ({"licence": "cc0-1.0", "private": True}, {"licence": "cc-by-4.0"}),
        ({"licence": None}, {"licence": "cc-by-4.0"}),
        ({"licence": "mit", "trust": 40}, {"licence": "cc-by-4.0", "trust": 60}),
    ],
)
def test_the_most_open_then_most_trusted_duplicate_is_retained(tmp_path, duplicate, retained):
    document = generate_texts(1, words=200)[0]
    first = write_source(tmp_path / "first", ["azul fell-awen", document + " Daɣen."], **duplicate)
    corpus = build_corpus(
        tmp_path / "out", first, write_source(tmp_path / "second", ["Azul fell-awen!", document], **retained)
    )
    assert corpus.read_rows().select("source", "licence").rows() == [("second", retained["licence"])] * 2
    assert corpus.rejected["reason"].to_list() == ["duplicate", "near_duplicate"]


def compute_shingles(text):
    words = text.split()
    return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}


def compute_jaccard(one, other):
    return len(one & other) / len(one | other)


def generate_edited_documents(seed):
    """Edited copies of edited copies, from a small vocabulary and with boilerplate, around the threshold."""
    generator = random.Random(seed)
    vocabulary, footer = generate_words(generator, 300), generate_words(generator, 25)
    documents = []
    for _ in range(40):
        words = generator.choices(vocabulary, k=generator.randint(40, 250)) + footer
        for _ in range(generator.randint(1, 5)):
            documents.append(" ".join(words))
            for _ in range(generator.randint(1, 5)):
                index = generator.randrange(len(words))
                words[index : index + generator.randint(0, 2)] = generator.choices(
                    vocabulary, k=generator.randint(0, 2)
                )
    generator.shuffle(documents)
    return documents


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("seed", "threshold"), [(1, 0.8), (2, 0.8), (3, 0.7)])
def test_near_duplicates_match_brute_force(tmp_path, engine, seed, threshold):
    documents, kept, scores = generate_edited_documents(seed), {}, {}
    for line, text in enumerate(documents, 1):
        shingles = compute_shingles(text)
        best = max((compute_jaccard(shingles, other) for other in kept.values()), default=0)
        if best >= threshold:
            scores[line] = best
        else:
            kept[text] = shingles
    start_method = multiprocessing.get_start_method(allow_none=True)
    settings = {"engine": engine, "threshold": threshold}
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", documents), deduplication=settings)
    assert len(scores) > 20
    assert corpus.get_texts() == sorted(kept)
    assert dict(corpus.rejected.select("line", "similarity").rows()) == pytest.approx(scores)
    assert set(corpus.rejected["duplicate_of"]) <= set(corpus.read_rows()["id"])
    assert multiprocessing.get_start_method(allow_none=True) == start_method


def test_a_similarity_of_exactly_the_threshold_counts(tmp_path):
    words = generate_words(random.Random(0), 104)
    complete, four_fifths, shorter = (" ".join(words[:length]) for length in (104, 84, 83))
    assert build_corpus(
        tmp_path / "one", write_source(tmp_path / "a", [complete, four_fifths])
    ).get_texts() == [complete]
    assert build_corpus(tmp_path / "two", write_source(tmp_path / "b", [complete, shorter])).get_texts() == [
        shorter,
        complete,
    ]


def test_a_repeated_document_still_matches_its_near_duplicate(tmp_path):
    document = generate_texts(1, words=120)[0]
    texts = [document, document, document.upper(), document + " Daɣen.", document + " Daɣen."]
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", texts))
    assert corpus.get_texts() == [document]
    assert corpus.rejected["reason"].to_list() == ["duplicate"] * 2 + ["near_duplicate"] * 2


def test_templated_stubs_are_kept_in_one_logged_cluster(tmp_path):
    names = generate_words(random.Random(0), 10)
    stubs = [
        f"{name.title()} d taɣiwant n twilayt n Bgayet, deg ugafa. Zedɣen-tt {1000 + 37 * n} n medden."
        for n, name in enumerate(names)
    ]
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", stubs + generate_texts(50)))
    clusters = pl.read_parquet(corpus.directory / "local" / "clusters")
    assert clusters["text"].to_list() == stubs
    assert clusters["cluster"].n_unique() == 1
    assert len({corpus.get_splits()[stub] for stub in stubs}) == 1
