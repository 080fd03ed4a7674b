"""The manual's reference tables and links match the code."""

import re
import tomllib

import pytest

import tiwizi
from tests.docs.pages import PAGES, ROOT, read_page
from tiwizi.commands import COMMANDS, STAGES


def read_column(page, heading, index=0):
    """Return the code spans in column `index` of the table whose first heading is `heading`."""
    table = re.search(rf"(?m)^\| {heading} \|.*\n((?:\|.*\n)+)", read_page(page))[1]
    return {name for row in table.splitlines() for name in re.findall("`(.+?)`", row.split("|")[index + 1])}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_a_target(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", read_page(page)):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_links_to_every_page():
    assert [
        page for page in PAGES if page != "README.md" and f"docs/{page}" not in read_page("README.md")
    ] == []


def test_the_reference_names_every_command():
    assert read_column("commands.md", "Command") == set(COMMANDS)


def test_the_reference_names_every_built_in_recipe():
    recipes = {name for command in COMMANDS.values() for name in command.list_builtin_recipes()}
    assert read_column("commands.md", "Built-in recipe") == recipes


def test_the_reference_names_the_function_and_the_recipe_of_every_stage():
    for name, stage in STAGES.items():
        assert f"| `{name}` | `{stage.function}` | `{stage.recipe}` |" in read_page("commands.md")


def test_the_reference_names_every_export():
    tables = [("Stage", 1), ("Stage", 2), ("For", 1)]
    assert set().union(*(read_column("commands.md", *table) for table in tables)) == set(tiwizi.__all__)


@pytest.mark.parametrize("name", STAGES)
def test_every_key_of_a_recipe_is_in_the_help_of_its_command(cli, name):
    documented_flags = set(re.findall(r"(?m)^  --([\w-]+)", cli(*name.split(), "--help").out))
    assert {key.replace("_", "-") for key in STAGES[name].load_recipe_type().model_fields} <= documented_flags


def test_the_reference_names_every_environment_variable():
    files = [
        path
        for directory in ("tiwizi", "dataset_builders", "training", "evaluation")
        for path in (ROOT / directory).rglob("*.py")
    ]
    used = {name for path in files for name in re.findall(r"TIWIZI_\w+", path.read_text(encoding="utf-8"))}
    assert {name for name in read_column("commands.md", "Variable") if name.startswith("TIWIZI_")} == used


def test_the_reference_names_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert read_column("commands.md", "Extra") == set(project["optional-dependencies"])


def test_the_architecture_names_every_package():
    named = read_column("architecture.md", "Path")
    assert [directory for directory in named if not any(ROOT.glob(directory))] == []
    packages = [path.parent.resolve() for path in (ROOT / "tiwizi").glob("*/__init__.py")]
    assert {f"{package.relative_to(ROOT).as_posix()}/" for package in packages} - named == set()
