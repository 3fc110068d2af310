"""The local launcher. It keeps this machine's workers busy with the runs that no other command has claimed."""

import collections
import contextlib
import multiprocessing.connection
import os
import signal
import threading
import time
from typing import Any

from etils import epath

from transformer_jax.errors import Stopped
from transformer_jax.files import is_remote, write_json
from transformer_jax.storage.lock import Busy
from transformer_jax.studies.plan.arms import Run
from transformer_jax.studies.plan.planner import Result
from transformer_jax.studies.plan.variants import Design, components_of
from transformer_jax.studies.run import hardware, plugins
from transformer_jax.studies.run.job import Job
from transformer_jax.studies.run.launcher import Work
from transformer_jax.studies.run.pool import Worker
from transformer_jax.studies.run.progress import StudyProgress
from transformer_jax.studies.run.store import Results, read_or_nothing
from transformer_jax.training.stopping import stop_requests

_STOPPED = "The study is stopped. The same command goes on from there."
_POLL_SECONDS = 1.0  # How often the runs of other commands are looked at.
_CURVE_POINTS = 20


def _job(run: Run, folder: epath.Path, work: Work) -> Job:
    config, study = run.config, work.design.study
    incidental: dict[str, Any] = {
        "data.cache_dir": config.data.cache_dir or os.fspath(work.workdir / "cache"),
        "parallel.cpu_devices": run.cpu_devices,
        "train.tracker_group": config.train.tracker_group or work.workdir.name,
    }
    if "train.log_every" not in config.explicit:  # For the report's learning curves.
        incidental["train.log_every"] = max(1, min(config.train.log_every, run.steps // _CURVE_POINTS))
    if run.role != "seed":
        incidental["train.bleu_sentences"] = 0
    is_scored_trial = run.role == "trial" and study.origin.method > 1
    return Job(
        config.override(incidental),
        os.fspath(folder),
        run.arm.inputs,
        run.fingerprint,
        scored={name: run.scoring_fingerprint(name) for name in study.metrics if run.role == "seed"},
        dev_metrics=[x for x in study.metrics if is_scored_trial and (x == study.primary or x not in study.tasks)],
        task_files=study.tasks,
        length_multiple=study.length_multiple,
    )


def _death(status: int | None, log: epath.Path) -> str:
    if status == -signal.SIGKILL:
        return "Its worker was killed twice, as the system does when memory runs out. Lower --jobs, or the batch."
    lines = [] if is_remote(log) or not log.exists() else log.read_bytes().splitlines()[-2:]
    return f"Exit status {status}. {b' '.join(lines).decode(errors='replace')}"


def _outcome(result: Result, primary: str) -> str:
    if "reason" in result or result["status"] != "done":
        return result.get("reason", "")
    if "scores" in result:
        return f"{primary} {result['scores'][primary]:.3f}"
    return "" if result.get("dev_loss") is None else f"dev loss {result['dev_loss']:.4f}"


class _Runner:
    def __init__(self, work: Work, workers: list[Worker], stop: threading.Event) -> None:
        self._work, self._workers, self._stop = work, workers, stop
        self._results = Results(work.workdir, work.design.study.metrics, retry_before=time.time())
        self._busy: dict[Worker, tuple[Run, contextlib.ExitStack]] = {}
        self._deaths: collections.Counter[Run] = collections.Counter()
        self._ended: list[Run] = []
        self._over: set[Run] = set()
        self._progress = StudyProgress()

    def run(self) -> None:
        while not self._stop.is_set():
            plans = self._work.plans(self._results)
            self._progress.planned(plans)
            while self._ended:
                result = self._results(run := self._ended.pop(0))
                self._progress.say(
                    f"{run.name}: {result['status']}. {_outcome(result, self._work.design.study.primary)}"
                )
            taken = self._over | {run for run, _ in self._busy.values()}
            runs = [run for run in self._work.open_runs(plans) if run not in taken]
            elsewhere = self._hand_out(runs)
            may_follow = self._work.waits or any(plan.unplanned or plan.possible for plan in self._work.own(plans))
            if not (self._busy or (elsewhere and may_follow)):
                return
            self._wait(_POLL_SECONDS if elsewhere and len(self._busy) < len(self._workers) else None)
        raise Stopped(_STOPPED)

    def _hand_out(self, runs: list[Run]) -> bool:
        """Gives each idle worker a run, and says whether other commands have some."""
        elsewhere = False
        for worker in (worker for worker in self._workers if worker not in self._busy):
            # A worker keeps to what it has compiled, and else takes what no other has.
            begun = set().union(*(other.compiled for other in self._workers))
            runs.sort(key=lambda run: (run.arm.config.model not in worker.compiled, run.arm.config.model in begun))
            while runs and worker not in self._busy:
                try:
                    self._begin(worker, runs.pop(0))
                except Busy:
                    elsewhere = True
        return elsewhere

    def _begin(self, worker: Worker, run: Run) -> None:
        with contextlib.ExitStack() as claim:
            claim.enter_context(self._results.claimed(run))
            if (result := self._results(run))["status"] != "pending":
                raise Busy(self._work.workdir)  # Another command has just finished it, and the plan is out of date.
            folder = self._results.make_room(run)
            worker.give(_job(run, folder, self._work))
            self._busy[worker] = run, claim.pop_all()
        rescores = result.get("trained") and (folder / "checkpoints").exists()
        self._progress.say(f"{run.name}: {'scoring' if rescores else 'training'}. See {folder / 'train.log'}")

    def _wait(self, seconds: float | None) -> None:
        """Until a run ends, the time is up, or the study is stopped."""
        began, running = time.monotonic(), len(self._busy)
        while len(self._busy) == running and not self._stop.is_set():
            if seconds is not None and time.monotonic() > began + seconds:
                return
            ready = multiprocessing.connection.wait([worker.connection for worker in self._busy], 0.25)
            for worker in [worker for worker in self._busy if worker.connection in ready]:
                self._hear(worker, *worker.receive())

    def _hear(self, worker: Worker, kind: str, content: Any) -> None:
        run, claim = self._busy[worker]
        if kind == "step":
            return self._progress.reached(run, content)
        if kind == "refused":
            raise content
        with claim:
            del self._busy[worker]
            if kind == "failed":
                worker.end()
                self._crashed(run, content)
            elif kind == "died":
                # A signal for the whole job may reach a worker first. Any other death gets a second try.
                self._deaths[run] += 1
                if self._stop.wait(0.5) or self._deaths[run] == 1:
                    return None
                self._crashed(run, _death(content, self._results.folder(run) / "train.log"))
            self._over.add(run)
            self._ended.append(run)
        return None

    def _crashed(self, run: Run, reason: str) -> None:
        path = self._results.folder(run) / "result.json"
        crash = {"status": "crashed", "reason": " ".join(reason.split()), "time": time.time()}
        before = read_or_nothing(path)
        # A crash in scoring costs nothing of what training had recorded.
        kept = before if before.get("fingerprint") == run.fingerprint else {}
        write_json(path, kept | crash | {"fingerprint": run.fingerprint}, indent=None)

    def close(self) -> None:
        for worker in self._workers:
            worker.ask_to_end()
        for worker in self._workers:
            worker.end()
        for _, claim in self._busy.values():
            claim.close()
        self._progress.close()


def default_jobs(design: Design, machine: hardware.Machine) -> int:
    largest = max(arm.parameters for arm in design.arms)
    return min(hardware.default_jobs(machine, design.study.baseline.parallel, largest), design.most_at_once)


class Local:
    def check(self, workdir: epath.Path) -> None:
        """Any machine and any folder will do."""

    def run(self, work: Work) -> None:
        """A run that crashed before is tried again, and one that diverged is not."""
        jobs, packed = work.jobs or default_jobs(work.design, work.machine), plugins.pack(components_of(work.design))
        workers = [Worker(x, packed) for x in hardware.shares(work.machine, jobs, work.design.study.baseline.parallel)]
        with stop_requests() as stop, contextlib.closing(_Runner(work, workers, stop)) as runner:
            runner.run()
