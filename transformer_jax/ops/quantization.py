"""Matrices rounded to 8 or 16 bits. A product with one vector takes as long as it takes to read the matrix."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.ops.matmul import inner_products

COLLECTION = "quantized"  # Of Flax's variables: the `Quantized` form of parameters, under the same names.


class Quantized(NamedTuple):
    """Each row is its whole numbers, times its own step."""

    counts: Int[Array, "rows d"]
    steps: Float[Array, " rows"]

    def matrix(self) -> Float[Array, "rows d"]:
        return self.counts.astype(jnp.float32) * self.steps[:, None]


@jax.jit(static_argnums=1)
def quantize(matrix: Float[Array, "rows d"], dtype: str) -> Quantized:
    """The nearest such matrix whose rows keep their largest entries.

    >>> quantize(jnp.array([[254.0, -6.4, 0.9]]), "int8").matrix().tolist()
    [[254.0, -6.0, 0.0]]
    """
    steps = jnp.abs(matrix).max(-1) / jnp.iinfo(dtype).max
    return Quantized(jnp.round(matrix / jnp.where(steps > 0, steps, 1)[:, None]).astype(dtype), steps)


@jax.jit
def quantized_matmul(x: Float[Array, "tokens d"], weights: Quantized) -> Float[Array, "tokens rows"]:
    """x · weightsᵀ, in float32. For one token, the matrix is never written out in floats."""
    counts, vector = weights.counts, x[0].astype(jnp.float32)
    if len(x) > 1:
        # Adding a zero that depends on x delays the conversion. Otherwise all matrices would be converted at once.
        late = Quantized(counts, weights.steps + 0.0 * jnp.isnan(vector[0]))
        return inner_products(x, late.matrix().astype(x.dtype))

    def term_by_term() -> Array:
        # A CPU converts as it reads only in an elementwise sum. A product or a reduction is far slower.
        terms = math.gcd(len(vector), 32)
        pieces, factors = counts.reshape(len(counts), terms, -1), vector.reshape(terms, -1)
        partial = jnp.asarray(sum(pieces[:, term].astype(jnp.float32) * factors[term] for term in range(terms)))
        return partial @ jnp.ones(partial.shape[1])

    totals = jax.lax.platform_dependent(cpu=term_by_term, default=lambda: counts.astype(jnp.float32) @ vector)
    return (totals * weights.steps)[None]
