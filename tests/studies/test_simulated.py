"""The whole procedure, tuning included, against known truth. `-m slow` repeats each with more studies and truths."""

import functools

import numpy as np
import pytest

from tests.studies.simulation import Truth, simulated
from transformer_jax.studies.analysis import tuning, verdicts
from transformer_jax.studies.analysis.significance import resamples

SIZES = (0.5, 1.0, 2.0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr(verdicts, "_resamples", functools.cache(lambda sentences: resamples(sentences, 40)))
    monkeypatch.setattr(tuning, "_DRAWS", 300)


def false_findings(studies, noise, spread=2.0, variants=3, **options):
    """The share of studies that call some variant better or worse, where all differ only in their best rate."""
    rng = np.random.default_rng(0)

    def one():
        truths = [Truth(best_rate=0.005 * 2 ** rng.uniform(-spread, spread)) for _ in range(variants)]
        return any(row["verdict"] in ("better", "worse") for row in simulated(rng, truths, noise, **options))

    return np.mean([one() for _ in range(studies)])


@pytest.mark.parametrize(
    ("studies", "noise", "spread", "seeds"),
    [(150, 0.003, 2, 3)]
    + [slow(300, *case) for case in [(0.01, 0, 3), (0.001, 2, 3), (0.01, 2, 3), (0.05, 2, 3), (0.003, 2, 10)]],
)
def test_at_most_one_study_in_twenty_has_a_false_finding(studies, noise, spread, seeds):
    share = false_findings(studies, noise, spread, seeds=seeds)
    print(f"False findings: {share:.1%}")
    assert share <= 0.05 + 2 * (0.05 * 0.95 / studies) ** 0.5


def test_without_tuning_or_its_uncertainty_false_findings_are_common(monkeypatch):
    assert false_findings(20, 0.003, tuned=False) > 0.5
    monkeypatch.setattr(tuning, "difference_variance", lambda *_: 0.0)
    assert false_findings(40, 0.001) > 0.2


def test_a_real_gain_is_found_and_a_true_tie_is_called_equivalent():
    rng, truths = np.random.default_rng(0), [Truth(), Truth(0.02, gain=0.1), Truth(0.001, gain=-0.1), Truth(0.012)]
    found = [[row["verdict"] for row in simulated(rng, truths, 0.005, margin=0.4)[1:]] for _ in range(20)]
    assert np.mean([one == ["better", "worse", "equivalent"] for one in found]) >= 0.8


def test_the_seeds_that_an_undecided_verdict_asks_for_usually_decide_it():
    rng, truths = np.random.default_rng(0), [Truth(), Truth(gain=0.012)]
    rows = [simulated(rng, truths, tuned=False)[1] for _ in range(40)]
    needed = int(np.median([row["seeds_needed"] or 1000 for row in rows if row["verdict"] == "undecided"]))
    later = [simulated(rng, truths, seeds=needed, tuned=False)[1]["verdict"] for _ in range(20)]
    assert 3 < needed < 100 and later.count("better") >= 14


@pytest.mark.parametrize(
    ("studies", "multiplier", "alpha", "noise", "sizes"),
    [
        (20, 1.5, 0.15, 0.01, SIZES),
        *(slow(100, 1.5, alpha, noise, SIZES) for alpha in (0.05, 0.15, 0.4) for noise in (0.002, 0.01)),
        slow(100, 1.0, 0.15, 0.01, SIZES),
        slow(100, 0.6, 0.15, 0.01, SIZES),
        slow(100, 3.0, 0.15, 0.005, SIZES),
        slow(100, 1.5, 0.15, 0.005, (1.0, 2.0)),
    ],
)
def test_the_multipliers_interval_covers_the_truth(studies, multiplier, alpha, noise, sizes):
    rng = np.random.default_rng(0)

    def one():
        rates = 0.005 * 2 ** rng.uniform(-2, 2, 2)
        truths = [Truth(rates[0], alpha=alpha), Truth(rates[1], multiplier=lambda size: multiplier, alpha=alpha)]
        return simulated(rng, truths, noise, sizes=sizes)[1]["compute_multiplier"]

    found = [one() for _ in range(studies)]
    covered = np.mean([x["value"] is not None and x["low"] <= multiplier <= x["high"] for x in found])
    width = np.median([x["high"] / x["low"] for x in found if x["value"]])
    print(f"Covered: {covered:.1%}, by intervals that span a factor of {width:.2f}")
    assert covered >= 0.9 and (width < 3 or alpha < 0.1)


@pytest.mark.parametrize(("trend", "exponent"), [("grows", 0.5), ("holds", 0), ("shrinks", -0.5)])
def test_the_trend_with_size_is_told_and_an_extrapolation_marked(trend, exponent):
    truths = [Truth(curvature=0.003), Truth(curvature=0.003, multiplier=lambda size: 1.1 * size**exponent)]
    row = simulated(np.random.default_rng(0), truths, 0.0005, sizes=(0.25, *SIZES))[1]
    assert row["trend"] == trend and row["compute_multiplier"]["extrapolated"] == (exponent >= 0)
