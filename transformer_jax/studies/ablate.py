"""Leads a study through its stages, for the command and for Python alike."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
from etils import epath

from transformer_jax.config import Config, ParallelConfig
from transformer_jax.config.fields import require
from transformer_jax.config.plugins import load_plugins
from transformer_jax.config.resolving import overrides_of
from transformer_jax.config.tree import setting_named
from transformer_jax.files import PathLike, to_path
from transformer_jax.parallel import devices
from transformer_jax.storage.provenance import code_record
from transformer_jax.studies import folder, migrations, study_file
from transformer_jax.studies.plan.inputs import InputReader
from transformer_jax.studies.plan.variants import Design, design_study
from transformer_jax.studies.report import text, writers
from transformer_jax.studies.report.dry_run import preview
from transformer_jax.studies.report.notebook import StudyResults
from transformer_jax.studies.report.summary import Report, summarise
from transformer_jax.studies.run import hardware, slurm
from transformer_jax.studies.run.local import Assignment, run_locally
from transformer_jax.studies.run.store import Results
from transformer_jax.studies.spec import Study, baseline_of, make_study
from transformer_jax.studies.study_file import Request

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _on_the_cpu(machine: hardware.Machine) -> Iterator[None]:
    """The chips are for the workers, and JAX would take them at its first trace."""
    before = jax.config.values["jax_platforms"]
    if machine.chips:
        jax.config.update("jax_platforms", "cpu")
    devices.start(ParallelConfig())  # As `load` would, since the CPU cannot be split later.
    try:
        yield
    finally:
        if machine.chips:
            is_ours = jax.default_backend() == "cpu"
            jax.config.update("jax_platforms", before)
            if is_ours:
                jax.extend.backend.clear_backends()


@dataclasses.dataclass
class _Command:
    """One command's part in a study. `words` would repeat it."""

    study: Study
    workdir: epath.Path
    read: InputReader
    forget: list[str]
    words: str
    known: Design | None = None

    def whole(self, stored: folder.Stored) -> Design:
        """With all that the folder holds."""
        study = folder.joined(self.study, stored, self.forget)
        if not self.known or self.known.study != study:
            self.known = design_study(
                study, self.read, {variant.name for variant in study.variants[len(self.study.variants) :]}
            )
        return self.known

    def earlier(self) -> folder.Stored:
        """What the folder holds of this study, which is nothing if it had another baseline."""
        stored, baseline = folder.read_stored(self.workdir), self.study.baseline
        folder.require_known(self.forget, stored)
        return (
            stored
            if stored and folder.require_same_baseline(stored, baseline, self.read(baseline), self.workdir)
            else {}
        )

    def register(self) -> Design:
        self.whole(self.earlier())  # The slow part, which needs no lock.
        with folder.held(self.workdir):
            design = self.whole(stored := self.earlier())
            if stored.get("format_version") == 1:
                plain = dataclasses.replace(design.study, sizes=(1.0,), match="", tune={})
                arms = design_study(plain, self.read, {variant.name for variant in plain.variants[1:]}).arms
                migrations.add_fingerprints(stored, arms, self.workdir)
            commands = stored.get("commands", {}) | {variant.folder: self.words for variant in self.study.variants}
            forgotten = sorted({*stored.get("forgotten", []), *self.forget})
            folder.write_stored(design.study, design.arms[0].inputs, commands, forgotten, self.workdir)
        return design

    def report(self) -> Report:
        """Under the lock, so that the last command to end writes the fullest report."""
        with folder.held(self.workdir):
            design = self.whole(stored := self.earlier())
            words = [stored.get("commands", {}).get(variant.folder) for variant in reversed(design.study.variants[1:])]
            commands = [*dict.fromkeys(one for one in words if one and one != self.words), self.words]
            report = text.with_text(summarise(design, self.workdir, commands))
            writers.write_files(report, self.workdir)
        return report


def _slurm_job(command: _Command, assignment: Assignment) -> None:
    assert command.known
    machine = hardware.this_machine()
    with _on_the_cpu(machine):
        run_locally(command.known, assignment, command.workdir, machine, jobs=1, waits=False)
        command.report()


