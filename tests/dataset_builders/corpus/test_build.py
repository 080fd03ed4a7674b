import gzip
import io

import polars as pl
import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, read_files, write_source
from tiwizi.dataset_builders.corpus import planning, shard_writer
from tiwizi.dataset_builders.corpus.preprocessing import Preprocessor
from tiwizi.dataset_builders.readers import formats
from tiwizi.errors import TiwiziError
from tiwizi.hub.publish import push

PAIR_OPTIONS = {"translation_column": "en", "translation_language": "eng"}


def build_pairs(*texts):
    return [{"text": text, "en": f"Translation {len(text)} of it."} for text in texts]


def test_text_pairs_chat_spelling_and_noncommercial_text_have_their_own_configs(tmp_path):
    twice = [{"text": KABYLE[0], "en": en} for en in ("He said so.", "He told him so.", "he said so")]
    free = write_source(tmp_path / "free", twice, **PAIR_OPTIONS)
    restricted = write_source(
        tmp_path / "restricted", build_pairs(KABYLE[1]), licence="cc-by-nc-4.0", **PAIR_OPTIONS
    )
    corpus = build_corpus(tmp_path / "out", free, restricted)
    assert {config: corpus.get_texts(config) for config in corpus.configs} == {
        "default": [KABYLE[0]],
        "sentences": [KABYLE[0]],
        "respelt": ["Yennayas babas ad dyas azekka gher taddart."],
        "parallel_eng": [KABYLE[0]] * 2,
        "noncommercial": [KABYLE[1]],
        "parallel_eng_noncommercial": [KABYLE[1]],
    }
    assert (corpus.manifest.counts["kept"], corpus.manifest.counts["rejected"]) == (3, 1)


def test_a_corpus_that_is_all_noncommercial_has_a_default_config(tmp_path):
    corpus = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", KABYLE, licence="cc-by-nc-4.0"), respell=False
    )
    assert corpus.configs == {"default", "sentences"}
    assert "license: cc-by-nc-4.0" in corpus.card


def test_withheld_rows_load_locally_and_are_not_pushed_in_any_config(tmp_path, hub):
    import datasets

    (tmp_path / "secretchat.txt").write_text("sekretmessage\n")
    sources = [
        write_source(tmp_path / "open", build_pairs(KABYLE[0]), **PAIR_OPTIONS),
        write_source(tmp_path / "unknown", build_pairs("Sekret amezwaru."), licence=None, **PAIR_OPTIONS),
        write_source(
            tmp_path / "voice",
            build_pairs("Sekret wis sin."),
            licence="cc0-1.0",
            publish=False,
            **PAIR_OPTIONS,
        ),
        write_source(
            tmp_path / "secretdiary",
            build_pairs("Sekret wis tlata."),
            private=True,
            files=["secret*"],
            **PAIR_OPTIONS,
        ),
        {"location": str(tmp_path / "secretchat.txt"), "format": "chat"},
        write_source(tmp_path / "secretskipped", ["Sekret wis rebɛa."], private=True),
    ]
    tests = write_source(tmp_path / "secrettests", ["Sekret wis xemsa."], private=True)
    build_corpus(
        tmp_path / "out", *sources, write_source(tmp_path / "secretdropped", ["Sekret."], private=True)
    )
    build_corpus(tmp_path / "out", *sources, skip=["secretskipped"], evaluation_sets=[tests])
    assert datasets.load_dataset(str(tmp_path / "out"), split="all").num_rows == 4
    push(tmp_path / "out", "someone/corpus", "v1.0.0")
    for name, body in hub.repos["dataset", "someone/corpus"].get_files().items():
        text = str(pl.read_parquet(io.BytesIO(body)).rows()) if name.endswith(".parquet") else body.decode()
        assert "sekret" not in text.lower(), name
        assert "secret" not in text, name
        assert str(tmp_path) not in text, name
    sent = datasets.load_dataset("someone/corpus", "parallel_eng", revision="v1.0.0", split="all")
    assert list(sent["text"]) == [KABYLE[0]]


def test_load_dataset_shows_the_new_rows_after_a_rebuild(tmp_path, hub):
    import datasets

    for texts in (KABYLE[:2], KABYLE[2:4]):
        build_corpus(tmp_path / "out", write_source(tmp_path / "a", texts))
        assert list(datasets.load_dataset(str(tmp_path / "out"), split="all")["text"]) == texts


