import polars as pl
import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, write_source
from tests.support.decisions import save_row_decision
from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, write_page
from tiwizi.decisions import DocumentDecision, LetterDecision, save_decision
from tiwizi.utils.files import hash_path

MARKUP = "<b>Azul</b> fell-awen"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpus"


def find_row(rows, text):
    return rows.filter(text=text).row(0, named=True)


def test_decisions_apply_on_every_rebuild_and_the_card_reports_them(tmp_path, out, capfd):
    source = write_source(tmp_path / "source", [*KABYLE, KABYLE[0].upper(), MARKUP])
    corpus = build_corpus(out, source)
    rows = corpus.read_rows()
    save_row_decision(out, "drop", find_row(rows, KABYLE[0]), sampled=True)
    save_row_decision(out, "edit", find_row(rows, KABYLE[1]), ["Aru-d  γer ali@example.com"])
    save_row_decision(out, "keep", find_row(rows, KABYLE[2]), sampled=True)
    save_row_decision(out, "keep", find_row(corpus.rejected, MARKUP))
    save_row_decision(out, "drop", {"id": "0" * 16, "text": "Ulac-it"})
    for keys in ({}, {}, {"previous": str(out)}):
        corpus = build_corpus(tmp_path / "next" if keys else out, source, **keys)
        assert corpus.get_texts() == sorted([*KABYLE[2:], "Aru-d ɣer [email]", MARKUP])
        assert corpus.manifest.counts["rejected_dropped_in_review"] == 2
        assert "dropped row 'Ulac-it'" in capfd.readouterr().err
    assert "confirmed 2 rows, edited 1 and dropped 1" in corpus.card
    assert "**50.0%** (95% Wilson interval" in corpus.card


@pytest.mark.parametrize("deleted_count", [1, 8, 16])
@pytest.mark.parametrize("copy_trust", [None, 10, 90])
def test_text_deleted_by_an_edit_does_not_return_from_a_near_duplicate(
    tmp_path, out, deleted_count, copy_trust
):
    sentences, others = generate_texts(20), generate_texts(3, seed=1, words=60)
    text, copy = " ".join(sentences), " ".join([*sentences, KABYLE[0]])
    sources = [write_source(tmp_path / "source", [text, *others] + [copy] * (copy_trust is None))]
    row = find_row(build_corpus(out, *sources).read_rows(), text)
    save_row_decision(out, "edit", row, [remainder := " ".join(sentences[deleted_count:])])
    if copy_trust is not None:
        sources.append(write_source(tmp_path / "copy", [copy], trust=copy_trust))
    expected = f"{remainder} {KABYLE[0]}" if copy_trust == 90 else remainder
    assert build_corpus(out, *sources).get_texts() == sorted([expected, *others])


def test_new_text_in_an_edit_is_not_lost_to_a_better_near_duplicate(tmp_path, out):
    text, rewritten = (" ".join(generate_texts(20, seed=seed)) for seed in (0, 1))
    source = write_source(tmp_path / "source", [text])
    save_row_decision(out, "edit", find_row(build_corpus(out, source).read_rows(), text), [rewritten])
    copy = write_source(tmp_path / "copy", [f"{text} {KABYLE[0]}"], trust=90)
    assert build_corpus(out, source, copy).get_texts() == sorted([rewritten, KABYLE[0]])


def test_dropping_the_unedited_copy_keeps_the_edited_row(tmp_path, out):
    sentences = generate_texts(20)
    text, copy = " ".join(sentences), " ".join([*sentences, KABYLE[0]])
    for action, shown, edited in (("edit", text, [" ".join(sentences[10:])]), ("drop", copy, None)):
        corpus = build_corpus(tmp_path / action, write_source(tmp_path / "source", [shown]))
        save_row_decision(out, action, find_row(corpus.read_rows(), shown), edited)
    sources = [write_source(tmp_path / "source", [text, copy]), write_source(tmp_path / "short", KABYLE[1:])]
    assert build_corpus(out, *sources).get_texts() == sorted([" ".join(sentences[10:]), *KABYLE[1:]])


