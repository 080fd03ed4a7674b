import json
import shutil

import polars as pl
import pytest
import yaml

from tests.support.llm import LlmServer
from tests.support.sources import build_parquet, write_source_files
from tiwizi import CorpusRecipe, build
from tiwizi.cards import render_card
from tiwizi.dataset_builders.tasks.examples import hash_to_unit_interval
from tiwizi.dataset_builders.tasks.instruct import instruct
from tiwizi.dataset_builders.tasks.recipe import TasksRecipe
from tiwizi.errors import TiwiziError
from tiwizi.inputs import open_dataset
from tiwizi.recipes import validate_recipe
from tiwizi.release import read_manifest


def load_rows(directory, config=None):
    splits = open_dataset(str(directory), config).splits
    return pl.concat(rows.with_columns(split=pl.lit(name)) for name, rows in splits.items()).collect()


def load_conversations(directory):
    contents = pl.col("messages").list.eval(pl.element().struct["content"])
    return load_rows(directory).with_columns(prompt=contents.list.get(-2), answer=contents.list.last())


@pytest.fixture
def run_instruct(corpus, tmp_path):
    def run(*tasks, **keys):
        values = {"lang": "kab", "corpus": corpus, "tasks": tasks, **keys}
        instruct(validate_recipe(TasksRecipe, values, "recipe", tmp_path), tmp_path / "out")
        return load_conversations(tmp_path / "out")

    return run


def test_both_directions_of_a_pair_keep_the_corpus_split_and_its_license(run_instruct, corpus):
    rows = run_instruct({"kind": "translation", "language": "eng", "prompts": ["{language}: {text}"]})
    pairs = load_rows(corpus, "parallel_eng").select("text", "translation", "split").rows()
    assert {split for *_, split in pairs} == {"train", "validation", "test"}
    assert set(rows.select("prompt", "answer", "language", "split").rows()) == {
        *((f"Kabyle: {translation}", text, "kab", split) for text, translation, split in pairs),
        *((f"English: {text}", translation, "eng", split) for text, translation, split in pairs),
    }
    assert set(rows["licence"]) == {"cc-by-4.0"}


def test_a_foreign_sentence_that_is_trained_on_is_not_also_held_out(corpus_with, run_instruct, tmp_path):
    same = corpus_with(translation=pl.lit("He went to that place then."))
    assert set(run_instruct({"kind": "translation", "language": "eng"}, corpus=same)["split"]) == {"train"}
    dropped = read_manifest(tmp_path / "out").details["tasks"]["translation-eng"]["dropped"]
    assert dropped["translation is in another split"] == 6


def test_braces_in_a_text_stay_text(run_instruct):
    rows = run_instruct({"kind": "translation", "language": "fra"})
    assert rows.height == 2
    for answer, prompt in zip(rows["answer"], rows["prompt"].reverse(), strict=True):
        assert answer in prompt


def test_spelling_asks_in_chat_spelling_for_the_real_sentence(run_instruct, corpus):
    rows = run_instruct({"kind": "spelling", "prompts": ["{text}"], "sources": ["eng.tsv"]})
    assert rows.height == 36
    assert set(rows["answer"]) <= set(load_rows(corpus)["text"])
    assert not rows["prompt"].str.contains(r"[ɣɛḍḥṛṣṭẓčǧ\p{Lu}-]").any()


def test_a_continuation_is_cut_between_sentences_and_is_withheld_without_a_license(
    run_instruct, corpus, tmp_path
):
    [(prompt, answer)] = (
        run_instruct({"kind": "continuation", "prompts": ["{text}"]}).select("prompt", "answer").rows()
    )
    assert f"{prompt} {answer}" in load_rows(corpus)["text"]
    assert prompt.endswith("teqcict.")
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.withheld_rows, manifest.licence) == (1, "unknown")
    with pytest.raises(TiwiziError, match="task continuation: it gave no rows for training"):
        run_instruct({"kind": "continuation"}, publishable_only=True)


