"""Dropout whose mask is a function of (seed, step, layer, site, row of the global batch, element).

Each row carries a key of its own, so the split over devices and micro-batches cannot change a mask. The bits come from
an integer hash of a counter, which costs a fraction of Threefry and fuses with the arithmetic around it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

RowKeys = UInt32[Array, "batch 2"]

# Odd multipliers with good avalanche: the golden ratio, and the two of MurmurHash3's finaliser.
_GOLDEN, _FIRST, _SECOND = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


@jax.jit(inline=True)  # Traced once for each shape, and not at each of its hundreds of uses.
def _hash(counter: Array, first_word: Array, second_word: Array) -> Array:
    """32 bits, the high ones best. The second word enters midway, so that no stream is a shift of another."""
    x = (counter + first_word) * _GOLDEN
    x = (x ^ (x >> 16) ^ second_word) * _FIRST
    return (x ^ (x >> 15)) * _SECOND


def row_keys(seed: Int[Array, ""] | int, step: Int[Array, ""] | int, rows: Int[Array, " batch"]) -> RowKeys:
    """The keys of these rows of the global batch at one step."""
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, rows))


@jax.jit(inline=True)
def fold(rng: RowKeys | None, branch: Int[Array, ""] | int) -> RowKeys | None:
    """Independent keys for one layer or site."""
    if rng is None:
        return None
    words = 2 * jnp.asarray(branch, jnp.uint32) + np.arange(2, dtype=np.uint32)
    bits = _hash(words, rng[:, :1], rng[:, 1:])
    return bits ^ (bits >> 16)


def dropout(x: Float[Array, "batch *shape"], rate: float, rng: RowKeys | None) -> Float[Array, "batch *shape"]:
    """Zeroes each element with probability `rate` and scales up the rest. Without `rng` it does nothing."""
    if rng is None or not rate:
        return x
    elements = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    first_word, second_word = rng.T.reshape(2, -1, *[1] * (x.ndim - 1))
    keep = _hash(elements, first_word, second_word) >= np.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)
