"""Keeps this machine's workers busy with the runs that the planner asks for and no other command has claimed."""

import collections
import contextlib
import dataclasses
import multiprocessing.connection
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from etils import epath

from transformer_jax.errors import Stopped
from transformer_jax.files import is_remote, write_json
from transformer_jax.storage.lock import Busy
from transformer_jax.studies.plan.arms import Run
from transformer_jax.studies.plan.planner import Plan, Result, plan_study
from transformer_jax.studies.plan.variants import Design, components_of
from transformer_jax.studies.run import hardware, plugins
from transformer_jax.studies.run.job import Job
from transformer_jax.studies.run.pool import Worker
from transformer_jax.studies.run.progress import StudyProgress
from transformer_jax.studies.run.store import Results, read_or_nothing
from transformer_jax.training.stopping import stop_requests

_STOPPED = "The study is stopped. The same command goes on from there."
_POLL_SECONDS = 1.0  # How often the runs of other commands are looked at.


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The part of a study that one command answers for. Of the other runs it only rescores those that are trained."""

    variants: list[str]
    seeds: list[int]
    shard: tuple[int, int] = (0, 1)

    def open_runs(self, plans: list[Plan], result_of: Callable[[Run], Result]) -> list[Run]:
        """Trials first, since seeds wait for them. All shards need the trials, so whichever is free takes one."""
        own = [plan for plan in plans if plan.arm.variant.name in self.variants]
        runs = [run for plan in own for run in plan.runs if run.role != "seed"]
        # Seed by seed, so that more seeds move no run to another shard.
        cells = [(plan, seed) for seed in self.seeds for plan in own][self.shard[0] :: self.shard[1]]
        runs += [run for plan, seed in cells for run in plan.seeds if run.seed == seed]
        others = [run for plan in plans for run in plan.seeds if plan not in own or run.seed not in self.seeds]
        runs += [run for run in others if result_of(run).get("trained")]
        return [run for run in runs if result_of(run)["status"] == "pending"]


def _job(run: Run, folder: epath.Path, design: Design, workdir: epath.Path) -> Job:
    config, parallel = run.config, run.arm.config.parallel
    incidental: dict[str, Any] = {
        "data.cache_dir": config.data.cache_dir or os.fspath(workdir / "cache"),
        # The split of a CPU changes the rounding, so it must not depend on --jobs or on the machine.
        "parallel.cpu_devices": parallel.cpu_devices or parallel.group,
    }
    incidental["train.tracker_group"] = config.train.tracker_group or workdir.name
    incidental |= {} if run.role == "seed" else {"train.bleu_sentences": 0}
    scored = {name: run.scoring_fingerprint(name) for name in design.study.metrics if run.role == "seed"}
    return Job(
        config.override(incidental), os.fspath(folder), run.arm.inputs, run.fingerprint, scored, design.study.tasks
    )


def _outcome(result: Result, primary: str) -> str:
    if "reason" in result or result["status"] != "done":
        return result.get("reason", "")
    if "scores" in result:
        return f"{primary} {result['scores'][primary]:.3f}"
    return "" if result.get("dev_loss") is None else f"dev loss {result['dev_loss']:.4f}"


class _Runner:
    def __init__(self, design: Design, workdir: epath.Path, workers: list[Worker], stop: threading.Event) -> None:
        self._design, self._workdir, self._workers, self._stop = design, workdir, workers, stop
        self._results = Results(workdir, design.study.metrics, retry_before=time.time())
        self._busy: dict[Worker, tuple[Run, contextlib.ExitStack]] = {}
        self._deaths: collections.Counter[Run] = collections.Counter()
        self._ended: list[Run] = []
        self._over: set[Run] = set()
        self._progress = StudyProgress()

    def run(self, assignment: Assignment, waits: bool) -> None:
        while not self._stop.is_set():
            plans = plan_study(self._design.study, self._design.arms, self._results)
            self._progress.planned(plans, self._results)
            while self._ended:
                result = self._results(run := self._ended.pop(0))
                self._progress.say(f"{run.name}: {result['status']}. {_outcome(result, self._design.study.primary)}")
            taken = self._over | {run for run, _ in self._busy.values()}
            runs = [run for run in assignment.open_runs(plans, self._results) if run not in taken]
            elsewhere = self._hand_out(runs)
            may_follow = waits or any(plan.unplanned for plan in plans if plan.arm.variant.name in assignment.variants)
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
                raise Busy(self._workdir)  # Another command has just finished it, and the plan is out of date.
            folder = self._results.make_room(run)
            worker.give(_job(run, folder, self._design, self._workdir))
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
                log = self._results.folder(run) / "train.log"
                lines = [] if is_remote(log) or not log.exists() else log.read_bytes().splitlines()[-2:]
                self._crashed(run, f"Exit status {content}. {b' '.join(lines).decode(errors='replace')}")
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


def most_at_once(design: Design) -> int:
    """How many runs may be ready at the same time."""
    widths = [[len(grid.values) if grid.start is None else 3 for grid in arm.grids.values()] for arm in design.arms]
    return sum(max([len(design.study.seeds), *trials]) for trials in widths)


def default_jobs(design: Design, machine: hardware.Machine) -> int:
    largest = max(arm.parameters for arm in design.arms)
    return min(hardware.default_jobs(machine, design.study.baseline.parallel, largest), most_at_once(design))


def run_locally(
    design: Design,
    assignment: Assignment,
    workdir: epath.Path,
    machine: hardware.Machine,
    jobs: int,
    waits: bool = True,
) -> None:
    """Does the runs that are not finished. One that crashed before is tried again, and one that diverged is not.

    With `waits`, it also sees the runs of other commands to their end, and takes over those whose command dies.
    """
    parallel, jobs = design.study.baseline.parallel, jobs or default_jobs(design, machine)
    packed = plugins.pack(components_of(design))
    workers = [Worker(share, packed) for share in hardware.shares(machine, jobs, parallel)]
    with stop_requests() as stop, contextlib.closing(_Runner(design, workdir, workers, stop)) as runner:
        runner.run(assignment, waits)
