"""Every example of the manual is run, page by page and in order, unless `NOT_RUN` says why it cannot be."""

import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, find_code_blocks, find_examples
from tiwizi.chain.plan import ChainRecipe
from tiwizi.cli import main
from tiwizi.commands import STAGES
from tiwizi.dataset_builders.pdf.keys import KeyFile
from tiwizi.errors import TiwiziError
from tiwizi.recipes import read_yaml, validate_recipe

NOT_RUN = {
    r"^(make|pip) ": "it installs packages, as `make check-installs` does",
    r"\bpython -m benchmarks": "it takes minutes, and real data",
    r"^tiwizi (chat|review) ": "it serves until it is stopped",
    r"^tiwizi recognizer ": "it trains for half an hour",
    r"--executor slurm": "it needs a cluster",
}


def find_runnable_examples(page):
    return [
        (language, code)
        for language, code in find_examples(page)
        if language == "python" or not any(re.search(pattern, code) for pattern in NOT_RUN)
    ]


def run_line(line, patch):
    match shlex.split(line, comments=True):
        case ["export", setting]:
            patch.setenv(*setting.split("=", 1))
        case ["tiwizi", *arguments, ">", file]:
            with Path(file).open("w", encoding="utf-8") as out, redirect_stdout(out):
                main(arguments)
            assert Path(file).stat().st_size
        case ["tiwizi", *arguments]:
            main(arguments)
        case ["accelerate", "launch", script, *arguments]:
            assert (PAGES["README.md"].parent / script).is_file()
            main([Path(script).stem, *arguments])
        case _:
            pytest.fail("no such program here: teach it to run_line, or give the reason in NOT_RUN")


@pytest.mark.parametrize("page", [page for page in PAGES if find_runnable_examples(page)])
def test_the_examples_of_a_page_run(page, example_environment):
    for language, code in find_code_blocks(page):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\b", code)):
            Path(named[1]).parent.mkdir(exist_ok=True)
            Path(named[1]).write_text(code, encoding="utf-8")
    names = {"__name__": "__main__"}
    for language, code in find_runnable_examples(page):
        try:
            if language == "python":
                exec(compile(code, page, "exec"), names)
            else:
                run_line(code, example_environment)
        except BaseException as failure:
            failure.add_note(f"in this example of {page}:\n{code}")
            raise


@pytest.mark.parametrize("page", [page for page in PAGES if "yaml" in dict(find_code_blocks(page))])
def test_the_yaml_of_a_page_is_some_recipe(page, tmp_path):
    recipe_types = [ChainRecipe, KeyFile, *(stage.load_recipe_type() for stage in STAGES.values())]
    for code in (code for language, code in find_code_blocks(page) if language == "yaml"):
        (tmp_path / "block.yaml").write_text(code, encoding="utf-8")
        values, errors = read_yaml(tmp_path / "block.yaml"), []
        for recipe_type in recipe_types:
            try:
                validate_recipe(recipe_type, values, recipe_type.__name__)
            except TiwiziError as error:
                errors.append(str(error))
        assert len(errors) < len(recipe_types), "\n".join([code, *errors])


@pytest.mark.parametrize("page", PAGES)
def test_a_block_is_run_or_loaded_or_is_plain_text(page):
    assert {language for language, _ in find_code_blocks(page)} <= {"sh", "python", "yaml", "text"}


def test_a_command_that_is_not_run_has_flags_that_exist(cli):
    skipped_lines = {
        line for page in PAGES for _, line in set(find_examples(page)) - set(find_runnable_examples(page))
    }
    assert [
        pattern for pattern in NOT_RUN if not any(re.search(pattern, line) for line in skipped_lines)
    ] == []
    for program, *arguments in (shlex.split(line, comments=True) for line in skipped_lines):
        if program == "tiwizi":
            assert cli(*arguments, "--help").code == 0
