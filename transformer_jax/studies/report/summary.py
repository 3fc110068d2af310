"""From a study's plans and results to the figures of its report."""

import os
import statistics
from typing import Any

import numpy as np
from etils import epath

from transformer_jax.config.migrations import FORMAT_VERSION
from transformer_jax.evaluation.statistics import metric_named
from transformer_jax.model.parameters import count_active_parameters
from transformer_jax.studies.analysis import scaling_laws, tuning, verdicts
from transformer_jax.studies.analysis.verdicts import Outcome
from transformer_jax.studies.plan.arms import Run, plugins_of
from transformer_jax.studies.plan.planner import Plan, Result, ResultOf, plan_study
from transformer_jax.studies.plan.variants import Design, components_of
from transformer_jax.studies.run.store import Results
from transformer_jax.studies.spec import Study
from transformer_jax.training.logging.metrics import read_metrics, series

Report = dict[str, Any]
Row = dict[str, Any]


def outcome_of(study: Study, plan: Plan, result_of: ResultOf) -> Outcome:
    waiting = [plan.failure or {"status": "pending"}] * len(study.seeds)
    return Outcome(plan, [result_of(run) for run in plan.seeds] or waiting)


def _median(results: list[Result], name: str) -> float | None:
    values = [result[name] for result in results if result.get(name) is not None]
    return statistics.median(values) if values else None


def _row(study: Study, outcome: Outcome) -> Row:
    plan, done = outcome.plan, outcome.done
    arm, run = plan.arm, plan.seeds[0] if plan.seeds else Run(plan.arm, "seed", 0, tuple(plan.matched.items()))
    shown = ("status", "reason", "scores", "by_length")
    return {
        "name": arm.variant.name,
        "changes": arm.variant.changes,
        "seeds": len(done),
        "parameters": done[0]["parameters"] if done else arm.parameters,
        "active_parameters": count_active_parameters(arm.resolved.model),
        "flops": done[0].get("flops", run.flops) if done else run.flops,
        "seconds": _median(done, "seconds"),
        "tokens_per_second": _median(done, "tokens_per_second"),
        "steps": run.steps,
        "epochs": run.steps * arm.tokens_a_step / max(1, arm.inputs.tokens),
        "scaled": arm.scaled,
        "matched": plan.matched,
        "tokenizer": arm.inputs.tokenizer,
        "metrics": {},
        "runs": [
            {"seed": seed}
            | {name: result[name] for name in shown if name in result and (name != "scores" or result in done)}
            for seed, result in zip(study.seeds, outcome.results, strict=True)
        ],
    } | ({"tuned": tuning.described(plan)} if study.tune else {})


def _rows(study: Study, outcomes: list[Outcome]) -> list[Row]:
    """Of one size."""
    rows = [_row(study, outcome) for outcome in outcomes]
    for name in study.metrics:
        if name == study.primary:
            entries, found = verdicts.judged(metric_named(name), outcomes, study.margin)
        else:
            entries, found = verdicts.compared(metric_named(name), outcomes)[0], [{}] * len(rows)
        for row, entry, verdict in zip(rows, entries, found, strict=True):
            row["metrics"] |= {name: entry} if entry else {}
            row |= verdict
    return rows


def _nats(outcome: Outcome) -> np.ndarray:
    """[seeds sentences]. The references are equal, so these can be compared whatever the tokenizers."""
    return np.array([result["counts"]["perplexity"] for result in outcome.done], float)[..., 0]


def _add_multipliers(ladder: list[list[Outcome]], tables: list[list[Row]]) -> None:
    """Losses are in nats for each token of the largest baseline."""
    finished = [outcome for outcomes in ladder for outcome in outcomes if outcome.done]
    tokens = np.sum(finished[0].done[0]["counts"]["perplexity"], axis=0)[1] if finished else 1
    losses = {outcome.plan: (_nats(outcome).sum(1) / tokens).tolist() for outcome in finished}
    slope = verdicts.per_dev_loss(list(losses.values()), finished)
    noise = tuning.pooled_deviation([outcome.dev_losses for outcome in finished])

    def points(index: int) -> list[tuple[Row, scaling_laws.Point]]:
        found = []
        for outcomes, rows in zip(ladder, tables, strict=True):
            if (own := outcomes[index]).done:
                mean, variance = tuning.shortfall(own.plan, noise)
                paired = _nats(own).mean(0) - _nats(outcomes[0] if outcomes[0].done else own).mean(0)
                beside_seeds = slope**2 * (mean**2 + variance) + len(paired) * paired.var() / tokens**2
                rows[index]["loss"] = statistics.fmean(losses[own.plan])
                found.append((rows[index], scaling_laws.Point(rows[index]["flops"], losses[own.plan], beside_seeds)))
        return found

    baseline = [point for _, point in points(0)]
    for index in range(len(tables[0])):
        known = {"value": 1.0, "low": 1.0, "high": 1.0} if index == 0 else dict.fromkeys(("value", "low", "high"))
        for rows in tables:
            rows[index]["compute_multiplier"] = known | {"extrapolated": False}
        if index:
            own = points(index)
            multipliers, tables[-1][index]["trend"] = scaling_laws.multipliers(baseline, [point for _, point in own])
            for (row, _), multiplier in zip(own, multipliers, strict=False):
                row["compute_multiplier"] = multiplier


