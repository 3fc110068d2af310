"""The short causal convolution of recurrent mixers and Canon layers."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.ops.masks import document_starts


def causal_convolution(
    x: Float[Array, "batch length d"],
    weights: Float[Array, "width d"],
    segments: Int[Array, "batch length"] | None = None,
    state: Float[Array, "batch width-1 d"] | None = None,
) -> tuple[Float[Array, "batch length d"], Float[Array, "batch width-1 d"]]:
    """yₜ = Σⱼ wⱼ ⊙ xₜ₋ₙ₊ⱼ for j from 0 to n = width - 1, over the tokens of t's own document. Features do not mix.

    `state` is the n inputs before these, and by default 0. The second result is the same after the last real token.

    >>> x, weights = jnp.array([[[1], [2], [3]]]), jnp.array([[10], [1]])
    >>> causal_convolution(x, weights, segments=jnp.array([[1, 1, 2]]))[0].ravel().tolist()
    [1, 12, 3]
    """
    (batch, length, features), n = x.shape, len(weights) - 1
    segments = jnp.ones((batch, length), int) if segments is None else segments
    inputs = jnp.concatenate([jnp.zeros((batch, n, features), x.dtype) if state is None else state, x], axis=1)
    documents = jnp.pad(jnp.cumsum(document_starts(segments), axis=1), [(0, 0), (n, 0)])[..., None]

    y = weights[n] * x
    for j in range(n):
        y += weights[j] * jnp.where(documents[:, j : j + length] == documents[:, n:], inputs[:, j : j + length], 0)

    end = jnp.max(jnp.where(segments > 0, jnp.arange(1, length + 1), 0), axis=1)
    latest = jnp.arange(batch)[:, None], end[:, None] + jnp.arange(n)
    return y, jnp.where(documents[latest] == documents[:, -1:], inputs[latest], 0)
