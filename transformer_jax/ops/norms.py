"""Normalisation over the last axis, computed in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def rms_norm(x: Float[Array, "*shape d"], epsilon: float = 1e-5) -> Float[Array, "*shape d"]:
    """x / √(mean(x²) + ε) (Zhang and Sennrich 2019)."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def layer_norm(x: Float[Array, "*shape d"], epsilon: float = 1e-5) -> Float[Array, "*shape d"]:
    """(x - mean(x)) / √(var(x) + ε) (Ba et al. 2016)."""
    x = x.astype(jnp.float32)
    return rms_norm(x - jnp.mean(x, axis=-1, keepdims=True), epsilon)


def soft_cap(x: Float[Array, "*shape"], cap: Array | float) -> Float[Array, "*shape"]:
    """cap · tanh(x / cap), which leaves small values alone (Gemma Team 2024, section 2)."""
    return cap * jnp.tanh(x / cap)
