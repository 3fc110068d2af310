"""Sends a study to Slurm, as an array of jobs that each claim runs until none is left."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
import pickle
import shutil
import subprocess
import time
from collections.abc import Callable
from typing import Any

from etils import epath

from transformer_jax.config.fields import require
from transformer_jax.errors import Stopped, UserError
from transformer_jax.files import is_remote
from transformer_jax.studies.plan.planner import plan_study
from transformer_jax.studies.plan.variants import Design, components_of
from transformer_jax.studies.run import plugins
from transformer_jax.studies.run.local import Assignment, most_at_once
from transformer_jax.studies.run.progress import StudyProgress
from transformer_jax.studies.run.store import Results
from transformer_jax.training.stopping import stop_requests

logger = logging.getLogger(__name__)

DEFAULT_JOBS = 16
_POLL_SECONDS, _MINUTES, _MOST_TIMEOUTS = 5, 120, 1000


@dataclasses.dataclass
class _ArrayJob:
    """`work` is pickled, since it can be read only once the caller's components are there."""

    packed: plugins.PackedPlugins
    work: bytes

    def __call__(self) -> None:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("transformer_jax").setLevel(logging.INFO)
        plugins.unpack(self.packed)
        try:
            pickle.loads(self.work)()
        except Stopped:  # Preempted or cancelled. With no result on file, a requeued job starts afresh.
            os._exit(75)

    def checkpoint(self) -> Any:
        """What submitit requeues at a time limit or a preemption: the same job, since all state is in the folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def require_slurm(workdir: epath.Path) -> None:
    cause = f"The path {os.fspath(workdir)!r} cannot stand in a script for sbatch."
    require(os.fspath(workdir).isprintable(), cause, "Name a --workdir without line breaks or control characters.")
    require(importlib.util.find_spec("submitit"), "--launcher=slurm needs submitit.", "Install the `slurm` extra.")
    require(shutil.which("sbatch"), "There is no Slurm here: sbatch is not on the path.", "Use --launcher=local.")
    require(not is_remote(workdir), "Slurm's logs cannot go to a bucket.", "Name a --workdir on a shared file system.")


def _in_queue(job: str) -> list[str]:
    """The states of the array's jobs that have not ended. Unlike sacct, squeue needs no accounting."""
    done = subprocess.run(["squeue", "--noheader", "--format=%T", f"--jobs={job}"], capture_output=True, text=True)
    return done.stdout.split() if done.returncode == 0 or "Invalid job id" in done.stderr else ["UNKNOWN"]


def _submit(job: _ArrayJob, count: int, options: dict[str, Any], logs: epath.Path) -> str:
    import submitit
    from submitit.core.utils import FailedJobError

    executor = submitit.SlurmExecutor(os.fspath(logs), max_num_timeout=_MOST_TIMEOUTS)
    extra = {"requeue": True} | {name.replace("-", "_"): value for name, value in options.items()}
    executor.update_parameters(job_name="ablate", time=_MINUTES, array_parallelism=count, additional_parameters=extra)
    try:
        return executor.submit_array([job] * count)[0].job_id.partition("_")[0]
    except FailedJobError as error:
        remedy = "Give sbatch's options as in --slurm=partition=gpu --slurm=time=4:00:00."
        raise UserError(f"Slurm refused the jobs: {' '.join(str(error).split())}", remedy) from None


def run_on_slurm(
    design: Design,
    assignment: Assignment,
    workdir: epath.Path,
    jobs: int,
    options: dict[str, Any],
    work: Callable[[], object],
) -> None:
    """Submits `work`, and shows the progress. If this process is killed, the jobs go on and write the report."""
    results, logs = Results(workdir, design.study.metrics, retry_before=time.time()), workdir / "slurm"
    plans = plan_study(design.study, design.arms, results)
    if not (left := assignment.open_runs(plans, results)):
        return
    count = min(jobs or DEFAULT_JOBS, most_at_once(design), len(left) + sum(plan.unplanned for plan in plans))
    with stop_requests() as stop, contextlib.closing(StudyProgress()) as progress:
        job = _submit(_ArrayJob(plugins.pack(components_of(design)), pickle.dumps(work)), count, options, logs)
        logger.info(f"Submitted Slurm job {job}, an array of {count}. Its logs are in {logs}.")
        while True:
            queued = _in_queue(job)
            plans = plan_study(design.study, design.arms, results)
            progress.planned(plans, results)
            before, left = left, assignment.open_runs(plans, results)
            for run in (run for run in before if run not in left):
                progress.say(f"{run.name}: {results(run)['status']}.")
            if not queued or (not left and set(queued) == {"PENDING"}) or stop.wait(_POLL_SECONDS):
                break
        if queued:
            subprocess.run(["scancel", job], check=False)
        if stop.is_set():
            raise Stopped("The study is stopped, and its jobs are cancelled. The same command goes on from there.")
    require(not left, f"Slurm job {job} ended with {len(left)} runs left.", f"See {logs}, and run this again.")
