"""The names that `tiwizi` exports."""

import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

import tiwizi
from tests.support.user_files import SAMPLE
from tiwizi.commands import STAGES
from tiwizi.recipes import Recipe


@pytest.mark.parametrize("name", tiwizi.__all__)
def test_every_export_is_a_function_or_a_class(name):
    assert callable(getattr(tiwizi, name))


def test_no_export_has_the_name_of_a_submodule():
    """Importing the submodule would replace the export."""
    submodules = {module.name for module in pkgutil.iter_modules(tiwizi.__path__)}
    assert submodules & set(tiwizi.__all__) == set()


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_every_stage_exports_its_function_and_recipe(stage):
    assert {stage.function, stage.recipe} <= set(tiwizi.__all__)


def test_the_import_paths_of_earlier_manuals_still_work():
    for path in (Path(__file__).parent / "format_1/import_paths.txt").read_text().split():
        target = pkgutil.resolve_name(path)
        assert callable(target) or target.__name__.endswith("chrf_plus_plus"), path


def test_importing_the_package_imports_no_submodule():
    script = "import sys, tiwizi; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert [name for name in output.split() if name.startswith(("tiwizi.", "pydantic", "numpy"))] == []


def test_an_export_whose_extra_is_missing_names_the_extra():
    script = "import sys; sys.modules['tokenizers'] = None; from tiwizi import train_tokenizer"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "install the 'train' extra" in result.stderr


def test_paths_may_be_strings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sample.txt").write_text("\n".join(SAMPLE), encoding="utf-8")
    Path("words.txt").write_text("tiwizi\n", encoding="utf-8")
    tiwizi.draft_profile(SAMPLE, "kab_Latn", "draft")
    tiwizi.learn_statistics(SAMPLE, tiwizi.load_profile("draft"), "counted", word_lists=["words.txt"])
    assert (
        tiwizi.load_char_model(tiwizi.load_profile("counted"), ["words.txt"]).log_probabilities(["tiwizi"])
        < 0
    )


def get_parameters(export):
    """Return the parameters of a function or constructor, or the keys of a recipe, with their annotations."""
    if isinstance(export, type) and issubclass(export, BaseModel):
        return {field.alias or name: "" for name, field in export.model_fields.items()}
    if isinstance(export, type) and issubclass(export, Exception):
        return {}
    return {
        name: str(parameter.annotation) for name, parameter in inspect.signature(export).parameters.items()
    }


@pytest.mark.parametrize("name", tiwizi.__all__)
def test_a_path_parameter_also_accepts_str(name):
    for parameter, annotation in get_parameters(getattr(tiwizi, name)).items():
        assert "Path" not in annotation or re.search(r"str \| [\w.]*Path|Path \| str", annotation), parameter


# Users read these, and never construct them.
@pytest.mark.parametrize("name", sorted(set(tiwizi.__all__) - {"Manifest", "Profile"}))
def test_a_docstring_names_every_parameter(name):
    export = getattr(tiwizi, name)
    # A recipe may document a key on the base class that declares it, or in the field's own description.
    owners = (
        export.__mro__[: export.__mro__.index(Recipe)]
        if Recipe in getattr(export, "__mro__", ())
        else [export]
    )
    documented = set(re.findall(r"\w+", " ".join(owner.__doc__ or "" for owner in owners)))
    documented |= {key for key, field in getattr(export, "model_fields", {}).items() if field.description}
    assert export.__doc__ or issubclass(export, Recipe)
    assert set(get_parameters(export)) - documented == set()
