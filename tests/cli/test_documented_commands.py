"""The command lines and flags that the manual of version 0.1.0 shows keep their meaning."""

from pathlib import Path

import pytest

COMMAND_LINES = Path(__file__).with_name("documented_commands.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_a_documented_command_line_reaches_the_python_api(get_call, command_line):
    call = get_call(command_line)
    assert call.arguments
    is_dry_run = call.name.startswith(("plan_", "estimate_"))
    assert (is_dry_run, call.name == "audit") == ("--dry-run" in command_line, "--audit" in command_line)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("gguf m --quant Q4_K_M,Q8_0", {"model": "m", "quants": ["Q4_K_M", "Q8_0"]}),
        ("gguf m --quant Q4_K_M --quant q8_0", {"model": "m", "quants": ["Q4_K_M", "Q8_0"]}),
        (
            "eval m --tasks bits,answers --no-card --parallel a b French",
            {
                "models": ["m"],
                "tasks": ["bits", "answers"],
                "update_cards": False,
                "parallel": [{"own": "a", "other": "b", "other_language": "French"}],
            },
        ),
        (
            "synth --lang fa --model a --price a=0.15,0.60 --license mit",
            {"lang": "fa", "models": [{"name": "a"}], "prices": {"a": (0.15, 0.6)}, "licence": "mit"},
        ),
        ("pretrain --dataset_name d --max_steps -1", {"dataset_name": "d", "max_steps": -1}),
    ],
)
def test_flags_set_their_recipe_keys_and_no_others(get_call, command_line, expected):
    recipe, out = get_call(f"{command_line} --out out").arguments
    assert (recipe.model_dump(exclude_unset=True), out) == (expected, Path("out"))


def test_build_flags_reach_the_sources_and_the_nested_keys(get_call):
    flags = "--license mit --private --sentences --redraw --executor slurm --partition cpu --tasks 64"
    recipe, _ = get_call(f"build kabyle texts --source common-voice=cv.tar {flags} --out out").arguments
    *builtin_sources, source = recipe.sources
    assert (source.location, source.licence, source.private, source.continuous) == (
        "texts",
        "mit",
        True,
        False,
    )
    assert [source.location for source in builtin_sources if source.label == "common-voice"] == ["cv.tar"]
    assert (recipe.splits.redraw, recipe.execution.slurm.partition, recipe.execution.tasks) == (
        True,
        "cpu",
        64,
    )