def test_a_private_table_is_never_named_and_binds_only_the_models_that_read_it(run_instruct, tmp_path):
    write_source_files(
        tmp_path, {"dihya/a.tsv": "word\tdefinition\naxxam\tAnida nezdeɣ.\n", "dihya/dihya2": "x"}
    )
    table = {"kind": "definitions", "source": {"location": "dihya", "private": True, "exclude": "dihya2"}}
    skipped = {"kind": "definitions", "name": "later", "source": {"location": "dihya3.tsv", "private": True}}
    pairs = {"kind": "translation", "language": "eng"}
    run_instruct(pairs, table | {"name": "words of dihya"}, skipped, skip=["later"], held_out=0)
    published = read_manifest(tmp_path / "out").to_published()
    assert "dihya" not in published.to_json() + render_card(published)
    assert f"{sum(shard.rows for shard in published.shards)} conversations for training" in render_card(
        published
    )
    for only, terms in ((True, ("cc-by-4.0", False)), (False, ("unknown", True))):
        inputs = open_dataset(str(tmp_path / "out"), publishable_only=only).inputs
        assert (inputs[0].licence, any(source.private for source in inputs)) == terms


def test_what_is_takes_openings_that_describe_their_title(run_instruct, tmp_path):
    [row] = run_instruct({"kind": "what-is", "prompts": ["D acu i d {title}?"]}).to_dicts()
    assert row["prompt"] == "D acu i d Tizi Wezzu (tamdint)?"
    assert row["answer"] == "Tizi Wezzu d tamdint tameqqrant n tmurt n Leqbayel."
    assert row["url"].endswith("oldid=100")
    # The book of unknown licence is in the corpus, but gave no row.
    assert read_manifest(tmp_path / "out").licences == ["cc-by-sa-4.0"]


def test_asking_for_more_rows_keeps_those_already_sampled(run_instruct, tmp_path):
    few = run_instruct({"kind": "spelling", "rows": 5})
    files = read_manifest(tmp_path / "out").files
    assert few["split"].value_counts().sort("split").rows() == [("test", 1), ("train", 5), ("validation", 1)]
    assert set(few["id"]) < set(run_instruct({"kind": "spelling", "rows": 10})["id"])
    run_instruct({"kind": "spelling", "rows": 5})
    assert read_manifest(tmp_path / "out").files == files


def test_a_conjugation_lists_its_persons_in_order_and_normalized(run_instruct, tmp_path):
    forms = ["3s_m;yufa", "1s;ufiγ", "3s_m;ifa", "2s;"]
    table = "Verb;Tense;Person;Form\n" + "".join(f"af;pre\u0301te\u0301rit;{form}\n" for form in forms)
    write_source_files(tmp_path, {"verbs.csv": table})
    rows = run_instruct(
        {"kind": "conjugation", "source": "verbs.csv", "prompts": ["{verb}, {tense}"]}, held_out=0
    )
    assert rows.select("prompt", "answer").rows() == [("af, izri", "nekk: ufiɣ\nnetta: yufa, ifa")]


def test_a_word_is_in_one_split_in_every_task(run_instruct, tmp_path):
    records = [
        {"verb": f"v{n}", "tense": t, "person": "1s", "form": "x", "gloss": "y"}
        for n in range(40)
        for t in "ab"
    ]
    write_source_files(tmp_path, {"verbs.parquet": build_parquet(records)})
    rows = run_instruct(
        {"kind": "conjugation", "source": "verbs.parquet", "prompts": ["{verb} {tense}"]},
        {
            "kind": "definitions",
            "source": "verbs.parquet",
            "word": "verb",
            "definition": "gloss",
            "prompts": ["{word}"],
        },
        held_out=0.2,
    )
    splits = rows.group_by(pl.col("prompt").str.extract(r"(v\d+)")).agg(pl.col("split").unique(), pl.len())
    assert set(splits["split"].list.len()) == {1} and set(splits["len"]) == {3}
    assert rows["split"].n_unique() == 3


