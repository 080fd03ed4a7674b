"""Preprocessing of a plan's chunks, in this process or as the tasks of a datatrove executor.

Run as a module, this is one such task.
"""

import os
import pickle
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from tiwizi.dataset_builders.corpus.batches import Batch, list_batches
from tiwizi.dataset_builders.corpus.planning import BuildPlan, Chunk, describe_failures
from tiwizi.dataset_builders.corpus.preprocessing import Preprocessor
from tiwizi.dataset_builders.corpus.recipe import Execution, Slurm
from tiwizi.errors import TiwiziError, handle_cli_errors
from tiwizi.utils.logging import logger, track_progress

_PLAN_FILE = "plan.pickle"


def preprocess_sources(plan: BuildPlan, scratch_directory: Path) -> list[Batch]:
    """Preprocess the chunks of `plan` that are not yet in `scratch_directory`, and return all batches."""
    chunks = plan.list_chunks()
    pending = [chunk for chunk in chunks if not (scratch_directory / chunk.name).exists()]
    if len(pending) < len(chunks):
        logger.info(
            f"resuming: {len(chunks) - len(pending):,} of {len(chunks):,} chunks are already preprocessed"
        )
    if pending:
        run = _process_chunks if plan.recipe.execution.executor == "none" else _run_tasks
        run(plan, pending, scratch_directory)
    batches = list_batches((chunk.source_index, scratch_directory / chunk.name) for chunk in chunks)
    if not batches:
        raise TiwiziError(f"there is no text in {', '.join(source.name for source in plan.sources)}")
    return batches


def _process_chunks(plan: BuildPlan, chunks: list[Chunk], scratch_directory: Path) -> None:
    preprocessor = Preprocessor(plan)
    sizes = [sum(part.size for part in chunk.parts) for chunk in chunks]
    bar: tqdm[None] = track_progress(description="reading and filtering", total=sum(sizes), unit="B")
    with bar:
        for chunk, size in zip(chunks, sizes, strict=True):
            try:
                preprocessor.process_chunk(chunk, scratch_directory)
            except TiwiziError as error:
                source = plan.sources[chunk.source_index].source
                raise TiwiziError(describe_failures([(source, error)], plan.recipe)) from None
            bar.update(size)


@dataclass(frozen=True)
class _Task:
    """A datatrove step. It runs in a child process, because datatrove's pool hangs if a worker is killed."""

    python: str
    scratch_directory: Path
    working_directory: Path

    @property
    def log_directory(self) -> Path:
        return self.scratch_directory / "logs"

    def __call__(self, _data: object, rank: int, world_size: int) -> None:
        command = [self.python, "-m", __name__, str(self.scratch_directory), str(rank), str(world_size)]
        child = subprocess.run(
            command, cwd=self.working_directory, stderr=subprocess.PIPE, encoding="utf-8", check=False
        )
        if child.returncode:
            # The other tasks continue, so that a rerun has only the chunks of this one to process.
            last_line = child.stderr.strip().rpartition("\n")[2].removeprefix("tiwizi: error: ")
            cause = last_line if child.returncode > 0 else f"killed by signal {-child.returncode}"
            (self.log_directory / f"failure-{rank:05d}").write_text(cause, encoding="utf-8")
        sys.stderr.write(child.stderr)


def _run_tasks(plan: BuildPlan, chunks: list[Chunk], scratch_directory: Path) -> None:
    """Distribute `chunks` over the tasks of the executor in `plan`, and raise if any remains unprocessed."""
    execution = plan.recipe.execution
    (scratch_directory / _PLAN_FILE).write_bytes(pickle.dumps((plan, chunks)))
    task, task_count = _Task(sys.executable, scratch_directory, Path.cwd()), min(execution.tasks, len(chunks))
    # The chunk directories record progress. Datatrove's completion markers would refer to an earlier run.
    shutil.rmtree(task.log_directory, ignore_errors=True)
    if execution.slurm and execution.executor == "slurm":
        _run_on_slurm(task, task_count, execution, execution.slurm)
    else:
        _run_locally(task, task_count, execution)
    if missing := [chunk for chunk in chunks if not (scratch_directory / chunk.name).exists()]:
        names = ", ".join(dict.fromkeys(plan.sources[chunk.source_index].name for chunk in missing))
        causes = [path.read_text(encoding="utf-8") for path in sorted(task.log_directory.glob("failure-*"))]
        cause = causes[0] if causes else f"see {task.log_directory}"
        raise TiwiziError(
            f"a task failed ({cause}), which leaves {names} unprocessed; run the same command again to resume"
        )


def _run_locally(task: _Task, task_count: int, execution: Execution) -> None:
    from datatrove.executor import LocalPipelineExecutor

    worker_count = min(task_count, execution.workers or os.cpu_count() or 1)
    LocalPipelineExecutor(
        [task], task_count, worker_count, str(task.log_directory), start_method="spawn"
    ).run()


def _run_on_slurm(task: _Task, task_count: int, execution: Execution, slurm: Slurm) -> None:
    from datatrove.executor import SlurmPipelineExecutor

    if shutil.which("sbatch") is None:
        raise TiwiziError("the slurm executor needs the 'sbatch' command: run it on the cluster's login node")
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        raise TiwiziError(
            "the slurm executor cannot start from inside a job array: use '--executor local' there"
        )
    executor = SlurmPipelineExecutor(
        [task],
        task_count,
        slurm.time,
        slurm.partition,
        mem_per_cpu_gb=slurm.memory_gb,
        workers=execution.workers or -1,
        job_name="tiwizi-build",
        qos=slurm.qos,
        sbatch_args={"wait": "", **slurm.sbatch},
        logging_dir=str(task.log_directory),
        env_command=f'export PATH={shlex.quote(str(Path(task.python).parent))}:"$PATH"',
    )
    try:
        executor.run()
    except subprocess.CalledProcessError as error:
        logger.warning(f"sbatch exited with status {error.returncode}")


def _run_task_process() -> None:
    scratch_directory, rank, world_size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    plan, chunks = pickle.loads((scratch_directory / _PLAN_FILE).read_bytes())
    _process_chunks(plan, chunks[rank::world_size], scratch_directory)


if __name__ == "__main__":
    with handle_cli_errors():
        _run_task_process()
