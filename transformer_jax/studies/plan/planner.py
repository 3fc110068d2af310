"""The planner: a pure function from a study's arms and the results so far to the runs that it needs.

Resuming, tuning and many workers therefore keep no state of their own.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from transformer_jax.studies.plan import budgets
from transformer_jax.studies.plan.arms import Arm, Run
from transformer_jax.studies.plan.search import Search, search
from transformer_jax.studies.spec import Changes, Study

Result = dict[str, Any]  # Its `status` is `done`, `diverged`, `crashed` or `pending`.
ResultOf = Callable[[Run], Result]

TIMING_STEPS = 50


@dataclasses.dataclass(eq=False)
class Plan:
    """How far an arm has come.

    Attributes:
      matched: what was adjusted to the baseline's budget.
      results: of all runs that are known to be needed, whether they are done or not. Its seeds join them last.
      trials: the same results, by the tuned field and its value.
      failure: the result that keeps the arm from going on.
      unplanned: about how many more runs it will need, and `possible` how many more if it is undecided.
    """

    arm: Arm
    matched: Changes
    results: dict[Run, Result] = dataclasses.field(default_factory=dict)
    seeds: list[Run] = dataclasses.field(default_factory=list)
    searches: dict[str, Search] = dataclasses.field(default_factory=dict)
    trials: dict[str, dict[Any, Result]] = dataclasses.field(default_factory=dict)
    failure: Result | None = None
    unplanned: int = 0
    possible: int = 0

    @property
    def chosen(self) -> Changes:
        return {field: found.chosen for field, found in self.searches.items() if found.chosen is not None}

    @property
    def seed_results(self) -> list[Result]:
        return [self.results[run] for run in self.seeds]

    @property
    def is_pending(self) -> bool:
        return not self.failure and (not self.seeds or any(x["status"] == "pending" for x in self.seed_results))

    def run(self, seed: int) -> Run:
        """The scored run of this seed, as far as its settings are known."""
        return Run(self.arm, "seed", seed, tuple((self.matched | self.chosen).items()))

    def need(self, run: Run, result_of: ResultOf) -> Result:
        """Each result is read once, since other commands may go on writing."""
        if (result := self.results.get(run)) is None:
            result = self.results[run] = result_of(run)
        return result

    def add_seeds(self, seeds: Iterable[int], result_of: ResultOf) -> None:
        for seed in seeds:
            self.seeds.append(run := self.run(seed))
            self.need(run, result_of)

    def stop_if_failed(self, run: Run, result: Result) -> None:
        if result["status"] == "crashed" or (run.role == "timing" and result["status"] == "diverged"):
            self.failure = {"status": result["status"], "reason": f"In {run.name}: {result['reason']}"}


def by_size(plans: list[Plan]) -> list[list[Plan]]:
    """At each size the baseline is first."""
    sizes = dict.fromkeys(plan.arm.size for plan in plans)
    return [[plan for plan in plans if plan.arm.size == size] for size in sizes]


def _timing(study: Study, arm: Arm) -> Run:
    # The rate is all but 0, so that a variant which would diverge before it is tuned still has a speed.
    steps = {"train.steps": TIMING_STEPS, "train.eval_every": 0, "train.checkpoint_every": 0}
    return Run(arm, "timing", study.tuning_seed, tuple((steps | {"train.learning_rate": 1e-12}).items()))


def _match_time(study: Study, plan: Plan, baseline: Arm, result_of: ResultOf) -> bool:
    own, theirs = _timing(study, plan.arm), _timing(study, baseline)
    results = {own: plan.need(own, result_of)}
    if plan.arm is baseline:
        return True
    results[theirs] = result_of(theirs)
    for run, result in results.items():
        plan.stop_if_failed(run, result)
    if any(result["status"] != "done" for result in results.values()):
        return False
    if not all(result["seconds"] for result in results.values()):
        plan.failure = {"status": "crashed", "reason": "No speed was measured. Delete the folders runs/*/timing."}
        return False
    plan.matched = budgets.matched_steps(plan.arm, baseline, results[own]["seconds"] / results[theirs]["seconds"])
    return True


def _tune(study: Study, plan: Plan, below: Plan | None, result_of: ResultOf) -> bool:
    """One field after another, each at the best values of those before it. `below` is the next smaller size."""
    for field, grid in plan.arm.grids.items():
        if grid.start is not None and below and not (below.seeds or below.failure):
            return False
        before = below.chosen.get(field) if below and grid.start is not None else None
        if below and before and below.trials[field][before]["dev_loss"] < below.arm.stall_loss:
            nearest = min(grid.values, key=lambda value: abs(math.log(abs(value / before) or 1e-300)))
            grid = grid._replace(start=grid.values.index(nearest))
        settled, plan.trials[field] = plan.matched | plan.chosen, {}

        def loss_at(value: Any, field: str = field, settled: Changes = settled) -> float | None:
            run = Run(plan.arm, "trial", study.tuning_seed, tuple((settled | {field: value}).items()))
            result = plan.trials[field][value] = plan.need(run, result_of)
            plan.stop_if_failed(run, result)
            return {"done": result.get("dev_loss"), "diverged": math.inf}.get(result["status"])

        found = plan.searches[field] = search(grid, loss_at, plan.arm.stall_loss)
        plan.unplanned -= grid.usual_trials if found.is_over else min(grid.usual_trials, len(found.losses))
        if found.is_over and found.chosen is None:
            plan.failure = {"status": "diverged", "reason": f"Training diverged at every {field} that was tried."}
        if found.chosen is None:
            return False
    return True


def plan_study(
    study: Study, arms: list[Arm], result_of: ResultOf, undecided: Callable[[Study, list[Plan]], list[Plan]]
) -> list[Plan]:
    """A plan for each arm. The arms come by size, and at each the baseline first.

    `undecided` names the variants of one size that their first seeds leave open. They and the baseline get more.
    """
    plans: list[Plan] = []
    below: dict[str, Plan] = {}
    baselines: dict[float, Arm] = {}
    for arm in arms:
        trials = sum(grid.usual_trials for grid in arm.grids.values())
        plan, baseline = (
            Plan(arm, arm.matched, unplanned=trials + len(study.seeds)),
            baselines.setdefault(arm.size, arm),
        )
        is_matched = study.match != "time" or _match_time(study, plan, baseline, result_of)
        if is_matched and _tune(study, plan, below.get(arm.variant.name), result_of):
            plan.add_seeds(study.seeds, result_of)
        if plan.seeds or plan.failure:
            plan.unplanned = 0
        below[arm.variant.name] = plan
        plans.append(plan)
    for same_size in by_size(plans) if study.more_seeds else ():
        if any(plan.is_pending for plan in same_size):
            for plan in same_size:
                plan.possible = 0 if plan.failure else len(study.more_seeds)
        elif again := undecided(study, same_size):
            for plan in [same_size[0], *again]:
                plan.add_seeds(study.more_seeds, result_of)
    return plans
