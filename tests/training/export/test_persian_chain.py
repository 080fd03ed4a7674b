"""The built-in chain from instructions to a Space, in miniature."""

import json
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.bases import publish_base, write_base
from tests.support.instructions import generate_persian, toy_encoder  # noqa: F401
from tiwizi.hub.publish import push
from tiwizi.release import read_manifest

COMMAND = """
run persian --instructions mine.jsonl --license cc-by-sa-4.0 --model-repo me/gguf@v1.0.0 --base maker/base
--adapter.max_steps 3 --adapter.eval_steps 1 --adapter.max_length 192 --adapter.per_device_train_batch_size 1
--scores.limit 2 --scores.max_new_tokens 4 --out runs
"""

# The process is killed while its second checkpoint is being written.
KILLED_SCRIPT = """
import os, signal, sys
from tiwizi.cli import main

def watch(event, arguments):
    if event == "open" and "checkpoint-2" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main()
"""


def test_a_chain_killed_in_training_resumes_and_writes_a_space(hub, cli, toy_encoder, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    rows = [{"instruction": generate_persian(n, 4), "output": generate_persian(-n, 6)} for n in range(1, 41)]
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = COMMAND.split()
    assert "maker/base: no such" in cli(*command).err

    publish_base(hub, write_base(tmp_path / "weights"))
    killed = subprocess.run([sys.executable, "-c", KILLED_SCRIPT, *command], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert sorted(path.name for path in Path("runs").iterdir()) == ["adapter.work", "data"]

    again = cli(*command)
    assert again.code == 0, again.err
    assert again.out.count("(unchanged)") == 1
    assert "Resuming from checkpoint-1" in again.err
    adapter = read_manifest(Path("runs/adapter"))
    assert (adapter.kind, adapter.recipe["load_in_4bit"], bool(adapter.results)) == ("adapter", True, True)
    assert cli(*command).out.count("(unchanged)") == 5

    push("runs/gguf", "me/gguf", "v1.0.0", public=True)
    push("runs/space", "me/chat", "v1.0.0", public=True)
    assert b"license: cc-by-sa-4.0" in hub.repos["space", "me/chat"].get_files()["README.md"]
