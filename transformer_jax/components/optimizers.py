"""Optimizers: functions that return an Optax transformation, with Optax's sign.

The names in their chains are those under which checkpoints store their state.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import optax
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.model.declarations import Declaration
from transformer_jax.model.parameters import Parameters, flatten, unflatten


def _decay(weight_decay: Array, decay_mask: Parameters) -> optax.GradientTransformation:
    def one(update: Array, value: Array, decays: bool) -> Array:
        return update + weight_decay * value if decays else update

    return optax.stateless(lambda updates, values: jax.tree.map(one, updates, values, _like(updates, decay_mask)))


def _like(part: Parameters, whole: Parameters) -> Parameters:
    """The leaves of `whole` that `part` has. Under `optax.partition`, a transformation sees only a part."""
    return unflatten(flatten(whole), part)


def _descending(name: str, direction: Any, learning_rate: Array) -> optax.GradientTransformation:
    return optax.named_chain((name, direction), ("rate", optax.scale_by_learning_rate(learning_rate)))


@components.register("optimizer", "adam")
def adam(learning_rate: Array, beta1: float, beta2: float, epsilon: float) -> optax.GradientTransformation:
    """Adam (Kingma and Ba 2015), without weight decay."""
    return _descending(
        "adam", optax.named_chain(("moments", optax.scale_by_adam(beta1, beta2, epsilon))), learning_rate
    )


@components.register("optimizer", "adamw")
def adamw(
    learning_rate: Array, beta1: float, beta2: float, epsilon: float, weight_decay: Array, decay_mask: Parameters
) -> optax.GradientTransformation:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""
    moments = optax.scale_by_adam(beta1, beta2, epsilon)
    direction = optax.named_chain(("moments", moments), ("decay", _decay(weight_decay, decay_mask)))
    return _descending("adam", direction, learning_rate)


def _orthogonal_momentum(declarations: Parameters, in_shares: Callable[..., Any]) -> optax.GradientTransformation:
    each_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    inner = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: each_matrix, tree))

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        declared = _like(gradients, declarations)

        def as_matrices(tree: Any) -> Any:
            return jax.tree.map(lambda x, one: x.reshape(one.as_matrices), tree, declared)

        def as_stored(tree: Any) -> Any:
            return jax.tree.map(lambda x, one: x.reshape(one.shape), tree, declared)

        # Every device keeps the whole momentum. The compiler drops the half of each call that is not used.
        gradients, momentum = as_matrices(gradients), as_matrices(state.mu)
        direction = in_shares(lambda own, mu: inner.update(own, state._replace(mu=mu))[0], gradients, momentum)
        after: Any = inner.update(gradients, state._replace(mu=momentum))[1]
        return as_stored(direction), after._replace(mu=as_stored(after.mu))

    return optax.GradientTransformation(inner.init, update)


@components.register("optimizer", "muon")
def muon(
    learning_rate: Array,
    muon_rate_ratio: Array,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: Array,
    decay_mask: Parameters,
    declarations: Parameters,
    in_shares: Callable[..., Any],
    decay: Literal["scaled", "independent"] = "scaled",
) -> optax.GradientTransformation:
    """Orthogonalised momentum for matrices (Jordan et al. 2024), and AdamW for the rest.

    Args:
      decay: scaled: a matrix's weight decay grows with train.muon_rate_ratio and with its shape, as its step does.
        independent: it is the rate times train.weight_decay, as in AdamW. Use that when a study changes shapes.
    """

    def lengthen(update: Array, declared: Declaration) -> Array:
        # An orthogonal update keeps its size only on the narrower side, so a widening matrix takes a longer step.
        _, inputs, outputs = declared.as_matrices
        return update * muon_rate_ratio * max(1, outputs / inputs) ** 0.5

    decayed = "decay", _decay(weight_decay, decay_mask)
    longer = "rate", optax.stateless(lambda updates, _: jax.tree.map(lengthen, updates, _like(updates, declarations)))
    then = (decayed, longer) if decay == "scaled" else (longer, decayed)
    rules = {
        "muon": optax.named_chain(("moments", _orthogonal_momentum(declarations, in_shares)), *then),
        "adam": optax.named_chain(("moments", optax.scale_by_adam(beta1, beta2, epsilon)), decayed),
    }
    labels = jax.tree.map(lambda declared: "muon" if declared.role == "matrix" else "adam", declarations)
    return _descending("by_role", optax.partition(rules, labels), learning_rate)
