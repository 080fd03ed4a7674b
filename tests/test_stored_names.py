"""Names and hashes in the code that are also data on users' disks. Changing one needs a migration."""

import dataclasses
import json
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from pydantic import create_model

from tiwizi import Model, PretrainRecipe, Request
from tiwizi.chain import run
from tiwizi.commands import STAGES
from tiwizi.dataset_builders.corpus.hashing import combine_hashes, format_ids, hash_splitmix64
from tiwizi.dataset_builders.synthetic.export import split_rows
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.dataset_builders.tasks.examples import (
    Example,
    assign_split,
    build_messages,
    hash_to_unit_interval,
)
from tiwizi.manifest import Input
from tiwizi.recipes import Recipe
from tiwizi.training.core.run import TrainingRun

SERIALIZED_FIELDS = {
    "llm.response_cache:CompletionRecord": "key model outcome text cap tokens_in tokens_out cost",
    "spaces.metadata:ModelMetadata": (
        "title kind one_line chat_spelling language tag direction letters examples rewrites"
    ),
    "training.core.run:TrainingResult": "steps planned_steps best_step validation_loss seconds losses",
    "evaluation.report:ModelResults": "model scores answers stopped translations",
    "evaluation.report:Score": "dataset metric estimate private",
}
RESPONSE_FIELDS = {
    "dataset_builders.synthetic.sampling_plan:Example": "instruction input output",
    "dataset_builders.synthetic.sampling_plan:Turn": "instruction output",
    "dataset_builders.synthetic.topics:Names": "names",
    "dataset_builders.synthetic.filters:Scores": "fluency relevance completeness",
    "dataset_builders.synthetic.filters:Verdict": "duplicate",
    "dataset_builders.tasks.from_records:Texts": "texts",
    "evaluation.answers:Preference": "better",
}
RECIPES = json.loads((Path(__file__).parent / "format_1/recipe_keys.json").read_bytes())
"""The class name and keys of each stage's recipe."""


def get_field_names(record_type):
    if dataclasses.is_dataclass(record_type):
        return {field.name for field in dataclasses.fields(record_type)}
    return set(getattr(record_type, "_fields", None) or record_type.model_fields)


@pytest.mark.parametrize("name", SERIALIZED_FIELDS)
def test_a_serialized_record_keeps_its_fields(name):
    assert set(SERIALIZED_FIELDS[name].split()) <= get_field_names(resolve_name(f"tiwizi.{name}"))


@pytest.mark.parametrize("name", RESPONSE_FIELDS)
def test_a_response_schema_has_exactly_the_fields_in_its_reply_keys(name):
    assert set(RESPONSE_FIELDS[name].split()) == get_field_names(resolve_name(f"tiwizi.{name}"))


def test_a_reply_key_is_stable():
    schema = create_model("Schema", question=str, answer=str)
    request = Request(Model(name="a"), system="Be brief.", user="سلام", shape=schema, temperature=0.7)
    assert request.key == "b1a46d04ea28ca081f8ebd6af2f9196d"


@pytest.mark.parametrize("stage", RECIPES)
def test_a_recipe_keeps_the_class_name_and_keys_that_fingerprints_hash(stage):
    recipe_type, (class_name, keys) = STAGES[stage].load_recipe_type(), RECIPES[stage]
    assert recipe_type.__name__ == class_name
    assert set(keys.split()) <= get_field_names(recipe_type)


def test_a_fingerprint_is_stable(monkeypatch):
    class ExampleRecipe(Recipe):
        steps: int = 3

    monkeypatch.setattr(run, "__version__", "0.1.0")
    assert run.compute_fingerprint(ExampleRecipe())[:16] == "fc2540be8829a099"


def test_a_checkpoint_directory_name_is_stable(tmp_path):
    recipe = PretrainRecipe(dataset_name="corpus", max_length=64, max_steps=5, gradient_accumulation_steps=2)
    run = TrainingRun(recipe, tmp_path / "model", [Input(name="corpus", revision="abc")])
    assert run.checkpoints.directory.name == "1b679feaaf6f"


def test_corpus_hashes_are_stable():
    values = np.array([1, 2])
    assert format_ids(hash_splitmix64(values)).to_list() == ["5692161d100b05e5", "dbd238973a2b148a"]
    assert format_ids(combine_hashes(values, values + 5)).to_list() == [
        "bd64a5d9adefe000",
        "044c3cd7f43c661c",
    ]


def test_synthetic_ids_and_splits_are_stable():
    rows = [Row(instruction=f"question {index}", input="", output="answer") for index in range(20)]
    splits = split_rows(rows, [], 0.1, 0.1)
    assert rows[0].id == "4c0c0ab3aa2ebc32"
    assert [rows.index(row) for row in splits["validation"]] == [1]
    assert [rows.index(row) for row in splits["test"]] == [3, 7]


def test_task_ids_and_splits_are_stable():
    example = Example(build_messages("Azul", "Ɣur-k"), "kab", "train", Input(name="corpus"))
    splits = [assign_split(word, 0.3) for word in ("ečč", "sew", "aru", "ɣer")]
    assert example.id == "47c71f44e132e7c9"
    assert hash_to_unit_interval("spelling", "Azul") == 0.5621760227428467
    assert splits == ["test", "train", "validation", "validation"]
