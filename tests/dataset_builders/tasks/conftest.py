from itertools import product

import polars as pl
import pytest

from tests.support.sources import build_wiki_dump, write_source_files
from tiwizi.dataset_builders.corpus.build import build
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe
from tiwizi.release import create_release

# All model-written.
WHO = {"Argaz-nni": "The man", "Aqcic-agi": "This boy", "Gma-s": "His brother"}
DID = {"yekcem s axxam": "went home", "yeqqim deg tebḥirt": "sat outside", "iṣubb ɣer wasif": "went down"}
WHEN = {"ṣṣbeḥ": "at dawn", "tameddit": "at dusk", "iḍelli": "yesterday", "ilindi": "last year"}
HELD_OUT = {"iḍelli": "validation", "ilindi": "test"}
PARAGRAPH = (
    "Yella yiwen wergaz deg taddart, yesɛa tlata n warraw-is d yiwet n teqcict. "
    "Yal ṣṣbeḥ ad yekker zik ad iruḥ ɣer lexla n M. Akli, ad yexdem alamma yeɣli yiṭij. "
    "Tameddit ad d-yuɣal s axxam, ad yeqqim rrif n lkanun ad d-yeḥku timucuha."
)
ARTICLES = {
    "Tizi Wezzu (tamdint)": "'''Tizi Wezzu''' d tamdint tameqqrant n tmurt n Leqbayel.\n\nTesɛa tuddar.",
    "Umuɣ n tuddar": "Da ad tafem kra n yismawen i d-yettuɣalen s waṭas deg tmurt-nneɣ.",
}


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    pairs = [
        (f"{who} {did} {when}.", f"{WHO[who]} {DID[did]} {WHEN[when]}.")
        for who, did, when in product(WHO, DID, WHEN)
    ]
    files = {
        "eng.tsv": "kab\teng\n" + "".join(f"{text}\t{translation}\n" for text, translation in pairs),
        "fra.tsv": "kab\tfra\nUr ẓriɣ ara {text} anida i iruḥ.\tJe ne sais pas {language} où il est allé.\n",
        "book.txt": PARAGRAPH,
        "wiki.xml": build_wiki_dump(ARTICLES),
    }
    write_source_files(directory, files)
    licences = {"eng.tsv": "cc-by-4.0", "fra.tsv": "cc0-1.0"}
    sources = [{"location": directory / name, "licence": licences.get(name)} for name in files]
    plain = {"splits": {"validation": 0, "test": 0}, "identifier": "none", "filters": {"without": ["markup"]}}
    return directory / "built", build(CorpusRecipe(lang="kab", sources=sources, **plain), directory / "built")


@pytest.fixture(scope="session")
def corpus_with(built, tmp_path_factory):
    """The corpus with some columns of its English pairs changed, and a few of them held out."""
    directory, manifest = built

    def copy(**columns):
        out = tmp_path_factory.mktemp("corpus")
        with create_release(out) as writer:
            for shard in manifest.shards:
                rows = pl.read_parquet(directory / shard.path)
                rows = rows.with_columns(**columns) if shard.config == "parallel_eng" else rows
                split_name = pl.col("text").str.extract(r"^Gma-s .* (iḍelli|ilindi)\.$").replace(HELD_OUT)
                for (split,), part in rows.group_by(
                    split_name.fill_null("train").alias("split_name"), maintain_order=True
                ):
                    publishable = not shard.path.startswith("local/")
                    writer.add_shard(part, config=shard.config, split=split, publishable=publishable)
            writer.finish(manifest)
        return out

    return copy


@pytest.fixture(scope="session")
def corpus(corpus_with):
    return corpus_with()
