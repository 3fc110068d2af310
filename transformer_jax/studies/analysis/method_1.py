"""The analysis of releases 0.1 and 0.2, with which a study that they stored goes on. No new study uses it.

It tests by Welch, counts imperfect tuning as variance, and knows no stalls.
"""

import math
from typing import Any

import numpy as np

from transformer_jax.evaluation.statistics import Metric, metric_named
from transformer_jax.studies.analysis import scaling_laws, significance, verdicts
from transformer_jax.studies.analysis.significance import ALPHA, Difference
from transformer_jax.studies.analysis.verdicts import Verdict
from transformer_jax.studies.plan.planner import Plan, Result
from transformer_jax.studies.plan.search import Search
from transformer_jax.studies.spec import Study

_DRAWS = 4000


def _shortfalls(found: Search, noise: float, rng: np.random.Generator) -> np.ndarray:
    """Draws of how much lower the dev loss is at the best value than at the chosen one."""
    losses = {value: loss + rng.normal(0, noise, _DRAWS) for value, loss in found.losses.items() if loss != math.inf}  # type: ignore[operator]
    own = losses[found.chosen]
    if not found.is_numeric:
        return own - np.min(list(losses.values()), axis=0)
    near = [value for value in found.losses if value in (found.chosen, *found.neighbours) and value in losses]
    if len(near) < 3:  # The curve goes on towards an edge or a divergence, for up to half a step.
        rise = np.max([losses[value] for value in near], axis=0) - own
        return np.maximum(rng.uniform(0, 0.5, _DRAWS) * rise, own - np.min([losses[x] for x in near], axis=0))
    places = np.log(near) if min(near) > 0 else np.array(near, float)
    parabolas = np.polynomial.polynomial.polyfit(places - places[1], np.array([losses[value] for value in near]), 2)
    between = np.linspace(places[0], places[2], 41) - places[1]
    return (own - np.polynomial.polynomial.polyval(between, parabolas).min(axis=1)).clip(0)


def _shortfall(plan: Plan, noise: float) -> tuple[float, float]:
    """The mean and the variance of the dev loss that perfect tuning would still gain, if a run's has this `noise`.

    The best value lies between two that were tried, and a lucky trial may have won. Two variants that differ only in
    their best value therefore differ a little as they are run, and seeds alone would take that for an effect.
    """
    rng = np.random.default_rng(0)
    draws = [_shortfalls(found, noise, rng) for found in plan.searches.values() if found.chosen is not None]
    total = np.sum(draws, axis=0)
    return float(np.mean(total)), float(np.var(total))


def _pooled_deviation(groups: list[list[float]]) -> float:
    """The standard deviation within groups. It is 0 if none has two values."""
    freedom = sum(len(group) - 1 for group in groups if group)
    return math.sqrt(sum(len(group) * np.var(group) for group in groups if group) / freedom) if freedom else 0.0


def _done(plan: Plan) -> list[Result]:
    return [result for result in plan.seed_results if result["status"] == "done"]


def _diverged(study: Study, plan: Plan) -> int:
    results = [plan.failure] * len(study.seeds) if plan.failure else plan.seed_results
    return sum(result["status"] == "diverged" for result in results)


def _noise(plans: list[Plan]) -> float:
    return _pooled_deviation([[x["dev_loss"] for x in _done(plan) if x.get("dev_loss") is not None] for plan in plans])


def _per_dev_loss(scores: list[list[float]], plans: list[Plan]) -> float:
    """How far a score moves with the dev loss, by how far each moves from seed to seed."""
    return _pooled_deviation(scores) / noise if (noise := _noise(plans)) else 0.0


def differences(metric: Metric, plans: list[Plan]) -> list[Difference | None]:
    """For each variant."""
    baseline, samples = plans[0], {plan: verdicts.sample(metric, _done(plan)) for plan in plans if _done(plan)}
    slope = _per_dev_loss([sample.scores.tolist() for sample in samples.values()], plans)

    def difference(plan: Plan) -> Difference | None:
        if not (plan in samples and baseline in samples and verdicts.can_compare(metric, plan, baseline)):
            return None
        own, theirs = (_shortfall(one, _noise([plan, baseline])) for one in (plan, baseline))
        tuning = slope**2 * ((own[0] - theirs[0]) ** 2 + own[1] + theirs[1])
        return significance.compare(samples[plan], samples[baseline], more_variance=tuning)

    return [difference(plan) for plan in plans[1:]]


def judge(study: Study, plans: list[Plan]) -> list[Verdict]:
    (baseline, *variants), metric = plans, metric_named(study.primary)
    found = dict(zip(variants, differences(metric, plans), strict=True))
    tested = {plan: one for plan, one in found.items() if one and one.standard_error is not None}
    judged = dict(zip(tested, verdicts.decide(study, list(tested.values())), strict=True))

    def verdict(plan: Plan) -> Verdict:
        one = judged.get(plan) or Verdict("undecided", "seeds", found[plan], seeds_needed=3 if found[plan] else None)
        if verdicts.has_crashed(plan):
            return one._replace(word="crashed", limit="")
        if plan.is_pending or baseline.is_pending:
            return one._replace(word="undecided", limit="pending")
        own, theirs = _diverged(study, plan), _diverged(study, baseline)
        if 1 < len(study.seeds) == own == len(_done(baseline)):
            return one._replace(word="worse", limit="")
        # The seeds that did not diverge flatter their side, so they cannot speak in its favour.
        if (own and one.word != "worse") or (theirs and one.word != "better") or not one.difference:
            return one._replace(word="undecided", limit="failed runs")
        if one.word != "undecided" or plan not in tested:
            return one
        needed = one.difference.seeds_needed(min(map(len, map(_done, (plan, baseline)))), one.alpha, study.margin)
        return one._replace(limit="seeds" if needed else "tuning" if study.tune else "test set", seeds_needed=needed)

    return [verdict(plan) for plan in variants]


def multipliers(ladder: list[list[Plan]]) -> scaling_laws.Ladder:
    done = {plan: _done(plan) for plans in ladder for plan in plans if _done(plan)}
    points = scaling_laws.points_of(ladder, done)
    slope, noise = _per_dev_loss([point.losses for point in points.values()], list(done)), _noise(list(done))
    for plan, point in points.items():
        mean, variance = _shortfall(plan, noise)
        points[plan] = point._replace(variance=point.variance + slope**2 * (mean**2 + variance))
    baseline, *variants = ([plan for plan in sizes if plan in points] for sizes in zip(*ladder, strict=True))
    curve, found = [points[plan] for plan in baseline], scaling_laws.Ladder(points, {}, {}, None)
    for own in filter(None, variants):
        draws = scaling_laws.log_multipliers(curve, [points[plan] for plan in own])
        has_noise = any(len(done[plan]) > 1 for plan in baseline + own)
        for plan, drawn in zip(own, draws, strict=False):
            low, value, high = np.exp(np.quantile(drawn, [0.025, 0.5, 0.975])).tolist()
            interval: dict[str, Any] = {"low": low, "high": high} if has_noise else {"low": None, "high": None}
            is_beyond = not min(x.loss for x in curve) <= points[plan].loss <= max(x.loss for x in curve)
            found.multipliers[plan] = {"value": value, **interval, "extrapolated": is_beyond}
        if has_noise and len(draws) > 1:
            found.trends[own[0].arm.variant.name] = scaling_laws.trend(draws, ALPHA)
    return found
