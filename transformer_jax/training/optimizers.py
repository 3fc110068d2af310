"""The chosen schedule and optimizer, given what they ask for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from transformer_jax.config import Config, TrainConfig, registry
from transformer_jax.config.fields import require
from transformer_jax.model.parameters import declarations
from transformer_jax.parallel.strategies import in_shares

# The traced settings of `train`, by name. The step takes them as data, so runs that differ in them share one program.
Recipe = dict[str, Any]


def recipe_of(config: Config) -> Recipe:
    train = config.train
    values = {name: getattr(train, name) for name, field in TrainConfig.fields().items() if field.traced}
    values["warmup_steps"] = max(train.warmup_steps, 1)
    values["learning_rate"] = train.learning_rate or (config.model.d_model * values["warmup_steps"]) ** -0.5
    return {name: np.int32(x) if isinstance(x, int) else np.float32(x) for name, x in values.items()}


def call_chosen(kind: str, config: Config, recipe: Recipe, **offered: Any) -> Any:
    """Calls the optimizer, schedule or objective with what it names of `offered` and of the settings for its kind."""
    train = config.train
    shared = {name: recipe.get(name, getattr(train, name)) for name, f in train.fields().items() if f.read_by == kind}
    return registry.find(kind, getattr(train, kind)).call(dict(train.settings), offered | shared)


def learning_rate(config: Config, step: Int[Array, ""] | int, recipe: Recipe | None = None) -> Float[Array, ""]:
    """The rate of update number `step`, counted from 1: a linear warm-up, and then the schedule.

    By default it is d_model^-0.5 · min(step^-0.5, step · warmup^-1.5) (Vaswani et al. 2017, eq. 3).
    """
    recipe = recipe or recipe_of(config)
    step, steps, warmup = jnp.asarray(step), recipe["steps"], recipe["warmup_steps"]
    # The decay would end one step after the last, so that no update is wasted on a rate of zero.
    progress = jnp.clip((step - warmup) / jnp.maximum(steps + 1 - warmup, 1), 0, 1)
    share = call_chosen("schedule", config, recipe, step=step, steps=steps, warmup_steps=warmup, progress=progress)
    return recipe["learning_rate"] * jnp.where(step < warmup, step / warmup, share)


def make_optimizer(
    config: Config, rate: Array | float, recipe: Recipe | None = None, shared_out: bool = False
) -> optax.GradientTransformation:
    """The optimizer at one step's rate, after clipping.

    With `shared_out`, the devices of a pmap step each do a share of the work that the optimizer gives to `in_shares`.
    """
    declared = declarations(config.model)
    optimizer = call_chosen(
        "optimizer",
        config,
        recipe or recipe_of(config),
        learning_rate=rate,
        declarations=declared,
        decay_mask=jax.tree.map(lambda one: one.role in ("matrix", "embedding"), declared),
        in_shares=in_shares if shared_out else lambda function, *stacks: function(*stacks),
    )
    require(
        hasattr(optimizer, "init") and hasattr(optimizer, "update"),
        f"The {registry.find('optimizer', config.train.optimizer)} returns a {type(optimizer).__name__}.",
        "Return an optax.GradientTransformation.",
    )

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        if config.train.clip_norm:
            gradients, _ = optax.clip_by_global_norm(config.train.clip_norm).update(gradients, optax.EmptyState())
        return optimizer.update(gradients, state, parameters)

    return optax.GradientTransformation(optimizer.init, update)