def test_replay_is_left_as_it_is(run_instruct, tmp_path):
    turns = [("system", "Be brief."), ("human", "Code?"), ("gpt", "```\n    x = 1\n```")]
    records = [
        {"conversations": [{"from": who, "value": text} for who, text in turns]},
        {"instruction": "No answer"},
    ]
    write_source_files(tmp_path, {"en.jsonl": "\n".join(map(json.dumps, records))})
    [messages] = run_instruct({"kind": "replay", "source": "en.jsonl"}, held_out=0)["messages"]
    assert [message["content"] for message in messages] == [text for _, text in turns]


def test_replay_reports_the_reasoning_that_it_leaves_out(run_instruct, tmp_path, caplog):
    records = [
        {"instruction": "Sum?", "output": "4", "reasoning": "2 + 2"},
        {"instruction": "Hi", "output": "Hello"},
    ]
    write_source_files(tmp_path, {"en.jsonl": "\n".join(map(json.dumps, records))})
    assert run_instruct({"kind": "replay", "source": "en.jsonl"}, held_out=0).height == 2
    assert "1 rows are kept without their 'reasoning_content'" in caplog.text


def test_a_replayed_row_keeps_stricter_terms_of_its_own(run_instruct, tmp_path):
    terms = {
        "": "mit",
        "cc0": "mit",
        "CC-BY 2.0": "cc-by-2.0",
        "CC BY-NC 4.0": "cc-by-nc-4.0",
        "Proprietary": "other",
    }
    records = [{"instruction": f"Say {own}.", "output": "No.", "license": own} for own in terms]
    write_source_files(tmp_path, {"rows.jsonl": "\n".join(map(json.dumps, records))})
    rows = run_instruct(
        {"kind": "replay", "source": {"location": "rows.jsonl", "licence": "mit"}}, held_out=0
    )
    assert dict(rows.select("prompt", "licence").rows()) == {
        f"Say {own}.": expected for own, expected in terms.items()
    }
    assert read_manifest(tmp_path / "out").withheld_rows == 1


def test_a_translation_is_kept_only_if_its_round_trip_agrees(run_instruct, tmp_path):
    kabyle = {
        "Where did the man go?": "Anida i iruḥ wergaz-nni?",
        "He went to the house.": "Iruḥ γer wexxam.",
        "What are the children doing?": "D acu i xeddmen warrac?",
        "They are playing outside.": "La tturaren deg beṛṛa.",
        "Say it in French.": "Dites-le en français, je vous prie.",
        "Here it is.": "Le voici, mon cher ami.",
    }
    english = {text.replace("γ", "ɣ"): original for original, text in kabyle.items()}
    english["La tturaren deg beṛṛa."] = "Fish swim."

    def translate_texts(body):
        system, user = (message["content"] for message in body["messages"][:2])
        table = kabyle if "from English" in system else english
        return {"texts": [table.get(text, text) for text in json.loads(user)["texts"]]}

    texts = [*kabyle, "Copy this sentence.", "It was copied."]
    pl.DataFrame({"prompt": texts[::2], "response": texts[1::2]}).write_csv(tmp_path / "en.csv")
    with LlmServer(translate_texts) as server:
        task = {"kind": "translated", "source": "en.csv", "model": f"m@{server.url}"}
        rows = run_instruct(task, held_out=0)
        run_instruct(task | {"min_agreement": 90}, held_out=0)
    assert rows.select("prompt", "answer", "language").rows() == [
        ("Anida i iruḥ wergaz-nni?", "Iruḥ ɣer wexxam.", "kab")
    ]
    assert len(server.bodies) == 4 + 2
    dropped = read_manifest(tmp_path / "out").details["tasks"]["translated-eng"]["dropped"]
    assert dropped == {"not in Kabyle": 2, "round trip disagrees": 1}
    card = (tmp_path / "out/README.md").read_text()
    assert "They are not real text" in card and server.url not in card


