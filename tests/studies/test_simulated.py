"""The whole procedure, tuning included, against known truth. `-s` shows the figures."""

import numpy as np
import pytest

from tests.studies.simulation import WORLDS, Truth, arms_of, planned, simulate, smooth_results, study_of
from transformer_jax.studies.analysis import scaling_laws, significance, tuning, verdicts
from transformer_jax.studies.plan.planner import by_size

SIZES = (0.5, 1.0, 2.0)
LEAST_DECIDED = {"atlas": 0.70, "table3": 0.52, "quiet": 0.72}


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr(significance, "RESAMPLES", 100)


def outcomes(name, studies, **options):
    """The shares of studies with a false verdict, and of variants that are decided and covered. And runs an arm."""
    world, rng = WORLDS[name], np.random.default_rng(0)
    false, decided, covered, runs = [], [], [], []
    for _ in range(studies):
        study, plans, truths = simulate(world, rng, **options)
        found = list(zip(verdicts.judge(study, plans), truths, strict=True))
        is_wrong = {
            "better": lambda x: x <= 0,
            "worse": lambda x: x >= 0,
            "equivalent": lambda x: abs(x) >= world.margin,
        }
        false.append(any(is_wrong[one.word](truth) for one, truth in found if one.word in is_wrong))
        decided += [one.word in is_wrong for one, _ in found]
        intervals = [(one.difference.interval(), x) for one, x in found if one.difference]
        covered += [low <= truth <= high for (low, high), truth in intervals if low is not None]
        runs += [len(plan.results) for plan in plans]
    means = [np.mean(one) for one in (false, decided, covered, runs)]
    print("{}: {:.1%} false, {:.1%} decided, {:.1%} covered, {:.1f} runs an arm".format(name, *means))
    return means


@pytest.mark.slow
@pytest.mark.parametrize("name", WORLDS)
def test_in_every_world_false_findings_are_rare_and_intervals_cover_the_truth(name):
    false, decided, covered, runs = outcomes(name, 400)
    assert false <= 0.07 and covered >= 0.95  # The aim is 5%, which 400 studies measure to within 2%.
    assert name not in LEAST_DECIDED or (decided >= LEAST_DECIDED[name] and runs <= 12.5)


@pytest.mark.slow
def test_a_metric_that_the_trials_were_not_scored_with_is_as_safe():
    assert outcomes("table3-null", 200, scores_trials=False)[0] <= 0.07


def test_beside_a_cliff_it_is_the_allowance_that_makes_intervals_cover_the_truth(monkeypatch):
    assert outcomes("quiet-null", 10)[2] > 0.95
    monkeypatch.setattr(tuning, "allowance", lambda *_: 0.0)
    assert outcomes("quiet-null", 10)[2] < 0.9


def ladder(truths, noise, key=0, sizes=SIZES):
    """Each variant's multiplier at each size, and the whole finding."""
    arms = arms_of(len(truths), sizes)
    plans = by_size(planned(study_of(arms, 4, "perplexity"), arms, smooth_results(truths, noise, key)))
    found = scaling_laws.multipliers(plans)
    return [[found.multipliers.get(plan) for plan in own] for own in list(zip(*plans, strict=True))[1:]], found


@pytest.mark.parametrize(
    ("studies", "multiplier", "alpha", "noise", "stalls"),
    [
        (5, 1.5, 0.15, 0.01, ()),
        *(
            pytest.param(60, *case, marks=pytest.mark.slow)
            for case in [
                *((1.5, alpha, noise, ()) for alpha in (0.05, 0.4) for noise in (0.002, 0.01)),
                *((multiplier, 0.15, 0.005, ()) for multiplier in (0.6, 1.0, 3.0)),
                (1.5, 0.15, 0.005, (0.5,)),
            ]
        ),
    ],
)
def test_multipliers_cover_the_truth_and_a_steady_one_shows_no_trend(studies, multiplier, alpha, noise, stalls):
    covered, trends = [], []
    for key in range(studies):
        rates = 0.005 * 2 ** np.random.default_rng(key).uniform(-2, 2, 2)
        variant = Truth(rates[1], multiplier=lambda size: multiplier, alpha=alpha)
        (found,), whole = ladder([Truth(rates[0], alpha=alpha, stalls=stalls), variant], noise, key)
        covered += [(x["low"] or 0) <= multiplier <= (x["high"] or np.inf) for x in found if x]
        trends.append(whole.trends.get("1") in ("grows", "shrinks"))
    print(f"Covered: {np.mean(covered):.1%}. False trends: {np.mean(trends):.1%}")
    assert len(covered) == studies * (3 - len(stalls)) and np.mean(covered) >= 0.92 and np.mean(trends) <= 0.07


@pytest.mark.parametrize(("trend", "exponent"), [("grows", 0.5), ("holds", 0), ("shrinks", -0.5)])
def test_the_trend_with_size_is_told_from_three_sizes_that_learned(trend, exponent):
    variant = Truth(curvature=0.003, multiplier=lambda size: 1.1 * size**exponent)
    assert ladder([Truth(curvature=0.003), variant], 0.0005, sizes=(0.25, *SIZES))[1].trends == {"1": trend}
    (found,), whole = ladder([Truth(curvature=0.003, stalls=(0.5,)), variant], 0.0005)
    assert not whole.trends and [bool(one) for one in found] == [False, True, True]


def test_a_multiplier_can_be_read_off_the_stated_fit_and_beyond_the_ladder_is_only_a_bound():
    (better, worse), whole = ladder([Truth(), *(Truth(multiplier=lambda _, x=x: x) for x in (2, 0.5))], 0.001)
    floor, scale, alpha = whole.fit
    point = next(x for plan, x in whole.points.items() if (plan.arm.variant.name, plan.arm.size) == ("1", 1))
    assert better[1]["value"] == pytest.approx((scale / (point.loss - floor)) ** (1 / alpha) / point.flops)
    assert better[1]["value"] == pytest.approx(2, rel=0.1)
    assert (better[2]["bound"], better[2]["high"]) == ("lower", None) and 1.3 < better[2]["value"] <= 2
    assert (worse[0]["bound"], worse[0]["low"]) == ("upper", None) and 0.5 <= worse[0]["value"] < 0.8
