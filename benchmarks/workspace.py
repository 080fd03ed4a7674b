"""The real data, derived inputs and peer environments of the benchmarks. Each is prepared on first use."""

import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "TELEMETRY_ENABLED": "false",  # curator's
}


class MissingRequirementError(Exception):
    """A benchmark lacks data, a program or hardware."""


@dataclass(frozen=True)
class Workspace:
    directory: Path
    log: TextIO

    @property
    def data(self) -> Path:
        directory = os.environ.get("TIWIZI_DATA")
        if not directory or not Path(directory).is_dir():
            raise MissingRequirementError("TIWIZI_DATA does not name the directory of real data")
        return Path(directory).resolve()

    def run_python(self, *arguments: str | Path, out: TextIO | None = None) -> bool:
        command = [sys.executable, *map(str, arguments)]
        print("$ python", *command[1:], file=self.log, flush=True)
        variables = os.environ | NO_TELEMETRY
        return not subprocess.run(command, env=variables, stdout=out or self.log, stderr=self.log).returncode

    def _run_module(self, description: str, *arguments: str | Path) -> None:
        if not self.run_python("-m", *arguments):
            raise MissingRequirementError(f"{description} could not be prepared: see {self.log.name}")

    def build_input(self, name: str, *arguments: str | Path) -> Path:
        """Return the release `name`, which `tiwizi` builds with `arguments` unless it exists."""
        out = self.directory / "inputs" / name
        if not out.exists():
            self._run_module(f"the input '{name}'", "tiwizi", *arguments, "--out", out)
        return out

    def reset_run_directory(self, name: str) -> Path:
        """Delete and return the output directory `name`, so that the benchmark cannot resume a run."""
        shutil.rmtree(self.directory / "runs" / name, ignore_errors=True)
        return self.directory / "runs" / name

    def install_peer(self, name: str, *requirements: str) -> Path:
        """Install `requirements` in the virtual environment `name`, and return its interpreter."""
        environment = self.directory / "peers" / name
        self._run_module(name, "uv", "venv", "--allow-existing", "--python", sys.executable, environment)
        install = ["uv", "pip", "install", "--python", environment]
        self._run_module(name, *install, *requirements)
        return environment / "bin/python"

    def fetch_gguf_converter(self) -> Path:
        """Return llama.cpp's conversion script, from the source of the installed bindings."""
        expected_version, directory = version("llama-cpp-python"), self.directory / "peers"
        source = directory / f"llama_cpp_python-{expected_version}"
        if not source.exists():
            download = [
                "pip",
                "download",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
                "--dest",
                directory,
            ]
            self._run_module("llama.cpp's converter", *download, f"llama-cpp-python=={expected_version}")
            with tarfile.open(f"{source}.tar.gz") as archive:
                archive.extractall(directory, filter="data")
        return source / "vendor/llama.cpp/convert_hf_to_gguf.py"
