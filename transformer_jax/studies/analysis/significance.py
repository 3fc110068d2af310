"""Whether two systems differ, given the luck of the seeds and the luck of the test sentences.

The variance of a difference is Welch's between seeds, plus that of a paired bootstrap over sentences (Koehn 2004).
Seeds are never resampled: three of them have far too few resamples, and would find differences that are not there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA, POWER, RESAMPLES, MOST_SEEDS = 0.05, 0.8, 1000, 1000


class Sample(NamedTuple):
    """One system's score for each seed, and its mean over the seeds on each resample of the sentences.

    `by_run` is the variance over resamples that is particular to one run, which more seeds average away.
    """

    scores: np.ndarray
    resampled: np.ndarray
    sentences: int
    by_run: float = 0.0


class Difference(NamedTuple):
    """With fewer than two seeds on either side there is only the estimate.

    With n seeds on each side, the variance would be `per_seed / n + floor`.
    """

    estimate: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    standard_error: float | None = None
    degrees_of_freedom: float | None = None
    per_seed: float = 0.0
    floor: float = 0.0

    def detectable(self, comparisons: int) -> float | None:
        """The true difference that would be found with 80% power, at the strictest level of Holm's correction."""
        if self.standard_error is None:
            return None
        quantiles = stats.t.ppf([1 - ALPHA / comparisons / 2, POWER], self.degrees_of_freedom)
        return float(quantiles.sum() * self.standard_error)

    def p_outside(self, margin: float) -> float:
        """Twice the p-value of two one-sided tests (Schuirmann 1987), so under 0.05 if the interval is within."""
        room = margin - abs(self.estimate)
        if not self.standard_error:
            return float(room <= 0 or self.standard_error is None)
        return min(1.0, float(2 * stats.t.sf(room / self.standard_error, self.degrees_of_freedom)))

    def seeds_needed(self, now: int, comparisons: int, margin: float | None) -> int | None:
        """The seeds that would give a verdict with 80% power if the estimate is the truth, if `MOST_SEEDS` can."""
        seeds = np.arange(now + 1, MOST_SEEDS + 1)
        quantiles = stats.t.ppf(1 - ALPHA / comparisons / 2, 2 * seeds - 2) + stats.t.ppf(POWER, 2 * seeds - 2)
        distance = max(abs(self.estimate), (margin or 0) - abs(self.estimate))
        enough = seeds[quantiles * np.sqrt(self.per_seed / seeds + self.floor) <= distance]
        return int(enough[0]) if len(enough) else None


def resamples(sentences: int, count: int = RESAMPLES) -> np.ndarray:
    """How often each sentence is drawn, [count sentences]. All systems get the same draws, which pairs them."""
    return np.random.default_rng(0).multinomial(sentences, np.full(sentences, 1 / sentences), count).astype(float)


def sample(counts: np.ndarray, metric: Callable[[np.ndarray], float], draws: np.ndarray) -> Sample:
    """From counts [seeds sentences kinds]."""
    scores = np.array([metric(seed.sum(0)) for seed in counts])
    resampled = np.array([[metric(total) for total in draws @ seed] for seed in counts])
    by_run = (resampled - scores[:, None]).var(axis=0, ddof=1).mean() if len(counts) > 1 else 0.0
    return Sample(scores, resampled.mean(axis=0), counts.shape[1], float(by_run))


def compare(variant: Sample, baseline: Sample, tuning: float = 0.0) -> Difference:
    """A 95% t interval and a two-sided p-value, with Satterthwaite's (1946) degrees of freedom.

    `tuning` is the variance that comes from not knowing either side's best settings exactly.
    """
    sides, estimate = (variant, baseline), float(variant.scores.mean() - baseline.scores.mean())
    if min(len(side.scores) for side in sides) < 2:
        return Difference(estimate)
    parts = [(side.scores.var(ddof=1) / len(side.scores), len(side.scores) - 1) for side in sides]
    sentences = float(np.var(variant.resampled - baseline.resampled, ddof=1))
    # The tuning variance is scaled by the spread of the same seeds, so it brings no degrees of freedom of its own.
    parts = [(part + tuning / 2, count) for part, count in parts] + [(sentences, max(1, variant.sentences - 1))]
    variance = float(sum(part for part, _ in parts))
    if variance < 1e-20:  # Every run gave the same output, as on a task that all solve.
        return Difference(estimate, estimate, estimate, float(abs(estimate) < 1e-9), 0.0, 1.0)
    freedom, error = float(variance**2 / sum(part**2 / count for part, count in parts)), variance**0.5
    margin = float(stats.t.ppf(1 - ALPHA / 2, freedom)) * error
    p_value = float(2 * stats.t.sf(abs(estimate) / error, freedom))
    per_seed = float(sum(side.scores.var(ddof=1) + side.by_run for side in sides))
    floor = tuning + max(0.0, sentences - sum(side.by_run / len(side.scores) for side in sides))
    return Difference(estimate, estimate - margin, estimate + margin, p_value, error, freedom, per_seed, floor)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values corrected for their number (Holm 1979).

    >>> holm([0.01, 0.04, 0.03])
    [0.03, 0.06, 0.06]
    """
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()
