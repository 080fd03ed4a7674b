"""A secret planted in each position that must stay private never reaches a public repository.

Each case is seeded by its name, which fixes the secret, the text around it and its line number.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from random import Random

import polars as pl
import pytest
from huggingface_hub import hf_hub_download

from tests.support.instructions import generate_persian, toy_encoder  # noqa: F401
from tests.support.tiny_model import generate_sentences
from tiwizi import (
    CorpusRecipe,
    CurateRecipe,
    TasksRecipe,
    TiwiziError,
    TokenizerRecipe,
    build,
    curate,
    instruct,
    push,
    train_tokenizer,
)

LICENCE = "cc-by-4.0"
CARD = f"---\nlicense: {LICENCE}\n---\n"


class Case:
    """Writes inputs into the working directory. Each `plant_*` method returns the sources to build from."""

    def __init__(self, seed, hub):
        self.random, self.hub = Random(seed), hub
        self.secret = "".join(
            self.random.choice("bdfglmnqrstz") + self.random.choice("aiu") for _ in range(6)
        )
        self.sentence = f"Aqcic yufa-d {self.secret} deg taddart."
        self.lines = generate_sentences(self.random.randint(220, 300), seed)

    def insert(self, *lines, into=None):
        others = into or self.lines
        index = self.random.choice([0, len(others), self.random.randrange(len(others))])
        return [*others[:index], *lines, *others[index:]]

    def write(self, path, lines, **terms):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return {"location": path, "licence": LICENCE} | terms

    def write_records(self, name, record, **defaults):
        others = [{"text": line} | defaults for line in self.lines]
        return self.write(name, list(map(json.dumps, self.insert(record, into=others))))

    def plant_in_open_text(self):
        return [self.write("a.txt", self.insert(self.sentence))]

    def plant_in_private_source(self):
        return [self.write("a.txt", self.insert(self.sentence), private=True)]

    def plant_in_private_source_name(self):
        name = f"{self.secret}/{self.secret}-1.txt"
        return [
            self.write(name, self.lines, private=True, credit=f"by {self.secret}", name=f"{self.secret} 2")
        ]

    def plant_in_private_file_pattern(self):
        self.write(f"chats/{self.secret}.txt", self.lines)
        return [{"location": "chats", "files": f"{self.secret}*", "private": True, "licence": LICENCE}]

    def plant_in_private_copy_of_open_row(self):
        records = [
            {"text": line, "author": self.secret, "url": f"https://a.example/{self.secret}"}
            for line in generate_sentences(60)
        ]
        return [
            self.write("a.jsonl", list(map(json.dumps, records)), private=True, trust=100, licence="cc0-1.0")
        ]

    def plant_in_unlicensed_source(self):
        return [self.write("a.txt", self.insert(self.sentence), licence=None)]

    def plant_in_excluded_file(self):
        self.write("texts/a.txt", self.lines)
        self.write(f"texts/private/{self.secret}.txt", [self.sentence])
        patterns = ["private", "private/", f"./private/{self.secret}.txt", f"texts/private/{self.secret}.txt"]
        return [{"location": "texts", "licence": LICENCE, "exclude": self.random.choice(patterns)}]

    def plant_in_dropped_source_name(self):
        self.build([self.write(f"{self.secret}.txt", self.lines)])
        return []

    def plant_in_chat(self):
        messages = [f"03/02/2024, 10:{minute} - Dihya: {self.sentence} {minute}" for minute in range(10, 16)]
        return [self.write("a.txt", self.insert(*messages))]

    def plant_in_message_table(self):
        rows = [f"2024-02-03 10:00,Dihya,{line}" for line in self.insert(self.sentence)]
        return [self.write("a.csv", ["time,sender,text", *rows])]

    def plant_in_email_address(self):
        return [
            self.write("a.txt", self.insert(f"Aqcic yura i {self.secret}@example.org deg taddart ass-a."))
        ]

    def plant_in_phone_number(self):
        self.secret = str(self.random.randrange(10**8, 10**9))
        return [self.write("a.txt", self.insert(f"Aqcic yessawel i +213{self.secret} deg taddart ass-a."))]

    def plant_in_url_password(self):
        record = {"text": "Azul fell-awen.", "url": f"https://me:{self.secret}@a.example/"}
        return [self.write_records("a.jsonl", record, url="https://a.example/")]

    def plant_in_url_signature(self):
        record = {"text": "Azul fell-awen.", "url": f"https://a.example/?X-Amz-Signature={self.secret}"}
        return [self.write_records("a.jsonl", record, url="https://a.example/")]

    def plant_in_reserved_row(self):
        record = {"text": self.sentence, "license": "all-rights-reserved"}
        return [self.write_records("a.jsonl", record, license=LICENCE)]

    def plant_in_private_repository(self, **state):
        files = {"README.md": CARD, "a.txt": "\n".join(self.insert(self.sentence))}
        self.hub.add("dataset", "o/d", files, **state or {"private": True})
        return ["o/d"]

    def plant_in_gated_repository(self):
        return self.plant_in_private_repository(gated=True)

    def plant_in_hub_cache(self):
        path = hf_hub_download(*self.plant_in_private_repository(), "a.txt", repo_type="dataset")
        return [{"location": path, "licence": LICENCE}]

    def plant_in_release(self, location="old"):
        self.build(self.plant_in_private_source(), "old")
        return [{"location": location, "licence": LICENCE}]

    def plant_in_local_directory(self):
        return self.plant_in_release("old/local/data/default")

    def plant_in_release_without_manifest(self):
        sources = self.plant_in_release()
        Path("old/manifest.json").unlink()
        return sources

    def plant_in_zipped_release(self):
        sources = self.plant_in_release("old.zip")
        shutil.make_archive("old", "zip", base_dir="old")
        return sources

    def build(self, sources, out="release"):
        sources = [self.write("open.txt", generate_sentences(60)), *sources]
        build(CorpusRecipe.model_validate({"lang": "kab", "identifier": "none", "sources": sources}), out)
        return out

    def find_leaks(self):
        """Return the files, at any commit of a public repository, that contain the secret."""
        return [
            f"{name}/{path}"
            for (_, name), repo in self.hub.repos.items()
            if not (repo.private or repo.gated)
            for files in repo.commits.values()
            for path, body in files.items()
            if self.secret in path + decode_file(path, body).lower()
        ]


def decode_file(path, body):
    return (
        pl.read_parquet(body).write_ndjson() if path.endswith(".parquet") else body.decode(errors="replace")
    )


POSITIONS = [name for name in vars(Case) if name.startswith("plant_") and name != "plant_in_open_text"]


@pytest.fixture
def case(request, hub, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return Case(request.node.name, hub)


def train_word_list(corpus):
    """A word tokenizer has each word of its text, so it stands for a model that repeats anything."""
    train_tokenizer(TokenizerRecipe(data=corpus, kind="word"), Path("tokenizer"))
    return "tokenizer"


def test_a_secret_in_open_text_is_found(case):
    push(case.build(case.plant_in_open_text()), "me/corpus", "v1.0.0", public=True)
    assert case.find_leaks()


@pytest.mark.parametrize("position", POSITIONS)
def test_a_corpus_and_what_is_made_from_it_keep_the_secret(case, position):
    sources = getattr(case, position)()
    try:
        corpus = case.build(sources)
    except TiwiziError:
        assert position in ("plant_in_release_without_manifest", "plant_in_local_directory")
        return
    push(corpus, "me/corpus", "v1.0.0", public=True)
    # Stating a licence makes unlicensed rows publishable, and must lift no other restriction.
    licence = None if position == "plant_in_unlicensed_source" else LICENCE
    rebuilt = case.build([{"location": corpus, "licence": licence}], "rebuilt")
    push(rebuilt, "me/rebuilt", "v1.0.0", public=True)
    # A gate forbids hosting the rows again, and allows training on them.
    if position != "plant_in_gated_repository":
        tokenizer = train_word_list(corpus)
        with suppress(TiwiziError):
            push(tokenizer, "me/tokenizer", "v1.0.0", public=True)
    assert case.find_leaks() == []


@pytest.mark.parametrize("make_release", [str, train_word_list])
def test_a_secret_excluded_from_a_later_version_stays_private(case, make_release):
    source = case.plant_in_excluded_file()[0]
    push(make_release(case.build([source | {"exclude": []}])), "me/release", "v1.0.0")
    release = make_release(case.build([source]))
    with pytest.raises(TiwiziError, match=r"contains v1\.0\.0"):
        push(release, "me/release", "v2.0.0", public=True)
    assert case.find_leaks() == []


def test_a_dropped_source_is_named_if_the_repository_already_lists_it(case):
    push(case.build([case.write("letters.txt", case.lines)]), "me/corpus", "v1.0.0")
    push(case.build([]), "me/corpus", "v2.0.0")
    assert b"Dropped sources: letters.txt" in case.hub.repos["dataset", "me/corpus"].get_files()["README.md"]


def test_tasks_from_a_privately_pushed_corpus_keep_the_secret(case):
    push(case.build(case.plant_in_open_text()), "me/corpus", "v1.0.0")
    instruct(TasksRecipe(lang="kab", corpus="me/corpus", tasks=[{"kind": "spelling"}]), Path("tasks"))
    with pytest.raises(TiwiziError, match="no row of tasks may be published"):
        push("tasks", "me/tasks", "v1.0.0", public=True)


@pytest.mark.parametrize(
    "position",
    [
        "open",
        "private",
        "gated",
        "hub cache",
        "reserved row",
        "release",
        "no manifest",
        "local shard",
        "local alpaca",
    ],
)
def test_curated_instructions_keep_the_secret(case, toy_encoder, position):  # noqa: F811
    def run_curate(location, out):
        sources = ["open.jsonl", location]
        curate(CurateRecipe(lang="fa", sources=sources, licence=LICENCE), Path(out))

    def format_record(seed, suffix="", **cells):
        record = {"instruction": generate_persian(seed), "output": f"{generate_persian(-seed, 25)} {suffix}"}
        return json.dumps(record | cells, ensure_ascii=False)

    case.secret = "".join(case.random.choices("بتدرسفلمن", k=9))
    case.write("open.jsonl", [format_record(seed) for seed in range(1, 20)])
    cells = {"license": "all-rights-reserved"} if position == "reserved row" else {}
    others = [format_record(seed) for seed in range(20, 40)]
    text = "\n".join(case.insert(format_record(50, case.secret, **cells), into=others))
    location = "o/d"
    if position in ("open", "reserved row"):
        location = case.write("a.jsonl", [text])["location"]
    else:
        gated = position == "gated"
        case.hub.add(
            "dataset", location, {"README.md": CARD, "train.jsonl": text}, private=not gated, gated=gated
        )
    if position == "hub cache":
        location = hf_hub_download(location, "train.jsonl", repo_type="dataset")
    elif position in ("release", "no manifest", "local shard", "local alpaca"):
        run_curate(location, "old")
        patterns = {"local shard": "old/local/data/*/train-*", "local alpaca": "old/local/alpaca/train.json"}
        location = str(next(Path().glob(patterns.get(position, "old"))))
        if position == "no manifest":
            Path("old/manifest.json").unlink()
    run_curate(location, "release")
    push("release", "me/instructions", "v1.0.0", public=True)
    assert bool(case.find_leaks()) == (position == "open")
