"""The built-in recipe, against loopback copies of its sources in their own formats."""

import bz2
import json
import random
from itertools import product

import polars as pl
import pytest
import yaml

from tests.support.corpora import build_corpus, generate_texts
from tests.support.sources import build_parquet, build_tarball, build_wiki_dump, write_source_files
from tiwizi.dataset_builders.corpus.recipe import BUILTIN_RECIPES
from tiwizi.release import read_manifest

pymupdf = pytest.importorskip("pymupdf")

# Model-written. Each source is given a sentence of its own.
SENTENCES = [
    f"{who} {what} {when}."
    for who, what, when in product(
        ["Argaz-nni", "Aqcic-agi", "Gma ameqqran", "Amdakkel-iw", "Aselmad-nsen"],
        ["yekcem s axxam", "yeqqim deg tebhirt", "yexdem deg lexla"],
        ["tameddit n wass", "deg unebdu"],
    )
]
ENGLISH = "The man went into the house in the evening."
HELD_OUT = ["Tamurt-a tesɛa idurar ɛlayen d yisaffen meqqren.", "Yal aseggas ttasen-d yinebgawen seg tmura."]


def build_pdf(text):
    with pymupdf.open() as document:
        document.new_page().insert_text((72, 200), text)
        return document.tobytes()


def build_config_files(name, path, body, **card):
    configs = [
        {"config_name": item, "data_files": pattern} for item, pattern in ((name, path), ("other", "other/*"))
    ]
    readme = f"---\n{yaml.safe_dump({'configs': configs, **card})}---\n"
    return {"README.md": readme, path.replace("*", "0"): body, "other/0.txt": "Not Kabyle."}


def build_hub_fixtures(next_sentence):
    def build_table(column="text", **columns):
        return build_parquet([{column: next_sentence(), **columns}])

    def build_nested_table():
        return {
            "data/train.parquet": build_parquet([{"translation": {"en": ENGLISH, "kab": next_sentence()}}])
        }

    page = {"url": "https://example.org/page"}
    memory = {"source": ENGLISH, "target": next_sentence(), "source_lang": "en", "target_lang": "kab"}
    return {
        **{
            f"Imsidag-community/kabyle-{name}": {"data/train.parquet": build_table(folder=name, line_no=1)}
            for name in ("corpus-ummto", "corpus-ubouira", "corpus-hca", "raw-text")
        },
        "Imsidag-community/kabyle-datasets-mono": {
            f"{key}.jsonl": json.dumps({"text": next_sentence(), key: 1}) for key in "abc"
        },
        "taqbaylit/tatoeba-kabyle-mono-cleaned": {
            "README.md": "---\nlicense: mit\n---\n",
            "a.txt": next_sentence(),
        },
        "wikimedia/wikipedia": build_config_files(
            "20231101.kab", "20231101.kab/train-*.parquet", build_table(title="A", **page)
        ),
        "HuggingFaceFW/fineweb-2": build_config_files(
            "kab_Latn", "data/kab_Latn/train/*.parquet", build_table(**page), license="odc-by"
        ),
        "cis-lmu/GlotCC-V1": build_config_files(
            "kab-Latn", "v1.0/kab-Latn/*.parquet", build_table("content")
        ),
        "taqbaylit/timucuha-kabyle-tales": {"tales.parquet": build_table("kabyle")},
        "taqbaylit/tatoeba-en-kab": build_nested_table(),
        "boffire/kabyle-english-TM": {"tm.jsonl": json.dumps(memory)},
        "boffire/kabyle-english-translatewiki": build_nested_table(),
        "Imsidag-community/nllb_en_kab": {"data/train.parquet": build_table("kabyle", english=ENGLISH)},
        "boffire/kabyle-verbs": build_config_files(
            "lemmatizer", "lemmatizer/*.parquet", build_table("form", infinitif="kcem")
        ),
        **{
            f"taqbaylit/{name}": {
                "book.pdf": build_pdf(next_sentence()),
                "metadata.csv": "title,year\nA,2001\n",
            }
            for name in ("ayamun-pdfs", "bouira", "adlis-pdfs")
        },
        "Davlan/sib200": build_config_files(
            "kab_Latn", "data/kab_Latn/*.tsv", f"index_id\tcategory\ttext\n1\ttravel\t{HELD_OUT[1]}\n"
        ),
    }


