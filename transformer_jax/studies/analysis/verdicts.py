"""Compares each variant with the baseline at one size, and says what may be concluded."""

import functools
from typing import Any, NamedTuple

import numpy as np

from transformer_jax.evaluation.statistics import Metric
from transformer_jax.studies.analysis import significance, tuning
from transformer_jax.studies.analysis.significance import ALPHA, Difference
from transformer_jax.studies.plan.planner import Plan, Result

_resamples = functools.lru_cache(2)(significance.resamples)


class Outcome(NamedTuple):
    """An arm's plan, and the result of each of its seeds."""

    plan: Plan
    results: list[Result]

    @property
    def done(self) -> list[Result]:
        return [result for result in self.results if result["status"] == "done"]

    @property
    def dev_losses(self) -> list[float]:
        return [result["dev_loss"] for result in self.done if result.get("dev_loss") is not None]

    def count(self, status: str) -> int:
        return sum(result["status"] == status for result in self.results)


def per_dev_loss(scores: list[list[float]], outcomes: list[Outcome]) -> float:
    """How far a score moves with the dev loss, by how far each moves from seed to seed. That is an upper estimate."""
    deviation = tuning.pooled_deviation([outcome.dev_losses for outcome in outcomes])
    return tuning.pooled_deviation(scores) / deviation if deviation else 0.0


def compared(metric: Metric, outcomes: list[Outcome]) -> tuple[list[dict[str, Any]], dict[int, Difference]]:
    """For each arm its entry in `report.json`, which is empty if no seed is done, and by index its difference."""
    samples = {}
    for index, outcome in enumerate(outcomes):
        if outcome.done:
            counts = np.array([result["counts"][metric.name] for result in outcome.done], float)
            samples[index] = significance.sample(counts, metric, _resamples(counts.shape[1]))
    slope = per_dev_loss([sample.scores.tolist() for sample in samples.values()], outcomes)
    entries: list[dict[str, Any]] = [{} for _ in outcomes]
    differences, baseline = {}, outcomes[0]
    for index, sample in samples.items():
        deviation = float(sample.scores.std(ddof=1)) if len(sample.scores) > 1 else None
        entries[index] = {"mean": float(sample.scores.mean()), "std": deviation}
        own = outcomes[index]
        if not (index and 0 in samples) or (
            metric.per_token and own.done[0]["tokenizer"] != baseline.done[0]["tokenizer"]
        ):
            continue
        noise = tuning.pooled_deviation([own.dev_losses, baseline.dev_losses])
        untuned = slope**2 * tuning.difference_variance(own.plan, baseline.plan, noise)
        found = differences[index] = significance.compare(sample, samples[0], untuned)
        entries[index] |= {"difference": found.estimate, "low": found.low, "high": found.high, "p_value": found.p_value}
    return entries, differences


def judged(
    metric: Metric, outcomes: list[Outcome], margin: float | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """For the primary metric: each arm's entry with Holm's correction, and its verdict."""
    entries, differences = compared(metric, outcomes)
    tested = {index: found for index, found in differences.items() if found.p_value is not None}
    corrected = significance.holm([found.p_value or 0 for found in tested.values()])
    outside = significance.holm([found.p_outside(margin) if margin else 1 for found in tested.values()])
    verdicts: list[dict[str, Any]] = [{"verdict": "undecided", "seeds_needed": None} for _ in outcomes]
    verdicts[0]["verdict"] = "equivalent"  # To itself.
    for (index, found), p_value, p_outside in zip(tested.items(), corrected, outside, strict=True):
        entries[index] |= {
            "p_holm": p_value,
            "significant": p_value < ALPHA,
            "detectable": found.detectable(len(tested)),
        }
        own, baseline = outcomes[index], outcomes[0]
        verdict = "better" if (found.estimate > 0) == metric.higher_is_better else "worse"
        verdict = "equivalent" if p_outside < ALPHA else verdict if p_value < ALPHA else "undecided"
        # The seeds that did not diverge flatter their side, so they cannot speak in its favour.
        if (own.count("diverged") and verdict != "worse") or (baseline.count("diverged") and verdict != "better"):
            continue
        seeds = min(len(own.done), len(baseline.done))
        needed = found.seeds_needed(seeds, len(tested), margin) if verdict == "undecided" else None
        verdicts[index] = {"verdict": verdict, "seeds_needed": needed}
    for index, outcome in enumerate(outcomes[1:], 1):
        if index in differences and index not in tested:
            verdicts[index]["seeds_needed"] = 3
        if 1 < len(outcome.results) == outcome.count("diverged") == len(outcomes[0].done):
            verdicts[index]["verdict"] = "worse"
    return entries, verdicts
