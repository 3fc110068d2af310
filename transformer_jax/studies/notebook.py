"""`transformer_jax.ablate`, and what it returns."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from transformer_jax.config import Config
from transformer_jax.config.fields import require
from transformer_jax.config.plugins import load_plugins
from transformer_jax.config.resolving import overrides_of
from transformer_jax.config.tree import setting_named
from transformer_jax.files import PathLike
from transformer_jax.studies import conduct, formats, preview, study_file, tables
from transformer_jax.studies.design import baseline_of
from transformer_jax.studies.report import TEMPLATES


@dataclasses.dataclass(frozen=True, repr=False)
class StudyResults:
    """Shows as a table in a notebook. `pandas.DataFrame` takes its `rows` or its `runs`.

    Attributes:
      report: what `report.json` holds, or for a dry run what `--dry_run --json` prints.
    """

    report: dict[str, Any]
    is_dry_run: bool = False

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each variant, as in `report.csv`."""
        return self.report["variants"] if self.is_dry_run else formats.records(self.report)

    @property
    def runs(self) -> list[dict[str, Any]]:
        """One for each run, as in `runs.csv`."""
        return [] if self.is_dry_run else self.report["runs"]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def _shown(self) -> tuple[tables.Table, list[str]]:
        if self.is_dry_run:
            return preview.shown(self.report)
        conclusions = [row["conclusion"] for row in self.report["variants"][1:]]
        return tables.main_table(self.report), conclusions + self.report["warnings"]

    def __repr__(self) -> str:
        table, points = self._shown()
        return "\n".join([formats.aligned(table), "", *points])

    def _repr_html_(self) -> str:
        table, points = self._shown()
        return TEMPLATES.get_template("notebook.html").render(table=table, points=points)


def from_python(
    config: Config | None, workdir: PathLike | None, study: PathLike | None, dry_run: bool, keys: dict[str, Any]
) -> StudyResults:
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
        return StudyResults(conduct.dry_run(request, baseline_of(request), place), is_dry_run=True)
    report = conduct.conduct(request, baseline_of(request), place, study_file.as_command(file, given))
    conduct.require_some_result(report)
    return StudyResults(report)
