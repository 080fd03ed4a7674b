"""A row keeps its split permanently, however its source changes between builds."""

import json
import random

import pytest

from tests.support.corpora import build_corpus, generate_texts, write_source
from tiwizi.dataset_builders.corpus import publication
from tiwizi.dataset_builders.corpus.versions import SPLIT_HISTORY
from tiwizi.hub.publish import push

LARGE_FRACTIONS = {"validation": 0.3, "test": 0.3}


def make_variant(text):
    return text.replace(" ", " daɣen ", 1)


@pytest.mark.parametrize("seed", range(2))
def test_no_sequence_of_builds_moves_a_row_or_leaks_a_variant(tmp_path, seed):
    generator = random.Random(seed)
    texts = {name: generate_texts(40, seed=index) for index, name in enumerate("abc")}
    expected, variant_pairs = {}, 0
    for step in range(6):
        originals = [text for rows in texts.values() for text in rows if "daɣen" not in text]
        texts[generator.choice("abc")] += [
            *map(make_variant, generator.sample(originals, 20)),
            *generate_texts(20, seed=10 + step),
        ]
        sources = [
            write_source(tmp_path / name, texts[name])
            for name in generator.sample("abc", generator.randint(1, 3))
        ]
        fraction = generator.choice([0.05, 0.3])
        splits = build_corpus(
            tmp_path / "out", *sources, splits={"validation": fraction, "test": fraction}
        ).get_splits()
        assert splits == {text: expected.setdefault(text, split) for text, split in splits.items()}
        variant_pairs += sum(make_variant(text) in splits for text in splits)
        assert all(splits.get(make_variant(text), split) == split for text, split in splits.items())
    assert variant_pairs > 20


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_restored_source_gets_its_splits_back(tmp_path, hub, on_hub):
    kept, dropped = (
        write_source(tmp_path / "a", generate_texts(20)),
        write_source(tmp_path / "b", generate_texts(60, seed=1)),
    )
    versions = [build_corpus(tmp_path / "v0", kept, dropped, splits=LARGE_FRACTIONS)]
    for number, sources in enumerate([[kept], [kept, dropped]]):
        previous = str(versions[-1].directory)
        if on_hub:
            push(versions[-1].directory, "someone/corpus", f"v1.{number}.0")
            previous = "someone/corpus"
        versions.append(build_corpus(tmp_path / f"v{number + 1}", *sources, previous=previous))
    assert versions[2].get_splits() == versions[0].get_splits()


def test_splits_survive_the_loss_of_a_shard(tmp_path):
    rows = write_source(tmp_path / "a", generate_texts(60))
    first = build_corpus(tmp_path / "out", rows, splits=LARGE_FRACTIONS)
    expected = first.get_splits()
    (first.directory / first.manifest.shards[0].path).unlink()
    assert build_corpus(tmp_path / "out", rows).get_splits() == expected


def test_every_corpus_among_the_sources_contributes_its_splits(tmp_path):
    corpora = [
        build_corpus(
            tmp_path / f"v{seed}",
            write_source(tmp_path / "a", generate_texts(40, seed=seed)),
            splits=LARGE_FRACTIONS,
        )
        for seed in range(2)
    ]
    merged = build_corpus(tmp_path / "out", *(str(corpus.directory) for corpus in corpora))
    assert merged.get_splits() == corpora[0].get_splits() | corpora[1].get_splits()


def test_a_row_keeps_its_split_when_it_is_first_redacted(tmp_path, monkeypatch):
    rows = write_source(tmp_path / "a", [f"{text} 0661 22 33 44" for text in generate_texts(40, words=12)])
    with monkeypatch.context() as patch:
        patch.setattr(publication, "_apply_redaction", lambda rows, _: rows)
        first = build_corpus(tmp_path / "out", rows, splits=LARGE_FRACTIONS)
    expected = {text.replace("0661 22 33 44", "[phone]"): split for text, split in first.get_splits().items()}
    manifest = json.loads((first.directory / "manifest.json").read_text())
    del manifest["details"]["redacted"], manifest["files"][SPLIT_HISTORY]
    (first.directory / "manifest.json").write_text(json.dumps(manifest))
    (first.directory / SPLIT_HISTORY).unlink()
    assert build_corpus(tmp_path / "out", rows).get_splits() == expected