def test_output_bytes_do_not_depend_on_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 30_000)
    for number in range(4):
        write_source(
            tmp_path / "in" / str(number), generate_texts(150, seed=number % 3) + generate_texts(2, words=90)
        )
    rows = {"location": str(tmp_path / "in"), "licence": "mit"}
    first = build_corpus(tmp_path / "one", rows)
    expected = read_files(first.directory)
    assert sum(shard.split == "train" for shard in first.manifest.shards) > 4
    assert read_files(build_corpus(tmp_path / "one", rows).directory) == expected
    monkeypatch.setattr(formats, "BATCH_BYTES", 1)
    assert read_files(build_corpus(tmp_path / "two", rows).directory) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "one", "two"]


def test_the_card_has_counts_credit_the_funnel_limits_and_changes(tmp_path):
    old, kept = (
        write_source(tmp_path / "old", KABYLE[:1]),
        write_source(tmp_path / "kept", KABYLE[1:3], credit="A <b>club</b>"),
    )
    assert "No earlier version" in build_corpus(tmp_path / "out", old, kept).card
    new = write_source(tmp_path / "new", [*KABYLE[2:], "123"], licence="cc-by-sa-4.0")
    card = build_corpus(tmp_path / "out", kept, new, known_limits=["Mostly proverbs."]).card
    for expected in [
        "| new | cc-by-sa-4.0 | 4 | 2 | 14 | `duplicate` (1), `no_letters` (1) |",
        "A &lt;b&gt;club&lt;/b&gt;",
        "](funnel.svg)",
        "| `default` | 2 | 1 | 0 |",
        "- New sources: new.\n- Dropped sources: old.",
        "- Mostly proverbs.",
    ]:
        assert expected in card
    assert "no_letters" in (tmp_path / "out" / "funnel.svg").read_text()


def test_a_third_language_needs_only_a_profile(tmp_path):
    (tmp_path / "ewe").mkdir()
    profile = "code: ewe_Latn\nname: Ewe\nletters: abdɖeɛfƒgɣhiklmnŋoɔprstuvʋwxyz\nlookalikes: {ε: ɛ, η: ŋ}\n"
    (tmp_path / "ewe" / "profile.yaml").write_text(profile, encoding="utf-8")
    rows = write_source(tmp_path / "a", ["ηdi na mi.", "Ŋdi na mi!", "Akpe kaka.", "Доброе утро."])
    corpus = build_corpus(tmp_path / "out", rows, lang=str(tmp_path / "ewe"), identifier="builtin")
    assert corpus.configs == {"default", "sentences"}
    assert corpus.get_texts() == ["Akpe kaka.", "ŋdi na mi."]
    assert corpus.manifest.language == "ewe_Latn"
    assert "was not checked" in corpus.card


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_CORPUS_BYTES", 4), ("MAX_CORPUS_BYTES", 1000), ("MAX_CORPUS_ROWS", 4)]
)
def test_a_corpus_over_a_limit_is_rejected_before_preprocessing(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(planning, limit, value)
    monkeypatch.delattr(Preprocessor, "_process_batch")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(KABYLE * 100).encode()))
    with pytest.raises(TiwiziError, match="exceed the limit"):
        build_corpus(tmp_path / "out", str(tmp_path / "a.txt.gz"))


def test_an_empty_result_names_its_cause_and_leaves_the_previous_release(tmp_path):
    before = read_files(build_corpus(tmp_path / "out", write_source(tmp_path / "a", KABYLE)).directory)
    with pytest.raises(TiwiziError, match=r"every row was rejected \(2 no_letters\)"):
        build_corpus(tmp_path / "out", write_source(tmp_path / "a", ["1", "2"]))
    assert read_files(tmp_path / "out") == before


def test_a_build_never_replaces_its_own_source(tmp_path):
    build_corpus(tmp_path / "out", write_source(tmp_path / "a", KABYLE))
    with pytest.raises(TiwiziError, match="which the build would replace"):
        build_corpus(tmp_path / "out", {"location": str(tmp_path / "out")})


def test_the_names_of_excluded_files_are_not_published(tmp_path):
    for name in ("a", "letters-of-b", "letters-of-c"):
        write_source(tmp_path / "in" / name, KABYLE)
    directory = {"location": str(tmp_path / "in"), "licence": "mit", "exclude": "letters-of-b*"}
    corpus = build_corpus(tmp_path / "out", directory, exclude="letters-of-c*")
    assert "letters-of" not in corpus.card + corpus.manifest.to_json()


def test_single_words_have_their_own_config_and_displace_no_sentence(tmp_path):
    verbs = write_source(tmp_path / "verbs", ["kcem", "kecmeɣ"], licence="cc0-1.0", single_words=True)
    corpus = build_corpus(tmp_path / "out", verbs, write_source(tmp_path / "a", ["Kcem!"]))
    assert (corpus.get_texts(), corpus.get_texts("words")) == (["Kcem!"], ["kecmeɣ"])
