"""Compute multipliers: the FLOPs that the baseline would need to reach a variant's loss, over the variant's FLOPs.

The baseline's loss is fitted as E + A * FLOPs^-alpha. A few sizes hardly fix alpha, so each value of it is weighted by
its likelihood, and the interval is over all of them and over the noise of the runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

LIMIT = 1000.0  # No multiplier is stated beyond this, or below its inverse.
HOLDS_WITHIN = 1.25  # A gain holds if its multiplier changes by less than this factor over the ladder.
_ALPHAS, _DRAWS = np.linspace(0.01, 0.8, 40), 4000


class Point(NamedTuple):
    """An arm's loss for each seed. `variance` is what its mean has beside the seeds': from tuning and the test set."""

    flops: float
    losses: Sequence[float]
    variance: float = 0.0


class _Curves(NamedTuple):
    """Draws of loss = level - slope * (1 - exp(-alpha * x)) / alpha, where x is the log of FLOPs over `flops`."""

    flops: float
    alpha: np.ndarray
    level: np.ndarray
    slope: np.ndarray

    def log_multipliers(self, flops: float, losses: np.ndarray) -> np.ndarray:
        left = 1 - self.alpha * (self.level - losses) / self.slope
        needed = -np.log(left.clip(1e-300)) / self.alpha + np.log(self.flops / flops)
        # A curve that does not fall could mean any multiplier.
        needed = np.where(self.slope > 0, needed, np.inf * (-1) ** np.arange(len(needed)))
        return needed.clip(-np.log(LIMIT), np.log(LIMIT))


def _fit(points: list[Point], variances: np.ndarray, rng: np.random.Generator) -> _Curves:
    """`variances` [draws points] are those of the points' means."""
    flops = max(point.flops for point in points)
    x, y = np.log([point.flops / flops for point in points]), np.array([np.mean(point.losses) for point in points])
    fall = (np.expm1(-_ALPHAS[:, None] * x) / _ALPHAS[:, None])[None]  # [1 alphas points]
    weights = 1 / variances[:, None]

    def mean(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)

    centred = fall - mean(fall)
    spread = (weights * centred**2).sum(-1)
    slope = (weights * centred * y).sum(-1) / spread
    misfit = (weights * (y - mean(y) - slope[..., None] * centred) ** 2).sum(-1)
    # Points that no such curve passes through are less sure than their seeds say.
    looser = np.maximum(1, misfit.min(1) / max(1, len(points) - 2))
    which = (np.arange(_DRAWS), np.argmax(rng.gumbel(size=misfit.shape) - misfit / looser[:, None] / 2, axis=1))
    drawn = slope[which] + rng.normal(size=_DRAWS) * np.sqrt(looser / spread[which])
    middle = mean(y)[:, 0, 0] + rng.normal(size=_DRAWS) * np.sqrt(looser / weights.sum(-1)[:, 0])
    return _Curves(flops, _ALPHAS[which[1]], middle - drawn * mean(fall)[..., 0][which], drawn)


def _trend(change: np.ndarray, has_interval: bool) -> str:
    low, high = np.quantile(change, [0.025, 0.975])
    if has_interval and max(-low, high) < np.log(HOLDS_WITHIN):
        return "holds"
    return "undecided" if not has_interval or low <= 0 <= high else "grows" if low > 0 else "shrinks"


def multipliers(baseline: list[Point], variant: list[Point]) -> tuple[list[dict[str, Any]], str]:
    """The multiplier at each of the variant's sizes, and whether it `grows`, `holds`, `shrinks` or is `undecided`.

    There are none if the baseline has no two sizes, or does not get better with size.
    """
    means = [float(np.mean(point.losses)) for point in baseline]
    if len(baseline) < 2 or not variant or means[-1] >= means[0]:
        return [], "undecided"
    rng, points = np.random.default_rng(0), baseline + variant
    freedom = sum(len(point.losses) - 1 for point in points)
    squares = sum(len(point.losses) * np.var(point.losses) for point in points)
    noise = squares / rng.chisquare(max(1, freedom), (_DRAWS, 1)) + (1e-6 * means[0]) ** 2
    variances = noise / [len(point.losses) for point in points] + [point.variance for point in points]
    curves, found, draws = _fit(baseline, variances[:, : len(baseline)], rng), [], []
    for point, variance in zip(variant, variances.T[len(baseline) :], strict=True):
        loss = float(np.mean(point.losses))
        draws.append(curves.log_multipliers(point.flops, rng.normal(loss, np.sqrt(variance))))
        low, value, high = np.exp(np.quantile(draws[-1], [0.025, 0.5, 0.975])).tolist()
        interval = {"low": low, "high": high} if freedom else {"low": None, "high": None}
        found.append({"value": value, **interval, "extrapolated": not min(means) <= loss <= max(means)})
    # A draw at the limit says nothing of a change, so it counts against every trend.
    unknown = np.maximum(abs(draws[0]), abs(draws[-1])) >= np.log(LIMIT)
    change = draws[-1] - draws[0]
    change = np.where(unknown & (change == 0), np.log(LIMIT) * (-1) ** np.arange(_DRAWS), change)
    return found, _trend(change, freedom > 0 and len(variant) > 1)