def build_web_fixtures(next_sentence):
    sentences = enumerate([next_sentence(), *HELD_OUT, "Azul fell-awen."], 1)
    compressed = {
        "kab/kab_sentences_detailed.tsv": "".join(
            f"{n}\tkab\t{text}\tuser1\t\\N\t\\N\n" for n, text in sentences
        ),
        "kab/kab-eng_links.tsv": "1\t10\n",
        "kab/kab-fra_links.tsv": "1\t20\n",
        "eng/eng_sentences.tsv": f"10\teng\t{ENGLISH}\n",
        "fra/fra_sentences.tsv": "20\tfra\tL'homme est entré dans la maison le soir.\n",
    }
    flores = {f"./flores200_dataset/dev/{code}.dev": HELD_OUT[0] for code in ("kab_Latn", "eng_Latn")}
    tests = "Helsinki-NLP/OPUS-MT-testsets/master/testsets/{}-kab/tatoeba-test-v2021-08-07.kab"
    return {
        **{
            f"exports/per_language/{name}.bz2": bz2.compress(text.encode())
            for name, text in compressed.items()
        },
        "kabwiki/latest/kabwiki-latest-pages-articles.xml.bz2": bz2.compress(
            build_wiki_dump({"B": next_sentence()}).encode()
        ),
        "nllb/flores200_dataset.tar.gz": build_tarball(flores),
        **{tests.format(code): b"Azul fell-awen.\n" for code in ("eng", "fra")},
    }


@pytest.fixture
def recipe(hub, web, tmp_path):
    """The recipe's file with nothing changed but the hosts."""
    next_sentence = iter(SENTENCES).__next__
    for name, files in build_hub_fixtures(next_sentence).items():
        hub.add("dataset", name, files)
    web.files |= build_web_fixtures(next_sentence)
    write_source_files(
        tmp_path,
        {"cv/validated_sentences.tsv": f"sentence_id\tsentence\tclips_count\na\t{next_sentence()}\t1"},
    )
    content = yaml.safe_load((BUILTIN_RECIPES / "kabyle.yaml").read_bytes())
    for source in content["sources"] + content["evaluation_sets"]:
        if "://" in source["location"]:
            source["location"] = f"{web.url}/{source['location'].split('/', 3)[3]}"
    return write_source_files(tmp_path, {"kabyle.yaml": yaml.safe_dump(content)})


def test_every_source_gives_rows_under_its_own_terms(recipe, cli, tmp_path):
    outcome = cli("build", recipe, "--source", f"common-voice={tmp_path / 'cv'}", "--out", tmp_path / "out")
    assert outcome.code == 0, outcome.err
    manifest = read_manifest(tmp_path / "out")
    shards = {shard.path: pl.read_parquet(tmp_path / "out" / shard.path) for shard in manifest.shards}

    def list_sources(prefix):
        return {name for path, rows in shards.items() if path.startswith(prefix) for name in rows["source"]}

    withheld = {"common-voice", "imsidag-raw-text", "ayamun-books", "bouira-theses", "adlis-books"}
    assert list_sources("") == {source["name"] for source in yaml.safe_load(recipe.read_bytes())["sources"]}
    assert list_sources("local/") == withheld and not list_sources("data/") & withheld
    assert list_sources("data/noncommercial/") == {"tales", "nllb"}
    assert list_sources("data/words/") == {"verbs"} and "verbs" not in list_sources("data/default/")
    assert list_sources("data/parallel_fra/") == {"tatoeba"}
    assert list_sources("data/parallel_eng/") == {
        "tatoeba",
        "tatoeba-english",
        "translation-memory",
        "translatewiki",
    }
    texts = {text for rows in shards.values() for text in rows["text"]}
    assert not texts & {*HELD_OUT, "Azul fell-awen.", "Not Kabyle."}
    assert all(source.revision and source.credit for source in manifest.inputs)


def test_a_failing_source_stops_the_build_by_name(recipe, web, cli, tmp_path):
    del web.files["kabwiki/latest/kabwiki-latest-pages-articles.xml.bz2"]
    outcome = cli("build", recipe, "--out", tmp_path / "out")
    assert outcome.code == 1
    assert "wikipedia: " in outcome.err and "--skip wikipedia" in outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["imsidag-ummto", "imsidag-ubouira", "imsidag-hca"])
def test_shuffled_book_lines_are_ordered_and_stay_in_one_split(hub, tmp_path, name):
    sources = yaml.safe_load((BUILTIN_RECIPES / "kabyle.yaml").read_bytes())["sources"]
    source = next(source for source in sources if source["name"] == name)
    texts = generate_texts(720)
    lines = [
        {"text": text, "folder": f"thesis-{index // 12:02d}", "line_no": str(index % 12)}
        for index, text in enumerate(texts)
    ]
    random.Random(0).shuffle(lines)
    hub.add(
        "dataset", source["location"], {f"data/{n}.parquet": build_parquet(lines[n::3]) for n in range(3)}
    )
    rows = build_corpus(tmp_path / "out", source, splits={"validation": 0.1, "test": 0.1}).read_rows()
    assert rows["split"].n_unique() == 3
    for _, thesis in rows.group_by("document"):
        start = 12 * int(thesis["document"][0][-2:])
        assert (thesis["text"].to_list(), thesis["split"].n_unique()) == (texts[start : start + 12], 1)
