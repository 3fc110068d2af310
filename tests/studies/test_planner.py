import dataclasses
import math

import pytest

from tests.studies.simulation import CONFIG, RATE, SEARCH, arms_of
from transformer_jax.studies.analysis import tuning
from transformer_jax.studies.plan.arms import Grid
from transformer_jax.studies.plan.planner import plan_study, search
from transformer_jax.studies.run.local import Assignment
from transformer_jax.studies.spec import Study


def bowl(best):
    return lambda rate: math.log2(rate / best) ** 2


def study_of(arms, **options):
    variants = list({arm.variant.name: arm.variant for arm in arms}.values())
    return Study(CONFIG, variants, [0, 1], "perplexity", ("perplexity",), **options)


def done(loss_at):
    return lambda run: {"status": "done", "dev_loss": loss_at(run.arm, dict(run.values)[RATE])}


@pytest.mark.parametrize(
    ("loss_at", "chosen", "trials"),
    [
        (bowl(0.005), 0.005, 3),
        (bowl(0.04), 0.04, 6),
        (bowl(0.00125), 0.00125, 5),
        (bowl(1e9), 0.32, 8),
        (lambda rate: 1.0, 0.005, 3),
        (lambda rate: math.inf if rate > 0.001 else -rate, 0.000625, 6),
        (lambda rate: math.inf, None, 8),
    ],
)
def test_a_search_widens_until_the_best_lies_inside_or_the_limit_is_met(loss_at, chosen, trials):
    found = search(SEARCH, loss_at)
    assert (found.chosen, len(found.losses)) == (chosen, trials)


def test_seeds_wait_for_the_trials_and_never_share_their_seed():
    arms = arms_of(2, (1.0,), True)
    study = study_of(arms)
    assert [[run.role for run in plan.runs] for plan in plan_study(study, arms, lambda run: {"status": "pending"})] == [
        ["trial"] * 3
    ] * 2
    plans = plan_study(study, arms, done(lambda arm, rate: bowl(0.005 if arm is arms[0] else 1e9)(rate)))
    assert [[dict(run.values)[RATE] for run in plan.seeds] for plan in plans] == [[0.005] * 2, [0.32] * 2]
    assert [tuning.described(plan)[RATE]["at_edge"] for plan in plans] == [False, True]
    assert tuning.described(plans[0])[RATE]["sensitivity"] == pytest.approx(2 / 3)
    assert not {run.seed for plan in plans for run in plan.runs if run.role == "trial"} & set(study.seeds)


def test_a_diverged_trial_is_a_result_and_a_crashed_one_is_not():
    arms = arms_of(2, (1.0,), True)

    def result_of(run):
        if (rate := dict(run.values)[RATE]) == 0.01:
            return {"status": "diverged" if run.arm is arms[0] else "crashed", "reason": "Why."}
        return {"status": "done", "dev_loss": -rate}

    first, second = plan_study(study_of(arms), arms, result_of)
    assert first.chosen == {RATE: 0.005} and tuning.described(first)[RATE]["trials"][-1]["dev_loss"] is None
    assert not second.seeds and second.failure["status"] == "crashed"


def test_a_search_starts_from_the_size_below():
    arms = arms_of(1, (1.0, 2.0), True)
    study = study_of(arms, sizes=(1.0, 2.0))
    assert not plan_study(study, arms, lambda run: {"status": "pending"})[1].runs
    larger = plan_study(study, arms, done(lambda arm, rate: bowl(0.04)(rate)))[1]
    assert list(larger.searches[RATE].losses) == [0.02, 0.04, 0.08]


def test_a_second_field_is_tuned_at_the_best_value_of_the_first():
    grids = {RATE: SEARCH, "model.dropout": Grid([0.0, 0.1])}
    arms = [dataclasses.replace(arms_of(1, (1.0,), True)[0], grids=grids)]
    (plan,) = plan_study(study_of(arms), arms, done(lambda arm, rate: bowl(0.01)(rate)))
    assert [dict(run.values) for run in plan.runs[-4:-2]] == [{RATE: 0.01, "model.dropout": x} for x in (0.0, 0.1)]
    assert len({run.place for run in plan.runs}) == len(plan.runs)


def test_time_is_matched_from_measured_speeds_and_the_schedule_follows():
    arms = arms_of(2, (1.0,), False)
    study = study_of(arms, match="time")
    assert not plan_study(study, arms, lambda run: {"status": "pending"})[1].seeds
    plans = plan_study(study, arms, lambda run: {"status": "done", "seconds": 1 if run.arm is arms[0] else 2})
    train = plans[1].seeds[0].config.train
    assert (plans[0].seeds[0].steps, train.steps, train.warmup_steps, train.eval_every) == (700, 350, 25, 175)


def test_shards_divide_the_seeds_and_all_take_trials():
    arms = arms_of(3, (1.0,), True)

    def open_runs(result_of, shard):
        plans = plan_study(study_of(arms), arms, result_of)
        return Assignment(["0", "1", "2"], [0, 1], (shard, 2)).open_runs(plans, result_of)

    def tuned(run):
        return {"status": "pending"} if run.role == "seed" else {"status": "done", "dev_loss": 1.0}

    assert len(open_runs(lambda run: {"status": "pending"}, 1)) == 9
    assert len(open_runs(tuned, 0)) == 3 and len({*open_runs(tuned, 0), *open_runs(tuned, 1)}) == 6