def test_a_language_with_only_a_profile(run_instruct, tmp_path):
    profile = {"code": "oci_Latn", "name": "Occitan", "letters": "abcdefghijklmnopqrstuvwxyzàèò"}
    write_source_files(
        tmp_path,
        {"oci/profile.yaml": yaml.safe_dump(profile), "words.csv": "word,definition\nostal,Lòc per viure\n"},
    )
    rows = run_instruct({"kind": "definitions", "source": "words.csv"}, lang="oci", held_out=0)
    assert rows.select("prompt", "answer").rows() == [
        ("Explain the word “ostal” in Occitan.", "Lòc per viure")
    ]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"kind": "translation", "language": "deu"}, "task translation-deu: .*no config 'parallel_deu'"),
        ({"kind": "what-is", "sources": ["eng.tsv"]}, "no Wikipedia articles.*--skip what-is"),
        ({"kind": "spelling", "sources": ["eng"]}, "did you mean 'eng.tsv'"),
        ({"kind": "spelling", "prompts": ["Fix {txet}"]}, r"must have \{text\}"),
        ({"kind": "spelling", "row": 3}, "did you mean 'rows'"),
        ({"kind": "speling"}, "'spelling'"),
        ({"kind": "definitions", "source": "a.csv"}, "no column 'definition'; did you mean 'definitions'"),
        ({"kind": "replay", "source": "a.csv"}, "has only word, definitions: name the task's columns"),
    ],
)
def test_a_task_that_cannot_be_built_stops_the_run_by_name(run_instruct, tmp_path, task, cause):
    write_source_files(tmp_path, {"a.csv": "word,definitions\nx,y\n"})
    with pytest.raises(TiwiziError, match=cause):
        run_instruct(task)
    assert not (tmp_path / "out").exists()


def test_the_built_in_recipe_on_copies_of_its_sources(corpus, hub, cli, tmp_path):
    import datasets

    configs = [
        {"config_name": name, "data_files": f"{name}/*"} for name in ("conjugation-tables", "lemmatizer")
    ]
    verbs = {
        "README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n",
        "conjugation-tables/a.parquet": build_parquet(
            [{"name": "af", "translation": "trouver", "isIrregular": True}]
        ),
        "lemmatizer/a.parquet": build_parquet(
            [{"form": "ufiɣ", "infinitif": "af", "tense": "prétérit", "person": "1s"}]
        ),
    }
    hub.add("dataset", "boffire/kabyle-verbs", verbs)
    asked = {"eng": "Why is the sky blue?", "fra": "Pourquoi la mer est-elle salée ?", "deu": "Warum?"}
    aya = [
        {"inputs": f"{n}. {text}", "targets": "...", "language_code": code, "user_id": "u1"}
        for code, text in asked.items()
        for n in range(3)
    ]
    readme = f"---\n{yaml.safe_dump({'configs': [{'config_name': 'default', 'data_files': 'data/*'}]})}---\n"
    hub.add(
        "dataset", "CohereLabs/aya_dataset", {"README.md": readme, "data/train-0.parquet": build_parquet(aya)}
    )

    assert "--corpus DIR" in cli("instruct", "kabyle", "--out", tmp_path / "out").err
    outcome = cli(
        "instruct", "kabyle", "--corpus", corpus, "--skip", "continuation", "--out", tmp_path / "out"
    )
    assert outcome.code == 0, outcome.err
    assert cli("push", tmp_path / "out", "me/tasks", "--version", "v1.0.0").code == 0
    train = datasets.load_dataset("me/tasks", revision="v1.0.0")["train"]
    assert set(train["task"]) == {
        *("translation-eng", "translation-fra", "spelling", "what-is"),
        *("conjugation", "definitions", "replay-eng", "replay-fra"),
    }
    assert [message["role"] for message in train[0]["messages"]] == ["user", "assistant"]


TABLE_RECORD = {"word": "axxam", "definition": "Anida nezdeɣ.", "instruction": "Why?", "output": "So."}
TABLE_RECORD |= {"verb": "af", "tense": "izri", "person": "1s", "form": "ufiɣ"}


