"""The rules that hold for every command: flags, recipes, help, usage errors and log levels."""

import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.write_help import generate_help
from tiwizi.command_parser import CommandParser, ReleaseOptions
from tiwizi.commands import COMMANDS, STAGES
from tiwizi.utils.logging import logger


def list_imports(*arguments):
    """Run `tiwizi` in a new process, and return its exit status and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "tiwizi", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, set(re.findall(r"(?m)\| +([\w.]+)$", result.stderr))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_stored_help_is_what_the_recipe_generates(cli, monkeypatch, name):
    monkeypatch.setenv("NO_COLOR", "1")
    stored_help = cli(*name.split(), "--help").out
    assert stored_help.split() == generate_help(name).split(), "run: python scripts/write_help.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(monkeypatch, name):
    parsers, parse_options = [], CommandParser.parse_options
    monkeypatch.setattr(
        CommandParser, "parse_options", lambda self, argv: parsers.append(self) or parse_options(self, argv)
    )
    generate_help(name)
    assert [flag.key for flag in parsers[0].flags.values() if not (flag.description or flag.is_hidden)] == []


@pytest.mark.parametrize("arguments", ["--help", "tokenizer --help", "build --help", "sft -h"])
def test_help_imports_no_library(arguments):
    status, modules = list_imports(*arguments.split())
    assert status == 0 and "tiwizi.commands" in modules
    assert not {"pydantic", "polars", "numpy", "torch", "yaml", "huggingface_hub"} & modules


@pytest.mark.parametrize(
    "arguments",
    [
        "sft --deepspeed config.json",
        "pretrain laptop --max_steps many",
        "eval model --lang kba",
        "gguf model --quant Q9 --out out",
        "tokenizer extend base --out out",
        "run persian --adapter.sead 1 --out out",
    ],
)
def test_a_usage_error_is_reported_before_torch_is_imported(arguments):
    status, modules = list_imports(*arguments.split())
    assert status == 2 and "pydantic" in modules and "torch" not in modules


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("eval --help", "any of: bits, translation, choices, answers"),
        ("merge --help", "one of: bfloat16, float16, float32"),
        ("synth --help", "Task names: question, explain"),
        ("instruct kabyle --help", "for --skip: translation-eng"),
        ("sft --help", "Built in: fa-qlora"),
        ("run persian --help", "--model-repo REPO Sets space.model_repo. (required)"),
        ("run --config persian -h", "adapter (sft)"),
    ],
)
def test_help_lists_allowed_values_task_names_and_chain_options(cli, arguments, expected):
    assert expected in " ".join(cli(*arguments.split()).out.split())


@pytest.mark.parametrize("name", STAGES)
def test_every_recipe_key_is_a_flag_with_hyphens_or_underscores(name):
    recipe_type = STAGES[name].load_recipe_type()
    for key in recipe_type.model_fields:
        for spelling in {key, key.replace("_", "-")}:
            parser = CommandParser(name, ReleaseOptions, recipe_type)
            parser.parse_options([f"--{spelling}", "true", "--out", "out"])
            assert list(parser.overrides) == [key]


@pytest.mark.parametrize(
    ("command", "recipe"),
    [
        ("build", "kabyle"),
        ("instruct --corpus corpus", "kabyle"),
        ("synth", "persian"),
        ("curate --dry-run", "curate.yaml"),
        ("eval", "eval.yaml"),
        ("sft --load_in_4bit", "fa-qlora"),
        ("merge", "model.yaml"),
        ("gguf", "model.yaml"),
        ("space", "model.yaml"),
        ("run", "demo"),
    ],
)
def test_a_recipe_is_positional_or_config(get_call, command, recipe):
    Path("model.yaml").write_text("model: owner/model")
    assert get_call(f"{command} {recipe} --out out") == get_call(f"{command} --out out --config {recipe}")


@pytest.mark.parametrize(
    "flags",
    ["--quants F16 Q8_0", "--quant F16 --quants Q8_0", "--quant F16,Q8_0", "--quant=F16 --quant=Q8_0"],
)
def test_a_list_flag_takes_several_values_and_accumulates(get_call, flags):
    assert get_call(f"gguf model {flags} --out out").arguments[0].quants == ["F16", "Q8_0"]
    chain_flags = re.sub("--quants?", "--gguf.quants", flags)
    assert get_call(f"run demo {chain_flags} --out out").arguments[2] == {"gguf.quants": ["F16", "Q8_0"]}


def test_only_given_flags_reach_the_recipe_and_the_last_value_wins(get_call):
    recipe, _ = get_call("sft --seed 1 --seed 2 --fp16 --use-peft false --merge --title {draft}").arguments
    expected = {"seed": 2, "precision": "fp16", "use_peft": False, "merge": True, "title": "{draft}"}
    assert {key: getattr(recipe, key) for key in recipe.model_fields_set} == expected


def test_null_unsets_a_key_of_the_recipe(get_call):
    Path("sft.yaml").write_text("time_limit: 5")
    assert get_call("sft sft.yaml --time_limit null").arguments[0].time_limit is None


def test_a_mapping_keeps_yaml_lookalikes_as_text(get_call):
    replay = "--replay '{dataset_name: no, share: 0.1}' --replay '{dataset_name: 010, share: 0.1}'"
    assert [entry.dataset_name for entry in get_call(f"adapt {replay}").arguments[0].replay] == ["no", "010"]


def test_build_adds_exclusions_to_those_of_the_recipe(get_call):
    Path("corpus.yaml").write_text("lang: kab\nsources: [texts]\nexclude: diary.txt\nsplits: {test: 0.1}")
    recipe, _ = get_call(
        "build corpus.yaml --exclude a,b.txt '[cd].txt' --splits.validation 0.2 --out out"
    ).arguments
    assert recipe.exclude == ["diary.txt", "a,b.txt", "[cd].txt"]
    assert (recipe.splits.test, recipe.splits.validation) == (0.1, 0.2)


def test_a_switch_takes_no_argument_as_its_value(get_call):
    Path("0").mkdir()
    recipe, _ = get_call("build --lang kab --private 0 texts --out out").arguments
    assert [(source.location, source.private) for source in recipe.sources] == [("0", True), ("texts", True)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "a command is required (see 'tiwizi --help')"),
        ("biuld", "unknown command 'biuld'; did you mean 'build'?"),
        ("tokenizer extnd", "did you mean 'tokenizer extend'?"),
        ("eval model --deepspeed a.json", "unknown flag --deepspeed (see 'tiwizi eval --help')"),
        ("sft --save_stesp 5", "did you mean '--save_steps'?"),
        ("sft --lerning_rate 1", "did you mean '--learning_rate'?"),
        ("sft --epochs 1", "did you mean '--num-train-epochs'?"),
        ("synth --api-key=secret", "unknown flag --api-key; did you mean '--api-key-env'?"),
        ("sft --seed", "expected one argument"),
        ("sft --max_steps many", "invalid value for --max_steps: Input should be a valid integer"),
        ("sft --max_steps 0", "invalid value for --max_steps"),
        ("pretrain --learning_rate nan", "invalid value for --learning_rate"),
        ("sft --lr_scheduler_kwargs '{a: 1, a: 2}'", "'a' is given twice"),
        ("sft --dataset_name first --dataset-name second", "got both first and second"),
        ("sft fa-qlor", "did you mean 'fa-qlora'?"),
        ("sft fa-qlora extra", "unexpected argument 'extra'"),
        ("sft --quiet --verbose", "not both"),
        ("build kabyle --validation 5 --out out", "invalid value for --validation (splits.validation)"),
        ("build a.txt --out out", "--lang is required"),
        ("build --exclude a.txt texts --lang kab --out out", "give it before --exclude"),
        ("build kabyle --skip null --out out", "no source is called 'null'"),
        ("merge adapter --dtype int8 --out out", "'bfloat16', 'float16' or 'float32'"),
        ("synth persian --price model=1 --out out", "MODEL=IN,OUT"),
        ("eval model --parallel a", "invalid value for --parallel"),
        ("chat model --port 0", "invalid value for --port"),
        ("push corpus --version v1", "REPO is required"),
        ("run --out out", "RECIPE is required"),
        ("run persian --out out", "needs --instructions and --model-repo"),
        ("run demo --modle.seed 1 --out out", "did you mean '--model.seed'?"),
    ],
)
def test_a_usage_error_is_one_line_and_status_2(cli, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*shlex.split(arguments))
    [line] = result.err.splitlines()
    assert (result.code, result.out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in line


def test_quiet_and_verbose_set_the_log_level_for_one_call(cli, tmp_path):
    sample = Path(__file__).parents[2] / "tiwizi/chain/recipes/demo-sample.txt"
    chain = tmp_path / "chain.yaml"
    chain.write_text(f"lang: kab\nstages: [{{name: corpus, run: build, with: {{sources: ['{sample}']}}}}]")
    assert "[1/1] corpus" in cli("run", chain, "--out", tmp_path / "runs").err
    for arguments in (["--quiet", "run", chain], ["run", "--quiet", chain]):
        result = cli(*arguments, "--out", tmp_path / "runs")
        assert result.err == "" and "(unchanged)" in result.out
    assert "Recipe: " in cli("build", sample, "--lang", "kab", "--audit", "--verbose").err
    assert logger.level == logging.INFO