def analyse(study: Study, plans: list[Plan], result_of: ResultOf) -> list[list[Row]]:
    """A table for each size, with a row for each variant."""
    ladder = [[outcome_of(study, plan, result_of) for plan in plans if plan.arm.size == size] for size in study.sizes]
    tables = [_rows(study, outcomes) for outcomes in ladder]
    if len(tables) > 1:
        _add_multipliers(ladder, tables)
    return tables


def _versions(code: dict[str, Any]) -> str | None:
    versions = code["versions"]
    return (
        ", ".join(f"{name} {number}" for name, number in versions.items()) if isinstance(versions, dict) else versions
    )


def _run_row(study: Study, run: Run, result: Result, folder: str) -> Row:
    scores = result.get("scores", {}) if result["status"] == "done" else {}
    return {
        "variant": run.arm.variant.name,
        "size": run.arm.size,
        "role": run.role,
        "seed": run.seed,
        "status": result["status"],
        **{field: dict(run.values).get(field, run.arm.resolved.flat().get(field)) for field in study.tune},
        "steps": run.steps,
        **{name: result.get(name) for name in ("parameters", "flops", "seconds", "tokens_per_second", "dev_loss")},
        **{name: scores.get(name) for name in study.metrics},
        "folder": folder,
        "fingerprint": run.fingerprint,
        "commit": " ".join(dict.fromkeys(code["commit"] for code in result.get("code", []) if code["commit"])),
        "reason": result.get("reason", ""),
    }


def _provenance(results: list[Result]) -> dict[str, Any]:
    codes = [code for result in results for code in result["code"]]
    facts = {name: [result.get(name) for result in results] for name in ("signature", "hardware", "clock")}
    facts |= {"versions": list(map(_versions, codes)), "commit": [code["commit"] for code in codes]}
    return {name: "; ".join(sorted(set(filter(None, values)))) or None for name, values in facts.items()} | {
        "packages": sorted({code["package"] or f"commit {code['commit']}" for code in codes})
    }


def summarise(design: Design, workdir: epath.Path, commands: list[str]) -> Report:
    """The figures of `report.json`."""
    study, results = design.study, Results(workdir, design.study.metrics)
    known: dict[Run, Result] = {}  # One reading of each, while other commands may go on writing.

    def result_of(run: Run) -> Result:
        return known.get(run) or known.setdefault(run, results(run))

    plans = plan_study(study, design.arms, result_of)
    tables = analyse(study, plans, result_of)
    for row, plan in zip((row for rows in tables for row in rows), plans, strict=True):
        curves = [series(read_metrics(results.folder(run)), "dev_loss") for run in plan.seeds]
        for number, shown in enumerate(row["runs"]):
            shown["dev_loss"] = (
                list(zip(*curves[number], strict=True)) if curves and shown["status"] != "pending" else []
            )
    runs = [run for plan in plans for run in plan.runs]
    done = [result_of(run) for run in runs if result_of(run)["status"] == "done"]
    baseline = next(arm for arm in design.arms if arm.size == study.sizes[-1])
    resolved = baseline.inputs.resolved(study.config(study.variants[0]))
    return {
        "format_version": FORMAT_VERSION,
        "title": study.title,
        "primary": study.primary,
        "metrics": study.metrics,
        "titles": {name: metric_named(name).title for name in study.metrics},
        "higher_is_better": {name: metric_named(name).higher_is_better for name in study.metrics},
        "per_token": [name for name in study.metrics if metric_named(name).per_token],
        "seeds": study.seeds,
        "tune": study.tune,
        "match": study.match or None,
        "margin": study.margin,
        "split": baseline.inputs.split,
        "sentences": next((len(result["counts"]["perplexity"]) for result in done if "counts" in result), None),
        "training_length": resolved.data.max_length,
        "training_tokens": baseline.inputs.tokens,
        "joined": any(result.get("joined") for result in done),
        **_provenance(done),
        "plugins": plugins_of(components_of(design)),
        "variants": tables[-1],
        "sizes": [{"size": x, "variants": rows} for x, rows in zip(study.sizes, tables, strict=True)]
        * (len(tables) > 1),
        "same_as": {name: duplicate._asdict() for name, duplicate in design.duplicates.items()},
        "left_out": design.left_out,
        "runs": [_run_row(study, run, result_of(run), os.path.relpath(results.folder(run), workdir)) for run in runs],
        "preset": study.baseline.preset,
        "overrides": study.overrides,
        "baseline": {group: fields for group, fields in resolved.to_dict().items() if group != "parallel"},
        "commands": commands,
    }
