import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tiwizi.errors import EXTRA_OF_MODULE, handle_cli_errors

ROOT = Path(__file__).parents[1]
MAPPED = ["dataset_builders", "training", "evaluation", "spaces"]


def test_the_wheel_contains_every_file_of_the_source(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", ".*")
    for name in ["tiwizi", *MAPPED]:
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=ignored)
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, tmp_path)
    package = tmp_path / "tiwizi"
    files = [*package.rglob("*"), *(path for name in MAPPED for path in (package / name).rglob("*"))]
    expected = {path.relative_to(tmp_path).as_posix() for path in files if path.is_file()}
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    names = zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected


def test_every_library_that_the_source_imports_is_in_the_base_or_names_its_extra():
    base = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.split("[<>=]", requirement)[0].replace("-", "_") for requirement in base} | {"yaml", "iso639"}
    own = {"tiwizi", "rules", *(path.stem for path in (ROOT / "spaces").glob("*.py"))}
    source = "".join(path.read_text() for name in ["tiwizi", *MAPPED] for path in (ROOT / name).rglob("*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) (\w+)[\w.]*(?: import | as |$)", source))
    assert imported - names - own - sys.stdlib_module_names - EXTRA_OF_MODULE.keys() == set()


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        (ModuleNotFoundError(name="pymupdf"), 1, "install the 'pdf' extra"),
        (FileNotFoundError(2, "No such file or directory", "a.txt"), 1, "a.txt: No such file or directory"),
        (OSError(28, "No space left on device"), 1, "No space left on device"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_an_expected_error_is_reported_in_one_line(capsys, failure, code, message):
    with pytest.raises(SystemExit) as stop, handle_cli_errors():
        raise failure
    [line] = capsys.readouterr().err.splitlines()
    assert (stop.value.code, message in line) == (code, True)


@pytest.mark.parametrize("command", ["build --lang kab --license mit", "profile --code kab_Latn"])
def test_a_write_error_names_the_output(tmp_path, command):
    resource = pytest.importorskip("resource")
    sample = shutil.copy(ROOT / "tiwizi/chain/recipes/demo-sample.txt", tmp_path)
    result = subprocess.run(
        [sys.executable, "-B", "-m", "tiwizi", *command.split(), sample, "--out", tmp_path / "output"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert re.search(rf"error: .*{re.escape(str(tmp_path))}/\.?output.*File too large", result.stderr)