def _study(request: Request, baseline: Config, workdir: epath.Path) -> Study:
    stored = folder.read_stored(workdir)
    study = make_study(request, folder.as_begun(baseline, stored), folder.origin_of(stored))
    for name in [*request.get("baseline", {}), *(name for one in study.variants for name in one.changes)]:
        is_free = not setting_named(name).stored_only or study.origin.method == 1
        require(is_free, f"{name} cannot be chosen: only stored work has another than today's.", "Leave it out.")
    return dataclasses.replace(study, overrides=overrides_of(baseline))


def estimate_study(request: Request, baseline: Config, workdir: str | None) -> dict[str, Any]:
    """Reads every file, and writes none in `workdir`."""
    machine = hardware.this_machine()
    with tempfile.TemporaryDirectory() as scratch, _on_the_cpu(machine):
        place = to_path(workdir or scratch)
        study = _study(request, baseline, place)
        command = _Command(study, place, InputReader(to_path(scratch), study.tasks, dry_run=True), [], "")
        if command.read(command.study.baseline).tokens:
            command.earlier()
        return preview(command.whole({}), Results(place, command.study.metrics), machine, request.get("jobs", 0))


def run_study(request: Request, baseline: Config, workdir: str, words: str, shard: tuple[int, int] = (0, 1)) -> Report:
    """Does what is left of a study, and writes its report."""
    place, jobs, on_slurm = to_path(workdir), request.get("jobs", 0), request.get("launcher") == "slurm"
    study = _study(request, baseline, place)
    if on_slurm:
        slurm.require_slurm(place)
    machine = hardware.this_machine()
    with _on_the_cpu(machine):
        command = _Command(study, place, InputReader(place / "cache", study.tasks), request.get("forget", []), words)
        design = command.register()
        for note in text.duplicates(
            {name: duplicate._asdict() for name, duplicate in design.duplicates.items() if duplicate.reason}
        ):
            logger.warning(note)
        own = [variant.name for variant in study.variants]
        assignment = Assignment(
            own + [design.duplicates[name].of for name in own if name in design.duplicates], study.seeds, shard
        )
        if on_slurm:
            work = functools.partial(_slurm_job, command, assignment)
            slurm.run_on_slurm(design, assignment, place, jobs, request.get("slurm", {}), work)
        else:
            run_locally(design, assignment, place, machine, jobs)
        report = command.report()
    for warning in report["warnings"]:
        logger.warning(warning)
    if len(report["packages"]) == 1 and report["packages"] != [code_record()["package"]]:
        logger.warning("These runs were made by another version of the package's code. A new --workdir trains anew.")
    return report


def require_some_result(report: Report) -> None:
    statuses = {run["status"] for row in report["variants"] for run in row["runs"]}
    require(statuses != {"crashed"}, "Every run crashed.", "The report says why. Mend that, and run this again.")


def ablate(
    config: Config | None = None,
    workdir: PathLike | None = None,
    *,
    study: PathLike | None = None,
    dry_run: bool = False,
    **keys: Any,
) -> StudyResults:
    """Runs a study in `workdir`, or goes on with it, as the `ablate` command does.

    Args:
      config: the baseline. Without one, it comes from the keys `preset` and `baseline`.
      study: a study file, which the other arguments override.
      dry_run: check the files and estimate the cost, and train nothing.
      keys: those of a study file, as in `vary={"model.norm": ["rms"]}, margin=0.02`.
    """
    require(workdir or dry_run, "The workdir is missing.", "Name a folder for the study, or give dry_run=True.")
    is_config = isinstance(config, Config | None) and not (config and "preset" in keys)
    require(is_config, "Give the baseline as a Config, or else by the name of a preset.", "Write preset=NAME.")
    given = study_file.normalised({key: value for key, value in keys.items() if value is not None}, "ablate()")
    if config:
        # The config may have come from a model that an earlier release stored.
        chosen = {name: x for name, x in overrides_of(config).items() if not setting_named(name).stored_only}
        given |= {"preset": config.preset, "baseline": chosen | given.get("baseline", {})}
    file = os.fspath(study) if study else None
    request = study_file.merged(study_file.read_study_file(file) if file else {}, given)
    load_plugins(request["plugins"])
    place = os.fspath(workdir) if workdir else None
    if dry_run or not place:
        return StudyResults(estimate_study(request, baseline_of(request), place), is_dry_run=True)
    report = run_study(request, baseline_of(request), place, study_file.as_command(file, given))
    require_some_result(report)
    return StudyResults(report)
