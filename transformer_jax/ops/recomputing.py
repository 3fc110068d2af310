"""Attention over a long context, whose matrix of weights the backward pass computes again rather than keep."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.ops.dropout import RowKeys, fold

_BLOCK = 128


def recomputed(
    attend: Callable[[Array, Array, Array | None, RowKeys | None], Array],
    query: Float[Array, "batch heads q d_k"],
    mask: Bool[Array, "batch 1 q k"],
    bias: Float[Array, "batch heads q k"] | None,
    rng: RowKeys | None,
) -> Float[Array, "batch heads q d_v"]:
    """`attend(query, mask, bias, rng)`, with no matrix of weights alive beyond its own layer.

    On the CPU, XLA holds every layer's matrix in spite of `jax.checkpoint`. So there a loop takes a block of queries
    at a time, which also stays in cache. Each block has dropout keys of its own.
    """
    attend, length = jax.checkpoint(attend), query.shape[2]
    count = -(-length // _BLOCK)

    def blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, count * _BLOCK - length), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], count, _BLOCK, -1), 2, 0)

    def in_blocks() -> Array:
        inputs = jnp.arange(count), jax.tree.map(blocks, (query, mask, bias))
        mixed = jax.lax.map(lambda block: attend(*block[1], fold(rng, block[0])), inputs)
        return jnp.moveaxis(mixed, 0, 2).reshape(*query.shape[:2], count * _BLOCK, -1)[:, :, :length]

    return jax.lax.platform_dependent(cpu=in_blocks, default=lambda: attend(query, mask, bias, rng))
