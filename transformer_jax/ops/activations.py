"""The nonlinearities of the feed-forward block."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array


class Activation(NamedTuple):
    """f(x W₁), or when gated f(x W_gate) ⊙ x W₁ (Shazeer 2020)."""

    function: Callable[[Array], Array]
    gated: bool = False


_gelu = functools.partial(jax.nn.gelu, approximate=False)
_gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)

ACTIVATIONS = {
    "relu": Activation(jax.nn.relu),
    "gelu": Activation(_gelu),
    "gelu_tanh": Activation(_gelu_tanh),
    "silu": Activation(jax.nn.silu),
    "reglu": Activation(jax.nn.relu, gated=True),
    "geglu": Activation(_gelu, gated=True),
    "geglu_tanh": Activation(_gelu_tanh, gated=True),
    "swiglu": Activation(jax.nn.silu, gated=True),
}
