"""What a variant's trials say: the value chosen, how much it matters, and how far from the best it may still be."""

import math
import statistics
from typing import Any

import numpy as np

from transformer_jax.config.tree import setting_named
from transformer_jax.studies.plan.planner import Plan, Search

_DRAWS = 4000


def _is_numeric(found: Search) -> bool:
    return all(type(value) in (int, float) for value in found.losses)


def _at_edge(field: str, found: Search) -> bool:
    """Whether a better value may lie beyond those that were tried."""
    if found.chosen is None or not _is_numeric(found):
        return False
    setting = setting_named(field)
    return found.chosen in (min(found.losses), max(found.losses)) and found.chosen not in (setting.low, setting.high)


def _sensitivity(found: Search, is_list: bool, untrained: float) -> float | None:
    """The mean dev loss less the best (Wortsman et al. 2023), over a list or else over the best and its neighbours."""
    if found.chosen is None:
        return None
    values = list(found.losses)
    place = values.index(found.chosen)
    losses = [
        min(found.losses[x] or 0, untrained) for x in (values if is_list else values[max(0, place - 1) : place + 2])
    ]
    return statistics.fmean(losses) - min(losses)


def described(plan: Plan) -> dict[str, Any]:
    """For each tuned field, as `report.json` has it. A trial that diverged has no dev loss."""
    untrained = math.log(plan.arm.resolved.model.vocab_size)
    return {
        field: {
            "chosen": found.chosen,
            "at_edge": _at_edge(field, found),
            "sensitivity": _sensitivity(found, plan.arm.grids[field].start is None, untrained),
            "trials": [
                {"value": value, "dev_loss": None if loss == math.inf else loss, "diverged": loss == math.inf}
                for value, loss in found.losses.items()
                if loss is not None
            ],
        }
        for field, found in plan.searches.items()
    }


def _shortfalls(found: Search, noise: float, rng: np.random.Generator) -> np.ndarray:
    """Draws of how much lower the dev loss is at the best value than at the chosen one."""
    losses = {value: loss + rng.normal(0, noise, _DRAWS) for value, loss in found.losses.items() if loss != math.inf}  # type: ignore[operator]
    own = losses[found.chosen]
    if not _is_numeric(found):
        return own - np.min(list(losses.values()), axis=0)
    values = list(found.losses)
    place = values.index(found.chosen)
    near = [value for value in values[max(0, place - 1) : place + 2] if value in losses]
    if len(near) < 3:  # The curve goes on towards an edge or a divergence, for up to half a step.
        rise = np.max([losses[value] for value in near], axis=0) - own
        return np.maximum(rng.uniform(0, 0.5, _DRAWS) * rise, own - np.min([losses[x] for x in near], axis=0))
    places = np.log(near) if min(near) > 0 else np.array(near, float)
    parabolas = np.polynomial.polynomial.polyfit(places - places[1], np.array([losses[value] for value in near]), 2)
    between = np.linspace(places[0], places[2], 41) - places[1]
    return (own - np.polynomial.polynomial.polyval(between, parabolas).min(axis=1)).clip(0)


def shortfall(plan: Plan, noise: float) -> tuple[float, float]:
    """The mean and the variance of the dev loss that perfect tuning would still gain, if a run's has this `noise`.

    The best value lies between two that were tried, and a lucky trial may have won. Two variants that differ only in
    their best value therefore differ a little as they are run, and seeds alone would take that for an effect.
    """
    rng = np.random.default_rng(0)
    draws = [_shortfalls(found, noise, rng) for found in plan.searches.values() if found.chosen is not None]
    total = np.sum(draws, axis=0)
    return float(np.mean(total)), float(np.var(total))


def pooled_deviation(groups: list[list[float]]) -> float:
    """The standard deviation within groups. It is 0 if none has two values."""
    freedom = sum(len(group) - 1 for group in groups if group)
    return math.sqrt(sum(len(group) * np.var(group) for group in groups if group) / freedom) if freedom else 0.0


def difference_variance(variant: Plan, baseline: Plan, noise: float) -> float:
    """In dev loss. What both sides fall short by cancels."""
    (first, first_variance), (second, second_variance) = shortfall(variant, noise), shortfall(baseline, noise)
    return (first - second) ** 2 + first_variance + second_variance
