import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.corpora import build_corpus, generate_texts, read_files, write_source
from tiwizi.dataset_builders.corpus.preprocessing import Preprocessor
from tiwizi.errors import TiwiziError

# Runs each index of the array here, as a cluster would on its nodes.
SBATCH = """#!/bin/bash
script="${@: -1}"
grep -q launch_pickled_pipeline "$script" || { echo "Submitted batch job 2"; exit; }
grep -q -- "--partition=short" "$script" && grep -q -- "--wait" "$script" || exit 1
for index in $(seq 0 "$(sed -n 's/^#SBATCH --array=0-//p' "$script")"); do
  SLURM_ARRAY_TASK_ID=$index SLURM_NODELIST=here bash "$script" >&2
done
echo "Submitted batch job 1"
"""

# Kills the build when the named function is called. A directory being deleted loses one batch first.
KILLED_BUILD_SCRIPT = """
import os, shutil, sys
from pathlib import Path
from unittest.mock import patch
from tests.support.corpora import build_corpus

def kill_process(first, *_, rmtree=shutil.rmtree, **keys):
    if keys.get("ignore_errors"):
        return rmtree(first, **keys)
    if isinstance(first, Path):
        rmtree(next(first.glob("*/000000")))
    os.kill(os.getpid(), 9)

with patch(sys.argv[1], kill_process):
    build_corpus(Path(sys.argv[2]), *eval(sys.argv[3]))
"""


@pytest.fixture
def sources(tmp_path):
    documents = generate_texts(3, words=90)
    first = write_source(tmp_path / "a", generate_texts(200) + documents)
    return first, write_source(tmp_path / "b", generate_texts(250) + [text + " Daɣen." for text in documents])


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_an_interrupted_build_resumes(tmp_path, sources, monkeypatch):
    analyze_texts, calls = Preprocessor._analyze_texts, []

    def interrupt_second_call(self, texts, writer):
        calls.append(len(texts))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return analyze_texts(self, texts, writer)

    monkeypatch.setattr(Preprocessor, "_analyze_texts", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        build_corpus(tmp_path / "out", *sources)
    resumed = build_corpus(tmp_path / "out", *sources)
    assert calls == [203, 253, 253]
    assert read_files(resumed.directory) == read_files(
        build_corpus(tmp_path / "reference", *sources).directory
    )


def test_a_kill_in_any_phase_preserves_the_release_and_a_rerun_is_identical(tmp_path, sources):
    out, reference = (build_corpus(tmp_path / name, sources[0]).directory for name in ("out", "reference"))
    before = read_files(out)
    phases = [
        "corpus.batches.BatchWriter.finish",
        "corpus.shard_writer.ShardWriter.finish",
        "corpus.build.shutil.rmtree",
    ]
    for phase in phases:
        command = [
            sys.executable,
            "-c",
            KILLED_BUILD_SCRIPT,
            f"tiwizi.dataset_builders.{phase}",
            out,
            repr(sources),
        ]
        assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == -9
        assert read_files(out) == before
    assert read_files(build_corpus(out, *sources).directory) == read_files(
        build_corpus(reference, *sources).directory
    )
    assert not (tmp_path / "out.work").exists()


def test_local_tasks_resume_after_a_kill_and_match_a_single_process(tmp_path, sources, monkeypatch, capfd):
    pytest.importorskip("datatrove")
    wrapper = write_script(
        tmp_path / "python", f'#!/bin/bash\n[ "$4" = 1 ] && kill -9 $$\nexec {sys.executable} "$@"\n'
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(wrapper))
        with pytest.raises(TiwiziError, match=r"killed by signal 9\), which leaves b unprocessed"):
            build_corpus(tmp_path / "out", *sources, execution={"executor": "local", "workers": 1})
    resumed = build_corpus(tmp_path / "out", *sources, execution={"executor": "local", "workers": 1})
    assert "1 of 2 chunks are already preprocessed" in capfd.readouterr().err
    assert read_files(resumed.directory) == read_files(
        build_corpus(tmp_path / "reference", *sources).directory
    )


def test_two_workers_match_a_single_process(tmp_path, sources):
    pytest.importorskip("datatrove")
    parallel = build_corpus(tmp_path / "out", *sources, execution={"executor": "local", "workers": 2})
    assert read_files(parallel.directory) == read_files(
        build_corpus(tmp_path / "reference", *sources).directory
    )


def test_slurm_tasks_match_a_single_process(tmp_path, sources, monkeypatch):
    pytest.importorskip("datatrove")
    write_script(tmp_path / "bin" / "sbatch", SBATCH)
    write_script(tmp_path / "bin" / "srun", '#!/bin/bash\nexec "${@: -2}"\n')
    write_script(tmp_path / "bin" / "scontrol", "#!/bin/bash\necho here\n")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    parallel = build_corpus(
        tmp_path / "out", *sources, execution={"executor": "slurm", "slurm": {"partition": "short"}}
    )
    assert read_files(parallel.directory) == read_files(
        build_corpus(tmp_path / "reference", *sources).directory
    )
