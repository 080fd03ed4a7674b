"""`scripts/install.py`, against loopback package indexes."""

import shutil
import socket
import sys
import time
import zipfile

import pytest
from uv import find_uv_bin

from scripts.install import Environment, run_quietly


@pytest.fixture
def environment(tmp_path):
    (tmp_path / ".python-version").write_text(f"{sys.version_info.major}.{sys.version_info.minor}\n")
    (tmp_path / "constraints.txt").write_text("example==1.0\n")
    environment = Environment(tmp_path, find_uv_bin())
    environment.create()
    return environment


def write_index(directory, version):
    """A package index on disk, with one wheel."""
    package = directory / "example"
    package.mkdir(parents=True)
    name, metadata = f"example-{version}-py3-none-any.whl", f"example-{version}.dist-info"
    with zipfile.ZipFile(package / name, "w") as wheel:
        wheel.writestr("example.py", "")
        wheel.writestr(f"{metadata}/METADATA", f"Metadata-Version: 2.1\nName: example\nVersion: {version}\n")
        wheel.writestr(f"{metadata}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{metadata}/RECORD", "")
    (package / "index.html").write_text(f'<a href="{name}">{name}</a>')
    return directory.as_uri()


@pytest.mark.parametrize(("version", "is_installed"), [("1.0+cpu", True), ("2.0+cpu", False)])
def test_a_prebuilt_wheel_is_installed_only_at_the_pinned_version(
    environment, tmp_path, version, is_installed
):
    environment.try_wheel("example", write_index(tmp_path / "index", version))
    assert run_quietly(environment.python, "-c", "import example") == is_installed


def test_the_main_install_keeps_a_prebuilt_wheel(environment, tmp_path):
    environment.try_wheel("example", write_index(tmp_path / "cpu", "1.0+cpu"))
    environment.install("--default-index", write_index(tmp_path / "default", "1.0"), "example")
    assert [path.name for path in tmp_path.glob(".venv/**/example-*")] == ["example-1.0+cpu.dist-info"]


def test_an_unreachable_index_is_skipped_at_once(environment, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    start = time.monotonic()
    environment.try_wheel("example", f"http://127.0.0.1:{port}/")
    assert time.monotonic() - start < 10
    assert "will come from the default index" in capsys.readouterr().err


def test_an_environment_is_recreated_only_if_its_python_is_wrong(environment, tmp_path):
    marker = tmp_path / ".venv" / "marker"
    marker.touch()
    environment.create()
    assert marker.exists()
    shutil.rmtree(tmp_path / ".venv" / "bin")
    environment.create()
    assert not marker.exists()
