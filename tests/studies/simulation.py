"""Studies whose truth is known: the real planner and analysis, with a formula in place of training."""

import dataclasses
import functools
import math

import numpy as np

from transformer_jax.config import preset
from transformer_jax.studies.plan.arms import Arm, Grid, Inputs
from transformer_jax.studies.plan.planner import plan_study
from transformer_jax.studies.report.summary import analyse
from transformer_jax.studies.spec import Origin, Study, Variant

RATE, BLOCKS, TOKENS = "train.learning_rate", 20, 500
CONFIG, INPUTS = preset("shakespeare"), Inputs({}, "test", {}, "", 64, "", 10**9)
SEARCH = Grid([0.005 * 2.0**power for power in range(-6, 7)], 6)


@functools.cache
def arms_of(variants, sizes, tuned):
    """FLOPs go with the square of the size, as when the tokens grow with the model."""
    return [
        Arm(
            Variant(str(n), {"n": n}),
            size,
            CONFIG,
            INPUTS,
            1,
            int(1e6 * size**2),
            Origin(),
            grids={RATE: SEARCH} if tuned else {},
        )
        for size in sizes
        for n in range(variants)
    ]


@dataclasses.dataclass
class Truth:
    """One variant. Its loss rises with the square of the doublings from its best rate, faster above it than below.

    Attributes:
      multiplier: by size, what it gets of each FLOP.
      diverges: this many doublings above its best rate.
    """

    best_rate: float = 0.005
    curvature: float = 0.03
    gain: float = 0.0
    multiplier: object = lambda size: 1.0
    diverges: float = 3.0
    alpha: float = 0.15

    def loss(self, size, rate):
        away = math.log2(rate / (self.best_rate / size**0.5))
        if away > self.diverges:
            return math.inf
        tuned = 1.2 + 0.8 * (size**2 * self.multiplier(size)) ** -self.alpha - self.gain
        return tuned + self.curvature * away**2 * (1.3 if away > 0 else 0.8)


def simulated(rng, truths, noise=0.01, seeds=3, sizes=(1.0,), tuned=True, margin=None):
    """The rows of the largest size. A run's dev and test losses share its seed's luck, and each has some of its own."""
    arms = arms_of(len(truths), sizes, tuned)
    variants, tune = [arm.variant for arm in arms[: len(truths)]], {RATE: []} if tuned else {}
    study = Study(CONFIG, variants, list(range(seeds)), "perplexity", ("perplexity",), "", tune, "", sizes, margin)
    difficulty = rng.normal(0, 0.1, BLOCKS)

    @functools.cache
    def result_of(run):
        loss = truths[run.arm.variant.changes["n"]].loss(run.arm.size, dict(run.values).get(RATE, 0.005))
        if loss == math.inf:
            return {"status": "diverged", "reason": "Too fast."}
        loss += rng.normal(0, noise)
        blocks = loss + difficulty + rng.normal(0, 0.3 * noise * BLOCKS**0.5, BLOCKS)
        counts = {"perplexity": np.stack([blocks * TOKENS, np.full(BLOCKS, TOKENS)], axis=1)}
        dev_loss = loss + rng.normal(0, 0.3 * noise)
        return {"status": "done", "dev_loss": dev_loss, "counts": counts, "parameters": 1, "tokenizer": ""}

    return analyse(study, plan_study(study, arms, result_of), result_of)[-1]
