"""Learning-rate schedules, and Adam, AdamW and Muon from Optax's parts."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from transformer_jax.config import Config
from transformer_jax.model.parameters import Parameters, roles
from transformer_jax.parallel.strategies import in_shares


def learning_rate(config: Config, step: Int[Array, ""] | int) -> Float[Array, ""]:
    """The rate of update number `step`, counted from 1.

    By default it is d_model^-0.5 · min(step^-0.5, step · warmup^-1.5) (Vaswani et al. 2017, eq. 3).
    """
    train = config.train
    warmup = max(train.warmup_steps, 1)
    peak = train.learning_rate or (config.model.d_model * warmup) ** -0.5
    # The decay would end one step after the last, so that no update is wasted on a rate of zero.
    done = jnp.clip((step - warmup) / max(train.steps + 1 - warmup, 1), 0, 1)
    floor = train.final_rate_ratio
    decay = {
        "inverse_sqrt": jnp.sqrt(warmup / step),
        "cosine": floor + (1 - floor) * (1 + jnp.cos(jnp.pi * done)) / 2,
        "linear": floor + (1 - floor) * (1 - done),
        "constant": jnp.ones(()),
    }[train.schedule]
    return peak * jnp.minimum(step / warmup, decay)


def _muon(shared_out: bool) -> optax.GradientTransformation:
    """Momentum, orthogonalised (Jordan et al. 2024). A stack of matrices is a batch of them."""
    each_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: each_matrix, tree))

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        # Every device keeps the whole momentum. The compiler drops the half of each call that is not used.
        direction = in_shares(lambda own, mu: muon.update(own, state._replace(mu=mu))[0], gradients, state.mu)
        return direction, muon.update(gradients, state)[1]

    return optax.GradientTransformation(muon.init, update) if shared_out else muon


def make_optimizer(config: Config, shared_out: bool = False) -> optax.GradientTransformation:
    """Gives the direction of an update, which the train step multiplies by minus the learning rate.

    With `shared_out`, the devices of a pmap step each orthogonalise some of Muon's matrices.
    """
    train = config.train

    def rule(parameters: Parameters) -> Parameters:
        return jax.tree.map(lambda role: "muon" if role == "matrix" else "adam", roles(parameters))

    def muon_rate(updates: Parameters, parameters: Parameters | None) -> Parameters:
        # An orthogonal update keeps its size only on the narrower side, so a widening matrix takes a longer step.
        return jax.tree.map(lambda x: x * train.muon_rate_ratio * max(1, x.shape[-1] / x.shape[-2]) ** 0.5, updates)

    def add_decay(updates: Parameters, parameters: Parameters | None) -> Parameters:
        def one(update: Array, value: Array, role: str) -> Array:
            return update + train.weight_decay * value if role in ("matrix", "embedding") else update

        return jax.tree.map(one, updates, parameters, roles(updates))

    decay = optax.stateless(add_decay) if train.weight_decay and train.optimizer != "adam" else optax.identity()
    clip = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
    adamw = optax.named_chain(
        ("moments", optax.scale_by_adam(train.beta1, train.beta2, train.epsilon)), ("decay", decay)
    )
    if train.optimizer != "muon":
        return optax.named_chain(("clip", clip), ("adam", adamw))
    muon = optax.named_chain(("moments", _muon(shared_out)), ("decay", decay), ("rate", optax.stateless(muon_rate)))
    return optax.named_chain(("clip", clip), ("by_role", optax.partition({"adam": adamw, "muon": muon}, rule)))
