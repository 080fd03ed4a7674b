"""The environment of the manual's examples: a working directory, a loopback Hub and a loopback LLM."""

import shutil
import socket
from contextlib import contextmanager
from importlib import import_module

import pytest

import tiwizi
from tests.support.bases import publish_base, write_base
from tests.support.chat_model import CHATML
from tests.support.hub import HubDouble
from tests.support.instructions import embed_word_pairs
from tests.support.llm import LlmServer
from tests.support.sources import build_parquet
from tests.support.tiny_model import TINY
from tests.support.user_files import ENGLISH, FRENCH, SAMPLE, answer_any_schema, write_user_files
from tiwizi.cli import main
from tiwizi.commands import STAGES
from tiwizi.dataset_builders.corpus.recipe import BUILTIN_RECIPES, CorpusRecipe
from tiwizi.dataset_builders.sources import Source
from tiwizi.dataset_builders.synthetic.encoder import Encoder
from tiwizi.llm import Model
from tiwizi.recipes import Recipe, load_recipe

BASES = ["Qwen/Qwen3-1.7B-Base", "HuggingFaceTB/SmolLM2-135M"]
TUNED_BASES = [
    "Qwen/Qwen2.5-3B-Instruct",
    "Qwen/Qwen3-4B-Instruct-2507",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
DATASETS = {
    "HuggingFaceFW/fineweb-edu": ("sample-10BT", ENGLISH),
    "HuggingFaceFW/fineweb-2": ("fra_Latn", FRENCH),
    "owner/dataset": ("default", SAMPLE),
}
SETUP_COMMANDS = [
    "build tales english.tsv french.tsv --lang kab --license cc0-1.0 --test 0.1 --out corpus",
    "instruct kabyle --corpus corpus --out tasks",
    "curate instructions.jsonl --lang fa --license apache-2.0 --out instructions",
    "tokenizer train --data corpus --out tokenizer",
    "pretrain --dataset_name corpus --tokenizer_name_or_path tokenizer --output_dir model",
    f"adapt --model_name_or_path {BASES[0]} --dataset_name corpus --output_dir adapter",
    "gguf model --out gguf",
]
# A recipe is checked as the page gives it. Only then do these keys take these values.
SMALL_SETTINGS = TINY | {
    "max_steps": 2,
    "max_length": 512,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "validation_tokens": 200,
    "rows": 10,
    "add": 20,
    "limit": 2,
    "max_new_tokens": 2,
    "workers": 1,
}


def shrink_recipe(recipe):
    changes = {key: shrink_recipe(value) for key, value in recipe if isinstance(value, Recipe)}
    return recipe.model_copy(
        update=changes | {key: SMALL_SETTINGS[key] for key, _ in recipe if key in SMALL_SETTINGS}
    )


def replace_live_sources(recipe):
    """The built-in recipes name sources all over the web, which have tests of their own."""
    if isinstance(recipe, CorpusRecipe):
        kabyle = load_recipe(CorpusRecipe, "kabyle", builtin=[BUILTIN_RECIPES])
        live = {source.location for source in (*kabyle.sources, *kabyle.evaluation_sets)}
        own = [source for source in recipe.sources if source.location not in live]
        if own != recipe.sources:
            local = [
                Source(location=name, licence="cc0-1.0") for name in ("tales", "english.tsv", "french.tsv")
            ]
            return recipe.model_copy(update={"sources": [*own, *local], "evaluation_sets": [], "skip": []})
    elif hasattr(recipe, "corpus"):
        tasks = [task for task in recipe.tasks if not hasattr(task, "source") and task.kind != "what-is"]
        return recipe.model_copy(update={"tasks": tasks})
    return recipe


def shrink_stages(patch):
    for name in [*(stage.function for stage in STAGES.values()), "evaluate_models"]:
        stage = getattr(tiwizi, name)
        module = import_module(stage.__module__)

        def run_small_stage(recipe, *arguments, stage=stage, **options):
            return stage(shrink_recipe(replace_live_sources(recipe)), *arguments, **options)

        # The package caches each export on first use, so it is patched before the defining module.
        for namespace in (tiwizi, module):
            patch.setattr(namespace, name, run_small_stage)


def populate_hub(hub, bases):
    for name in BASES:
        publish_base(hub, bases / "base", name)
    for name in TUNED_BASES:
        publish_base(hub, bases / "tuned", name)
    for name, (config, texts) in DATASETS.items():
        card = f"---\nlicense: odc-by\nconfigs:\n- config_name: {config}\n  data_files: train.parquet\n---\n"
        hub.add("dataset", name, {"README.md": card, "train.parquet": build_parquet({"text": texts})})


@contextmanager
def user_environment(directory, bases):
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *rest, **options):
        assert host in ("127.0.0.1", "localhost"), f"the example needs {host}: give it a stub"
        return resolve(host, *rest, **options)

    with pytest.MonkeyPatch.context() as patch, HubDouble() as hub, LlmServer(answer_any_schema) as llm:
        patch.chdir(directory)
        patch.setenv("HOME", str(directory))
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        patch.setattr(Model, "url", llm.url)
        patch.delenv("OPENAI_API_KEY", raising=False)
        patch.setattr(Encoder, "compute", lambda _, texts: embed_word_pairs(texts))
        patch.setenv("TIWIZI_CACHE", str(bases.parent / "cache"))
        patch.setattr("builtins.input", lambda _: "")
        hub.patch_environment(patch, bases.parent / "hf-home")
        populate_hub(hub, bases)
        shrink_stages(patch)
        yield patch


@pytest.fixture(scope="session")
def prepared_directory(tmp_path_factory):
    """The user's own files, and the releases that other pages build."""
    root = tmp_path_factory.mktemp("manual")
    write_base(root / "bases/base")
    (write_base(root / "bases/tuned") / "chat_template.jinja").write_text(CHATML)
    with user_environment(write_user_files(root / "user"), root / "bases"):
        for command in SETUP_COMMANDS:
            main(command.split())
        shutil.copytree("model", "runs/model")
    return root


@pytest.fixture
def example_environment(prepared_directory, tmp_path):
    """Enter a copy of that directory, and yield the `MonkeyPatch` that is undone after the page."""
    with user_environment(
        shutil.copytree(prepared_directory / "user", tmp_path / "user"), prepared_directory / "bases"
    ) as patch:
        main(["push", "corpus", "you/corpus", "--version", "v1.0.0"])
        yield patch
