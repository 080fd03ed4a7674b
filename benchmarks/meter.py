"""Measures a process. A child inherits its parent's peak memory, so this small module is the parent."""

import json
import re
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_IMPORT = re.compile(r"import time: +(\d+) \| +\d+ \| +(\w+).*\n")


@dataclass(frozen=True)
class ProcessCost:
    wall: float
    cpu: float
    megabytes: float
    imports: Counter[str]
    """Seconds by package, if the command is a Python with `-X importtime`."""


class CommandError(Exception):
    """The command failed. The message is the end of its stderr."""


def measure_process(
    command: Sequence[str | Path], environment: Mapping[str, str], stop_at: str = ""
) -> ProcessCost:
    """Run `command` in `environment`, and interrupt it if it prints `stop_at`."""
    meter = [sys.executable, "-P", __file__, stop_at, *command]
    process = subprocess.run(meter, env=environment, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode:
        raise CommandError(re.sub(r"import time:.*\n", "", process.stderr)[-3000:])
    imports = Counter[str]()
    for microseconds, package in _IMPORT.findall(process.stderr):
        imports[package] += int(microseconds)
    return ProcessCost(
        *json.loads(process.stdout), Counter({name: time / 1e6 for name, time in imports.items()})
    )


def _run_and_report(stop_at: str, *command: str) -> None:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE if stop_at else subprocess.DEVNULL) as child:
        if child.stdout and any(stop_at.encode() in line for line in child.stdout):
            wall = time.perf_counter() - start
            child.send_signal(signal.SIGINT)
        else:
            child.wait()
            wall = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([wall, usage.ru_utime + usage.ru_stime, peak / 1e6]))
    sys.exit(child.returncode != 0 and not (stop_at and child.returncode in (130, -signal.SIGINT)))


if __name__ == "__main__":
    # A process that was started in the background ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _run_and_report(*sys.argv[1:])
