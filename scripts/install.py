"""Create `.venv` with the Python in `.python-version`, and install Tiwizi at the versions in constraints.txt.

Any Python from 3.9 on can run this script: uv finds or downloads the one that the project needs.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = "all,text-dedup,dev"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
LLAMA_CPP_INDEX = "https://abetlen.github.io/llama-cpp-python/whl/cpu"
NO_RETRIES = {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "5"}


def get_executable(environment: Path, name: str) -> str:
    return str(environment / ("Scripts" if os.name == "nt" else "bin") / name)


def run_quietly(*command: str) -> bool:
    """Return whether `command` exists and succeeds."""
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def find_or_install_uv(root: Path) -> str:
    """Return the uv on PATH, or else the pinned one, which is installed into `.uv`."""
    if uv := shutil.which("uv"):
        return uv
    environment = root / ".uv"
    subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
    pip = [get_executable(environment, "python"), "-m", "pip"]
    subprocess.run(
        [*pip, "install", "--quiet", "--constraint", "constraints.txt", "uv"], cwd=root, check=True
    )
    return get_executable(environment, "uv")


class Environment:
    """The `.venv` of the checkout at `root`."""

    def __init__(self, root: Path, uv: str) -> None:
        self.root, self.uv = root, uv
        self.python = get_executable(root / ".venv", "python")

    def create(self) -> None:
        """Keep an existing environment only if it has the Python in `.python-version`."""
        version = (self.root / ".python-version").read_text(encoding="utf-8").strip()
        if not run_quietly(self.python, "-c", f"import sys; assert sys.version.startswith('{version}.')"):
            subprocess.run([self.uv, "venv", "--clear", "--python", version], cwd=self.root, check=True)

    def build_install_command(self, *arguments: str) -> "list[str]":
        return [self.uv, "pip", "install", "--python", self.python, "-c", "constraints.txt", *arguments]

    def install(self, *arguments: str) -> None:
        subprocess.run(self.build_install_command(*arguments), cwd=self.root, check=True)

    def try_wheel(self, package: str, index_url: str) -> None:
        """Install the pinned wheel of `package` from `index_url`, if it has one."""
        print(f"Looking for a wheel of {package} at {index_url}", file=sys.stderr)
        command = self.build_install_command("--no-deps", "--no-build", "--default-index", index_url, package)
        if subprocess.run(
            command, cwd=self.root, env=os.environ | NO_RETRIES, capture_output=True
        ).returncode:
            print(f"None is available: {package} will come from the default index.", file=sys.stderr)


def main() -> None:
    environment = Environment(ROOT, find_or_install_uv(ROOT))
    environment.create()
    # Linux's default torch brings 3 GB of CUDA libraries.
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        environment.try_wheel("torch", CPU_TORCH_INDEX)
    # The default index has only llama.cpp's source, which compiles for several minutes.
    environment.try_wheel("llama-cpp-python", LLAMA_CPP_INDEX)
    requirement = ("--editable", f".[{EXTRAS}]")
    environment.install(*requirement)
    # A prebuilt wheel may have been linked against another C library.
    if not run_quietly(environment.python, "-c", "import llama_cpp"):
        environment.install("--reinstall-package", "llama-cpp-python", *requirement)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
