"""The chosen schedule and optimizer, given what they ask for."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Int

from transformer_jax.config import Config, TrainConfig, registry
from transformer_jax.config.fields import require
from transformer_jax.model.parameters import Parameters, declarations, flatten, unflatten
from transformer_jax.parallel.strategies import in_shares
from transformer_jax.training.freezing import Trained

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


class Optimizer(NamedTuple):
    """An Optax transformation, and where it wants its next gradient: `(state, parameters) -> parameters`."""

    init: Callable[..., Any]
    update: Callable[..., tuple[Any, Any]]
    gradient_point: Callable[[Any, Parameters], Parameters]


def _chosen(config: Config, recipe: Recipe, declared: Parameters, **offered: Any) -> Optimizer:
    decay_mask = jax.tree.map(lambda one: one.role in ("matrix", "embedding"), declared)
    made = call_chosen("optimizer", config, recipe, declarations=declared, decay_mask=decay_mask, **offered)
    require(
        hasattr(made, "init") and hasattr(made, "update"),
        f"The {registry.find('optimizer', config.train.optimizer)} returns a {type(made).__name__}.",
        "Return an optax.GradientTransformation.",
    )
    return Optimizer(made.init, made.update, getattr(made, "gradient_point", lambda _, parameters: parameters))


def _by_role(
    config: Config, declared: Parameters, rate: Array | float, recipe: Recipe, share: Callable[..., Any]
) -> Optimizer:
    """One optimizer for all parameters, or else one for those of each role, at its own rate and the same decay."""
    train = config.train
    ratios = {"embedding": train.embedding_rate_ratio, "matrix": train.matrix_rate_ratio / config.model.width_ratio}
    ratios |= dict.fromkeys(["scale", "bias"], train.vector_rate_ratio)
    if set(ratios.values()) == {1} and config.model.width_ratio == 1:
        return _chosen(config, recipe, declared, learning_rate=rate, in_shares=share, width_ratio=1.0)
    roles = {name: one.role for name, one in flatten(declared).items()}

    def part(tree: Parameters, role: str) -> Parameters:
        return unflatten_dict({name: leaf for name, leaf in flatten(tree).items() if roles[name] == role}, sep="/")

    def joined(parts: Iterable[Parameters]) -> Parameters:
        return unflatten({name: leaf for one in parts for name, leaf in flatten(one).items()}, declared)

    def one(role: str) -> Optimizer:
        own = recipe | {"weight_decay": recipe["weight_decay"] / ratios[role]}
        offered = {"learning_rate": rate * ratios[role], "width_ratio": config.model.width_ratio ** (role == "matrix")}
        return _chosen(config, own, part(declared, role), in_shares=share, **offered)

    each = {role: one(role) for role in ratios if role in roles.values()}

    def update(gradients: Parameters, state: Any, parameters: Parameters) -> tuple[Parameters, Any]:
        found = {role: x.update(part(gradients, role), state[role], part(parameters, role)) for role, x in each.items()}
        return joined(updates for updates, _ in found.values()), {role: after for role, (_, after) in found.items()}

    return Optimizer(
        lambda parameters: {role: x.init(part(parameters, role)) for role, x in each.items()},
        update,
        lambda state, parameters: joined(x.gradient_point(state[r], part(parameters, r)) for r, x in each.items()),
    )


def make_optimizer(
    config: Config, rate: Array | float, recipe: Recipe | None = None, shared_out: bool = False
) -> Optimizer:
    """The optimizer at one step's rate, after clipping, for the parameters that are not frozen.

    With `shared_out`, the devices of a pmap step each do a share of the work that the optimizer gives to `in_shares`.
    """
    share = in_shares if shared_out else lambda function, *stacks: function(*stacks)
    trained = Trained(config)
    optimizer = _by_role(config, trained.part(declarations(config.model)), rate, recipe or recipe_of(config), share)

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        if config.train.clip_norm:
            gradients, _ = optax.clip_by_global_norm(config.train.clip_norm).update(gradients, optax.EmptyState())
        updates, state = optimizer.update(trained.part(gradients), state, trained.part(parameters))
        return trained.with_zeros(updates, gradients), state

    def gradient_point(state: Any, parameters: Parameters) -> Parameters:
        return trained.put_into(parameters, optimizer.gradient_point(state, trained.part(parameters)))

    return Optimizer(lambda parameters: optimizer.init(trained.part(parameters)), update, gradient_point)
