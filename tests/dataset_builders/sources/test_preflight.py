"""What `build` checks before it downloads, and what it keeps after a failure."""

import json

import pytest

from tests.support.corpora import build_corpus, generate_texts, read_files, write_source
from tests.support.sources import build_parquet
from tiwizi.dataset_builders.corpus.preprocessing import Preprocessor
from tiwizi.dataset_builders.sources import fetching
from tiwizi.errors import TiwiziError

TEXTS = generate_texts(2000)


@pytest.fixture(autouse=True)
def _use_small_samples(monkeypatch):
    monkeypatch.setattr(fetching, "SAMPLE_BYTES", 4000)


def test_all_failures_are_reported_before_any_download(hub, web, tmp_path):
    lines = "".join(json.dumps({"sentence": text}) + "\n" for text in TEXTS)
    hub.add("dataset", "o/good", {"a.parquet": build_parquet({"text": TEXTS})})
    hub.add("dataset", "o/parquet", {"a.parquet": build_parquet({"texte": TEXTS})})
    hub.add("dataset", "o/jsonl", {"a.jsonl": '{"text": "Azul."}', "b.jsonl": lines})
    hub.add("dataset", "o/gated", {"a.txt": "Azul."}, gated=True)
    hub.repos["dataset", "o/gated"].access_granted = False
    web.files["a.csv"] = "\n".join(["id,kab", *(f"1,{text}" for text in TEXTS)]).encode()
    locations = {name: f"o/{name}" for name in ("good", "parquet", "jsonl", "gated", "missing")}
    locations |= {"csv": f"{web.url}/a.csv", "dump": f"{web.url}/dump.xml.bz2"}
    sources = [{"name": name, "location": location, "column": "text"} for name, location in locations.items()]
    local = write_source(tmp_path / "local", TEXTS[:5], document_column="folder")
    with pytest.raises(TiwiziError) as error:
        build_corpus(
            tmp_path / "out", *sources, local, evaluation_sets=[{"name": "test", "location": "o/test"}]
        )
    header, *failures, remedy = str(error.value).splitlines()
    expected = {
        "parquet": "a.parquet has no column 'text'; did you mean 'texte'?",
        "jsonl": "b.jsonl has no column 'text'",
        "gated": "is gated",
        "missing": "no such repository",
        "csv": "a.csv has no column 'text'",
        "dump": "404",
        "local": "has no column 'folder'",
        "test": "no such repository",
    }
    assert header == "8 sources failed:"
    for failure, (name, cause) in zip(failures, expected.items(), strict=True):
        assert f") {name}" in failure and cause in failure
    assert " ".join(f"--skip {name}" for name in expected) in remedy
    assert not list((tmp_path / "hf-home").rglob("a.parquet"))


def test_a_truncated_sample_causes_no_failure(hub, tmp_path):
    table = "\n".join(["id,text", *(f'1,"{text}\nɣ"' for text in TEXTS)]).encode("utf-16")
    hub.add("dataset", "o/d", {"a.csv": table, "b.parquet": build_parquet({"text": TEXTS})})
    corpus = build_corpus(tmp_path / "out", {"location": "o/d", "column": "text"})
    assert corpus.manifest.inputs[0].revision == hub.repos["dataset", "o/d"].head


def test_skipping_a_failed_source_keeps_the_preprocessed_chunks(tmp_path, monkeypatch):
    first, last = write_source(tmp_path / "first", TEXTS[:50]), write_source(tmp_path / "last", TEXTS[50:70])
    (tmp_path / "bad.txt").write_bytes(b"caf\xe9 noir")
    sources = [first, {"name": "bad", "location": str(tmp_path / "bad.txt")}, last]
    analyze_texts, row_counts = Preprocessor._analyze_texts, []

    def count_rows(self, texts, writer):
        row_counts.append(len(texts))
        return analyze_texts(self, texts, writer)

    monkeypatch.setattr(Preprocessor, "_analyze_texts", count_rows)
    with pytest.raises(TiwiziError, match="--skip bad"):
        build_corpus(tmp_path / "out", *sources)
    resumed = build_corpus(tmp_path / "out", *sources, skip=["bad"])
    assert row_counts == [50, 20]
    assert read_files(resumed.directory) == read_files(
        build_corpus(tmp_path / "fresh", *sources, skip=["bad"]).directory
    )