@pytest.mark.parametrize("status", ["private", "gated"])
@pytest.mark.parametrize("kind", ["replay", "definitions"])
def test_rows_of_a_private_or_gated_table_are_withheld(hub, run_instruct, tmp_path, kind, status):
    files = {"README.md": "---\nlicense: mit\n---\n", "train.parquet": build_parquet([TABLE_RECORD])}
    hub.add("dataset", "me/table", files, **{status: True})
    run_instruct({"kind": kind, "source": "me/table"}, held_out=0)
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.withheld_rows, manifest.private) == (1, status == "private")


def test_rows_of_a_private_corpus_on_the_hub_are_withheld(hub, run_instruct, corpus, tmp_path):
    files = {name: (corpus / name).read_bytes() for name in [*read_manifest(corpus).files, "manifest.json"]}
    hub.add("dataset", "me/corpus", files, private=True)
    rows = run_instruct({"kind": "translation", "language": "eng"}, corpus="me/corpus")
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.withheld_rows, manifest.private) == (rows.height, True)


@pytest.mark.parametrize("zipped", [False, True])
def test_replay_of_a_release_without_its_manifest_is_private(run_instruct, tmp_path, zipped):
    write_source_files(tmp_path, {"diary.jsonl": json.dumps(TABLE_RECORD)})
    run_instruct({"kind": "replay", "source": {"location": "diary.jsonl", "private": True}}, held_out=0)
    location = (tmp_path / "out").rename(tmp_path / "release")
    (location / "manifest.json").unlink()
    location = shutil.make_archive(location, "zip", location) if zipped else location
    run_instruct({"kind": "replay", "source": {"location": location, "licence": "mit"}}, held_out=0)
    assert read_manifest(tmp_path / "out").withheld_rows == 1


@pytest.mark.parametrize("name", ["renamed.parquet", "renamed.jsonl"])
def test_replay_of_a_renamed_private_shard_is_private(run_instruct, tmp_path, name):
    write_source_files(tmp_path, {"diary.jsonl": json.dumps(TABLE_RECORD)})
    run_instruct({"kind": "replay", "source": {"location": "diary.jsonl", "private": True}}, held_out=0)
    rows = load_rows(tmp_path / "out").with_columns(licence=pl.lit("mit"))
    (rows.write_parquet if name.endswith(".parquet") else rows.write_ndjson)(tmp_path / name)
    for private, withheld_count in ((None, 1), (False, 0)):
        source = {"location": name, "licence": "mit", "private": private}
        run_instruct({"kind": "replay", "source": source}, held_out=0)
        assert read_manifest(tmp_path / "out").withheld_rows == withheld_count


@pytest.mark.parametrize("zipped", [False, True])
def test_replay_of_a_public_release_is_publishable(run_instruct, tmp_path, zipped):
    write_source_files(tmp_path, {"open.jsonl": json.dumps(TABLE_RECORD)})
    run_instruct({"kind": "replay", "source": {"location": "open.jsonl", "licence": "mit"}}, held_out=0)
    location = (tmp_path / "out").rename(tmp_path / "release")
    location = shutil.make_archive(location, "zip", location) if zipped else location
    assert run_instruct({"kind": "replay", "source": {"location": location}}, held_out=0).height == 1
    assert read_manifest(tmp_path / "out").withheld_rows == 0


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"kind": "definitions", "source": "me/parquet"}, "a.parquet has no column 'definition'"),
        ({"kind": "replay", "source": "me/jsonl"}, "a.jsonl has only word, gloss"),
        ({"kind": "definitions", "source": "a.csv"}, "a.csv has no column 'definition'"),
        ({"kind": "definitions", "source": "me/absent"}, "me/absent"),
    ],
)
def test_sources_are_validated_before_any_download(hub, run_instruct, tmp_path, monkeypatch, task, cause):
    monkeypatch.setattr("tiwizi.dataset_builders.sources.fetching.SAMPLE_BYTES", 4000)
    table = pl.DataFrame({"word": [f"awal {index}" for index in range(9000)], "gloss": "word"})
    hub.add("dataset", "me/valid", {"valid.parquet": build_parquet([TABLE_RECORD])})
    hub.add("dataset", "me/parquet", {"a.parquet": build_parquet(table.to_dicts())})
    hub.add("dataset", "me/jsonl", {"a.jsonl": table.write_ndjson()})
    write_source_files(tmp_path, {"a.csv": table.write_csv()})
    with pytest.raises(TiwiziError, match=f"task second: .*{cause}"):
        run_instruct({"kind": "replay", "source": "me/valid"}, task | {"name": "second"})
    assert not [*(tmp_path / "hf-home").rglob("*.parquet"), *(tmp_path / "hf-home").rglob("*.jsonl")]