def test_an_edit_that_leaves_no_letters_drops_the_row_and_its_copies(tmp_path, out):
    text, other = generate_texts(2, words=80)
    source = write_source(tmp_path / "source", [text, f"{text} {KABYLE[0]}", other])
    save_row_decision(out, "edit", find_row(build_corpus(out, source).read_rows(), text), ["[…]"])
    corpus = build_corpus(out, source)
    assert corpus.get_texts() == [other]
    assert corpus.manifest.counts["rejected_dropped_in_review"] == 2


def test_a_dropped_document_leaves_the_others(tmp_path, out):
    rows = [{"text": text, "book": f"+213 555 12 34 5{index % 2}"} for index, text in enumerate(KABYLE)]
    source = write_source(tmp_path / "source", rows, document_column="book")
    row = find_row(build_corpus(out, source).read_rows(), KABYLE[0])
    save_decision(out, DocumentDecision(action="drop", source="source", document=row["document"]))
    assert build_corpus(out, source).get_texts() == sorted(KABYLE[1::2])


def test_no_decision_makes_a_withheld_row_publishable(tmp_path, out):
    public, private, unlicensed, evaluation = generate_texts(4)
    sources = [
        write_source(tmp_path / "public", [public, evaluation]),
        write_source(tmp_path / "private", [private, public, MARKUP], private=True),
        write_source(tmp_path / "unlicensed", [unlicensed], licence=None),
    ]
    keys = {"evaluation_sets": [write_source(tmp_path / "evaluation", [evaluation])]}
    corpus = build_corpus(out, *sources, **keys)
    for row in corpus.rejected.iter_rows(named=True):
        save_row_decision(out, "keep", row)
    save_row_decision(out, "edit", find_row(corpus.read_rows(), private), [KABYLE[0]], private=True)
    save_row_decision(out, "edit", find_row(corpus.read_rows(), unlicensed), [KABYLE[1]])
    save_row_decision(out, "edit", find_row(corpus.read_rows(), public), [KABYLE[2]], private=True)
    corpus = build_corpus(out, *sources, **keys)
    assert corpus.get_texts() == sorted([public, MARKUP, *KABYLE[:3]])
    assert set(pl.read_parquet(out / "data/default")["text"]) == {public}


def test_a_decision_on_a_chat_message_leaves_its_repeats(tmp_path, out):
    chat = tmp_path / "chat.txt"
    texts = ["ih", *KABYLE, "ih"]
    chat.write_text(
        "".join(f"01/02/2024, 10:0{i} - {'AB'[i % 2]}li: {text}\n" for i, text in enumerate(texts))
    )
    source = {"location": str(chat), "format": "whatsapp"}
    save_row_decision(
        out, "drop", find_row(build_corpus(out, source).read_rows("conversations"), "ih"), private=True
    )
    assert build_corpus(out, source).get_texts("conversations") == sorted(texts[1:])


def test_a_chosen_letter_is_applied_on_top_of_the_key_file(tmp_path, out):
    book = write_page(STORY, Face(COMMON_KEY, name="Amazigh")).save(tmp_path / "book.pdf")
    (tmp_path / "key.yaml").write_text("fonts: {Amazigh: {$: x, ê: z}}", encoding="utf-8")
    fields = {"document": "book.pdf", "sha256": hash_path(book), "font": "Amazigh"}
    save_decision(out, LetterDecision(**fields, glyph="$", letter="gh"))
    corpus = build_corpus(out, {"location": str(book), "font_keys": str(tmp_path / "key.yaml")})
    assert corpus.get_texts() == sorted(text.replace("ɣ", "gh").replace("ḥ", "z") for text in STORY)
    assert (corpus.manifest.details.review.letters, corpus.manifest.details.review.unmatched) == (1, 0)
