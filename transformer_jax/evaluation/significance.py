"""Whether two systems differ, given the luck of the seeds and the luck of the test sentences.

The variance of a difference is Welch's between seeds, plus that of a paired bootstrap over sentences (Koehn 2004).
Seeds are never resampled: three of them have far too few resamples, and would find differences that are not there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA, POWER, RESAMPLES = 0.05, 0.8, 1000


class Sample(NamedTuple):
    """One system's score for each seed, and its mean over the seeds on each resample of the sentences."""

    scores: np.ndarray
    resampled: np.ndarray
    sentences: int


class Difference(NamedTuple):
    """With fewer than two seeds on either side there is only the estimate."""

    estimate: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    standard_error: float | None = None
    degrees_of_freedom: float | None = None

    def detectable(self, comparisons: int) -> float | None:
        """The true difference that would be found with 80% power, at the strictest level of Holm's correction."""
        if self.standard_error is None:
            return None
        quantiles = stats.t.ppf([1 - ALPHA / comparisons / 2, POWER], self.degrees_of_freedom)
        return float(quantiles.sum() * self.standard_error)


def resamples(sentences: int, count: int = RESAMPLES) -> np.ndarray:
    """How often each sentence is drawn, [count sentences]. All systems get the same draws, which pairs them."""
    return np.random.default_rng(0).multinomial(sentences, np.full(sentences, 1 / sentences), count).astype(float)


def sample(counts: np.ndarray, metric: Callable[[np.ndarray], float], draws: np.ndarray) -> Sample:
    """From counts [seeds sentences kinds]."""
    resampled = [[metric(total) for total in draws @ seed] for seed in counts]
    return Sample(np.array([metric(seed.sum(0)) for seed in counts]), np.mean(resampled, axis=0), counts.shape[1])


def compare(variant: Sample, baseline: Sample) -> Difference:
    """A 95% t interval and a two-sided p-value, with Satterthwaite's (1946) degrees of freedom."""
    estimate = float(variant.scores.mean() - baseline.scores.mean())
    if min(len(variant.scores), len(baseline.scores)) < 2:
        return Difference(estimate)
    parts = [(side.scores.var(ddof=1) / len(side.scores), len(side.scores) - 1) for side in (variant, baseline)]
    parts.append((np.var(variant.resampled - baseline.resampled, ddof=1), max(1, variant.sentences - 1)))
    variance = float(sum(part for part, _ in parts))
    if variance < 1e-20:  # Every run gave the same output, as on a task that all solve.
        return Difference(estimate, estimate, estimate, float(abs(estimate) < 1e-9), 0.0, 1.0)
    freedom, error = float(variance**2 / sum(part**2 / count for part, count in parts)), variance**0.5
    margin = float(stats.t.ppf(1 - ALPHA / 2, freedom)) * error
    p_value = float(2 * stats.t.sf(abs(estimate) / error, freedom))
    return Difference(estimate, estimate - margin, estimate + margin, p_value, error, freedom)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values corrected for their number (Holm 1979).

    >>> holm([0.01, 0.04, 0.03])
    [0.03, 0.06, 0.06]
    """
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()