def test_replay_of_a_chat_log_is_private(run_instruct, tmp_path):
    write_source_files(
        tmp_path, {"log.jsonl": json.dumps(TABLE_RECORD | {"sender": "Dihya", "time": "2024-03-01 10:15"})}
    )
    run_instruct({"kind": "replay", "source": {"location": "log.jsonl", "licence": "mit"}}, held_out=0)
    assert read_manifest(tmp_path / "out").private


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
@pytest.mark.parametrize("kind", ["definitions", "conjugation"])
def test_an_entry_takes_the_strictest_license_of_its_records(run_instruct, tmp_path, kind, name):
    records = [TABLE_RECORD | {"License": cell} for cell in ("mit", "CC BY-NC 4.0")]
    records.append(TABLE_RECORD | {"word": "aman", "verb": "ečč", "License": ""})
    write_source_files(
        tmp_path, {"table.csv": pl.DataFrame(records).write_csv(), "table.parquet": build_parquet(records)}
    )
    rows = run_instruct({"kind": kind, "source": {"location": name, "licence": "mit"}}, held_out=0)
    assert sorted(rows["licence"]) == ["cc-by-nc-4.0", "mit"]


def test_a_corpus_row_keeps_its_own_stricter_license_and_loses_url_credentials(corpus_with, run_instruct):
    corpus = corpus_with(licence=pl.lit("cc-by-nc-4.0"), url=pl.lit("https://me:pw@site.org/a?token=1"))
    rows = run_instruct({"kind": "translation", "language": "eng"}, corpus=corpus)
    assert rows.select("licence", "url").unique().rows() == [("cc-by-nc-4.0", "https://site.org/a")]


@pytest.mark.parametrize("kind", ["replay", "definitions"])
def test_contact_details_are_redacted_and_counted(run_instruct, tmp_path, kind):
    text = "dihya@gmail.com, 0555 12 34 56, user@example.com"
    write_source_files(
        tmp_path, {"table.jsonl": json.dumps(TABLE_RECORD | {"definition": text, "output": text})}
    )
    rows = run_instruct({"kind": kind, "source": "table.jsonl"}, held_out=0)
    assert rows["answer"].to_list() == ["[email], [phone], user@example.com"]
    assert "e-mail addresses (1), phone numbers (1)." in (tmp_path / "out/README.md").read_text("utf-8")


def test_a_source_name_selects_its_rows_under_every_license(run_instruct, tmp_path):
    table = "text,license\nArgaz-nni yekcem s axxam ṣṣbeḥ.,\nAqcic-agi iṣubb ɣer wasif.,cc-by-sa-4.0\n"
    write_source_files(tmp_path, {"rows.csv": table})
    sources, splits = [{"location": tmp_path / "rows.csv", "licence": "mit"}], {"validation": 0, "test": 0}
    build(CorpusRecipe(lang="kab", sources=sources, splits=splits), tmp_path / "corpus")
    rows = run_instruct({"kind": "spelling", "sources": ["rows.csv"]}, corpus=tmp_path / "corpus")
    assert sorted(rows["licence"]) == ["cc-by-sa-4.0", "mit"]


def test_the_hash_that_fixes_splits_and_samples_is_stable():
    assert hash_to_unit_interval("split", "axxam") == 0.592295577729594
