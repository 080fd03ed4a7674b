"""Building corpora from small generated sources, and reading the result."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tiwizi.dataset_builders.corpus.build import build
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe
from tiwizi.manifest import Manifest

# Model-written.
KABYLE = [
    "Yenna-yas baba-s ad d-yas azekka ɣer taddart.",
    "Tamurt n Leqbayel tesɛa idurar d isaffen.",
    "Ur ẓriɣ ara anida i d-ǧǧiɣ tisura n uxxam.",
    "Arrac tturaren deg ubrid almi d tameddit.",
    "Tewwi-d yemma aman seg tala ṣṣbeḥ zik.",
]


def generate_words(generator, count):
    letters = "bcdfgḥjklmnqrsṭwxyzɣ"
    return [
        "".join(generator.choice(letters) + generator.choice("aeiu") for _ in range(generator.randint(2, 4)))
        for _ in range(count)
    ]


def generate_texts(count, *, seed=0, words=7):
    """Return `count` unrelated texts of `words` pseudowords each."""
    generator = random.Random(seed)
    return [" ".join(generate_words(generator, words)).capitalize() + "." for _ in range(count)]


def write_source(path, rows, licence="cc-by-4.0", **keys):
    """Write `rows`, texts or mappings, as JSONL at `path`, and return the keys of a source for them."""
    records = [{"text": row} if isinstance(row, str) else row for row in rows]
    path = path.with_suffix(".jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return {"location": str(path), "name": path.stem, "licence": licence} | keys


@dataclass
class BuiltCorpus:
    directory: Path
    manifest: Manifest

    def read_rows(self, config="default"):
        shards = [shard for shard in self.manifest.shards if shard.config == config]
        return pl.concat(
            pl.read_parquet(self.directory / item.path).with_columns(split=pl.lit(item.split))
            for item in shards
        )

    def get_texts(self, config="default"):
        return sorted(self.read_rows(config)["text"])

    def get_splits(self, config="default"):
        return dict(self.read_rows(config).select("text", "split").iter_rows())

    @property
    def configs(self):
        return {shard.config for shard in self.manifest.shards}

    @property
    def rejected(self):
        return pl.read_parquet(self.directory / "local" / "rejected")

    @property
    def card(self):
        return (self.directory / "README.md").read_text(encoding="utf-8")


def build_corpus(out, *sources, **keys):
    """Build `sources` into `out`, without language identification unless `keys` enables it."""
    recipe = CorpusRecipe.model_validate({"lang": "kab", "identifier": "none", "sources": sources} | keys)
    return BuiltCorpus(out, build(recipe, out))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
