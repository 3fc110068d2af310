"""What a study would run and what that would cost, with nothing trained."""

import time
from typing import Any

import numpy as np

from transformer_jax.parallel.chips import chip_of
from transformer_jax.progress import duration
from transformer_jax.studies.plan.arms import Run
from transformer_jax.studies.plan.planner import Plan, ResultOf, plan_study
from transformer_jax.studies.plan.variants import Design
from transformer_jax.studies.report import formatting, text
from transformer_jax.studies.run import hardware
from transformer_jax.studies.run.local import default_jobs
from transformer_jax.studies.spec import label

_SHARE_OF_PEAK, _COMPILING_SECONDS = 0.35, 30


def _flops_a_second(machine: hardware.Machine) -> float | None:
    """Of one core, by a matrix product, or of one chip that is known."""
    if machine.chips:
        return chip.flops if (chip := chip_of(machine.kind)) else None
    matrix, began, products = np.ones((512, 512), np.float32), time.process_time(), 0
    while time.process_time() < began + 0.2:
        products += (matrix @ matrix).size
    return 2 * 512 * products / (time.process_time() - began)


def _row(plan: Plan) -> dict[str, Any]:
    arm, run = plan.arm, Run(plan.arm, "seed", 0, tuple(plan.matched.items()))
    return {
        "name": arm.variant.name,
        "changes": arm.variant.changes,
        "size": arm.size,
        "parameters": arm.parameters,
        "flops_per_token": arm.flops_per_token,
        "flops": run.flops,
        "steps": run.steps,
        "epochs": run.steps * arm.tokens_a_step / arm.inputs.tokens if arm.inputs.tokens else None,
        "scaled": arm.scaled,
        "matched": plan.matched,
    }


def preview(design: Design, result_of: ResultOf, machine: hardware.Machine, jobs: int) -> dict[str, Any]:
    study = design.study
    plans = plan_study(study, design.arms, result_of)
    rows = [_row(plan) for plan in plans]
    left = [(plan, [run for run in plan.runs if result_of(run)["status"] in ("pending", "crashed")]) for plan in plans]
    flops = sum(
        sum(run.flops for run in runs) + plan.unplanned * row["flops"]
        for (plan, runs), row in zip(left, rows, strict=True)
    )
    compiling = _COMPILING_SECONDS * len({plan.arm.resolved.model for plan, runs in left if runs or plan.unplanned})
    units, rate = machine.chips or len(machine.cores), _flops_a_second(machine)
    jobs = jobs or default_jobs(design, machine)
    largest = [row for row in rows if row["size"] == study.sizes[-1]]
    return {
        "variants": largest,
        "sizes": [
            {"size": x, "variants": [row for row in rows if row["size"] == x]}
            for x in study.sizes
            if len(study.sizes) > 1
        ],
        "same_as": {name: duplicate.of for name, duplicate in design.duplicates.items()},
        "seeds": study.seeds,
        "runs": sum(len(plan.runs) + plan.unplanned for plan in plans),
        "runs_left": sum(len(runs) + plan.unplanned for plan, runs in left),
        "flops": flops,
        "jobs": jobs,
        "seconds": rate and flops / (_SHARE_OF_PEAK * rate * units) + compiling / min(jobs, units),
        "notes": [
            *text.duplicates({name: duplicate._asdict() for name, duplicate in design.duplicates.items()}),
            *text.unequal_budgets(largest),
            *text.repeated_data(rows),
            *["A search takes 3 trials or more, and is counted as 4."] * any(not x for x in study.tune.values()),
            *["Steps will be adjusted once each variant's speed is measured."] * (study.match == "time"),
        ],
    }


def shown(plan: dict[str, Any]) -> tuple[list[list[str]], list[str]]:
    """Its table, and the sentences below that."""
    table = [["Variant", "Parameters", "FLOPs a token", "Steps", "FLOPs a run", "Changes"]]
    for row in [row for one in plan["sizes"] for row in one["variants"]] or plan["variants"]:
        costs = (
            f"{row['parameters']:,}",
            formatting.flops(row["flops_per_token"]),
            f"{row['steps']:,}",
            formatting.flops(row["flops"]),
        )
        name = row["name"] + f", size {row['size']:g}" * bool(plan["sizes"])
        table.append([name, *costs, label(row["changes"] | row["scaled"] | row["matched"])])
    left = f", of which {plan['runs_left']} are left" * (plan["runs_left"] != plan["runs"])
    jobs = formatting.counted(plan["jobs"], "job")
    hours = f", or very roughly {duration(plan['seconds'])} here with {jobs}" if plan["seconds"] else ""
    total = f"{plan['runs']} runs{left}, with the seeds {plan['seeds']}."
    total += f" That is {formatting.flops(plan['flops'])} FLOPs{hours}."
    return table, [*plan["notes"], total]


def as_text(plan: dict[str, Any]) -> str:
    table, sentences = shown(plan)
    return "\n".join([formatting.aligned(table, left=(0, 5)), *sentences])
