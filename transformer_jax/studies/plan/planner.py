"""The planner: a pure function from a study's arms and the results so far to the runs that it needs.

Resuming, tuning and many workers therefore keep no state of their own.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from transformer_jax.studies.plan import budgets
from transformer_jax.studies.plan.arms import Arm, Grid, Run
from transformer_jax.studies.spec import Changes, Study

Result = dict[str, Any]  # Its `status` is `done`, `diverged`, `crashed` or `pending`.
ResultOf = Callable[[Run], Result]

TIMING_STEPS = 50
USUAL_TRIALS = 4  # Of a search, for estimates of the work that is left.


class Search(NamedTuple):
    """`losses` has each value tried, in the grid's order: its dev loss, infinity if it diverged, or None if unknown."""

    losses: dict[Any, float | None]
    chosen: Any = None

    @property
    def is_over(self) -> bool:
        return None not in self.losses.values()


def search(grid: Grid, loss_at: Callable[[Any], float | None]) -> Search:
    """Tries a whole list. A search begins with three values, and widens until the best lies inside or the grid ends."""
    last, start = len(grid.values) - 1, grid.start
    low, high = (0, last) if start is None else (max(0, start - 1), min(last, start + 1))
    while True:
        losses = {index: loss_at(grid.values[index]) for index in range(low, high + 1)}
        tried = {grid.values[index]: loss for index, loss in losses.items()}
        if None in losses.values():
            return Search(tried)
        best = min(losses, key=lambda index: (losses[index], abs(index - (start or 0))))
        all_diverged = losses[best] == math.inf
        if (best == low or all_diverged) and low > 0:
            low -= 1
        elif best == high and high < last and not all_diverged:
            high += 1
        else:
            return Search(tried, None if all_diverged else grid.values[best])


@dataclasses.dataclass(eq=False)
class Plan:
    """How far an arm has come.

    Attributes:
      runs: all that are known to be needed, whether they are done or not. Its seeds join them last.
      matched: what was adjusted to the baseline's budget.
      failure: the result that keeps the arm from going on.
      unplanned: about how many more runs it will need.
    """

    arm: Arm
    matched: Changes
    runs: list[Run] = dataclasses.field(default_factory=list)
    searches: dict[str, Search] = dataclasses.field(default_factory=dict)
    failure: Result | None = None
    unplanned: int = 0

    @property
    def seeds(self) -> list[Run]:
        return [run for run in self.runs if run.role == "seed"]

    @property
    def chosen(self) -> Changes:
        return {field: found.chosen for field, found in self.searches.items() if found.chosen is not None}

    def fail(self, run: Run, result: Result) -> None:
        if result["status"] == "crashed" or (run.role == "timing" and result["status"] == "diverged"):
            self.failure = {"status": result["status"], "reason": f"In {run.name}: {result['reason']}"}


def _timing(study: Study, arm: Arm) -> Run:
    # The rate is all but 0, so that a variant which would diverge before it is tuned still has a speed.
    steps = {"train.steps": TIMING_STEPS, "train.eval_every": 0, "train.checkpoint_every": 0}
    return Run(arm, "timing", study.tuning_seed, tuple((steps | {"train.learning_rate": 1e-12}).items()))


def _match_time(study: Study, plan: Plan, baseline: Arm, result_of: ResultOf) -> bool:
    plan.runs.append(own := _timing(study, plan.arm))
    if plan.arm is baseline:
        return True
    results = {run: result_of(run) for run in (own, _timing(study, baseline))}
    for run, result in results.items():
        plan.fail(run, result)
    if any(result["status"] != "done" for result in results.values()):
        return False
    mine, theirs = (result["seconds"] for result in results.values())
    if not (mine and theirs):
        plan.failure = {"status": "crashed", "reason": "No speed was measured. Delete the folders runs/*/timing."}
        return False
    plan.matched = budgets.matched_steps(plan.arm, baseline, mine / theirs)
    return True


def _tune(study: Study, plan: Plan, below: Plan | None, result_of: ResultOf) -> bool:
    """One field after another, each at the best values of those before it."""
    arm, trials = plan.arm, {}
    for field, grid in arm.grids.items():
        if grid.start is not None and below and not (below.seeds or below.failure):
            return False
        if grid.start is not None and below and (before := below.chosen.get(field)):
            nearest = min(grid.values, key=lambda value: abs(math.log(abs(value / before) or 1e-300)))
            grid = Grid(grid.values, grid.values.index(nearest))

        def loss_at(value: Any, field: str = field) -> float | None:
            run = Run(arm, "trial", study.tuning_seed, tuple((plan.matched | plan.chosen | {field: value}).items()))
            if run not in trials:
                trials[run] = result_of(run)
                plan.runs.append(run)
                plan.fail(run, trials[run])
            return math.inf if trials[run]["status"] == "diverged" else trials[run].get("dev_loss")

        found = plan.searches[field] = search(grid, loss_at)
        plan.unplanned -= _expected_trials(grid)
        if found.is_over and found.chosen is None:
            plan.failure = {"status": "diverged", "reason": f"Training diverged at every {field} that was tried."}
        if found.chosen is None:
            return False
    return True


def _expected_trials(grid: Grid) -> int:
    return len(grid.values) if grid.start is None else USUAL_TRIALS


def plan_study(study: Study, arms: list[Arm], result_of: ResultOf) -> list[Plan]:
    """A plan for each arm. The arms come by size, and at each the baseline first."""
    plans: list[Plan] = []
    below: dict[str, Plan] = {}
    baselines: dict[float, Arm] = {}
    for arm in arms:
        plan = Plan(arm, arm.matched, unplanned=len(study.seeds) + sum(map(_expected_trials, arm.grids.values())))
        baseline = baselines.setdefault(arm.size, arm)
        is_matched = study.match != "time" or _match_time(study, plan, baseline, result_of)
        if is_matched and _tune(study, plan, below.get(arm.variant.name), result_of):
            plan.runs += [Run(arm, "seed", seed, tuple((plan.matched | plan.chosen).items())) for seed in study.seeds]
        if plan.seeds or plan.failure:
            plan.unplanned = 0
        below[arm.variant.name] = plan
        plans.append(plan)
    return plans
