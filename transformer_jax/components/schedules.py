"""Learning-rate schedules: the rate after the warm-up, as a share of the peak.

A schedule may ask for `step` (from 1), `steps`, `warmup_steps`, `final_rate_ratio`, and `progress`, which goes from 0
at the end of the warm-up to 1 just after the last step.
"""

import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.config.fields import require


@components.register("schedule", "inverse_sqrt")
def inverse_sqrt(step: Array, warmup_steps: Array) -> Array:
    """√(warm-up / step) (Vaswani et al. 2017, eq. 3)."""
    return jnp.sqrt(warmup_steps / step)


@components.register("schedule", "cosine")
def cosine(progress: Array, final_rate_ratio: Array) -> Array:
    """Half a cosine wave, down to train.final_rate_ratio."""
    return final_rate_ratio + (1 - final_rate_ratio) * (1 + jnp.cos(jnp.pi * progress)) / 2


@components.register("schedule", "linear")
def linear(progress: Array, final_rate_ratio: Array) -> Array:
    """A straight line, down to train.final_rate_ratio."""
    return final_rate_ratio + (1 - final_rate_ratio) * (1 - progress)


@components.register("schedule", "wsd")
def wsd(progress: Array, final_rate_ratio: Array, decay_share: float = 0.2) -> Array:
    """Warm-up, stable, decay: the peak rate, and then a straight line down (Hu et al. 2024; Hägele et al. 2024).

    Args:
      decay_share: of the steps after the warm-up, the share over which the rate falls.
    """
    require(0 < decay_share <= 1, f"wsd.decay_share cannot be {decay_share}.", "Give a share above 0, and at most 1.")
    return final_rate_ratio + (1 - final_rate_ratio) * jnp.minimum(1, (1 - progress) / decay_share)


@components.register("schedule", "constant")
def constant() -> float:
    """The peak rate throughout."""
    return 1.0
