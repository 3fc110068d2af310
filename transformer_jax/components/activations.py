"""The nonlinearities of the feed-forward block. A gated one also takes `gate`, a second projection of the input."""

import jax
from jaxtyping import Array

from transformer_jax import components


@components.register("activation", "relu")
def relu(x: Array) -> Array:
    """max(0, x)."""
    return jax.nn.relu(x)


@components.register("activation", "squared_relu")
def squared_relu(x: Array) -> Array:
    """max(0, x)² (So et al. 2021)."""
    return jax.nn.relu(x) ** 2


@components.register("activation", "gelu")
def gelu(x: Array) -> Array:
    """x Φ(x) (Hendrycks and Gimpel 2016)."""
    return jax.nn.gelu(x, approximate=False)


@components.register("activation", "gelu_tanh")
def gelu_tanh(x: Array) -> Array:
    """GELU by its approximation with tanh, as in GPT-2."""
    return jax.nn.gelu(x, approximate=True)


@components.register("activation", "silu")
def silu(x: Array) -> Array:
    """x σ(x)."""
    return jax.nn.silu(x)


@components.register("activation", "reglu")
def reglu(x: Array, gate: Array) -> Array:
    """ReLU(gate) ⊙ x (Shazeer 2020)."""
    return relu(gate) * x


@components.register("activation", "geglu")
def geglu(x: Array, gate: Array) -> Array:
    """GELU(gate) ⊙ x (Shazeer 2020)."""
    return gelu(gate) * x


@components.register("activation", "geglu_tanh")
def geglu_tanh(x: Array, gate: Array) -> Array:
    """GEGLU by the approximation with tanh, as in T5 v1.1."""
    return gelu_tanh(gate) * x


@components.register("activation", "swiglu")
def swiglu(x: Array, gate: Array) -> Array:
    """SiLU(gate) ⊙ x (Shazeer 2020)."""
    return silu(gate) * x
