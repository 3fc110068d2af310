"""Attention over a long context, whose matrix of weights the backward pass computes again rather than keep."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.ops.dropout import RowKeys, dropout, fold

_BLOCK = 128
_LONG = 1024 * 1024  # Scores of one head, from which on a context counts as long.

Drop = Callable[[Array], Array]
# From the queries, the mask, the bias and the dropout of the weights to the result.
Attend = Callable[[Array, Array, Array | None, Drop], Array]


def _blocks(x: Array) -> Array:
    """[batch heads q k] -> [blocks batch heads 128 k]."""
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % _BLOCK), (0, 0)])
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, _BLOCK, x.shape[3]), 2, 0)


def _joined(blocks: Array, length: int) -> Array:
    x = jnp.moveaxis(blocks, 0, 2)
    return x.reshape(*x.shape[:2], -1, x.shape[-1])[:, :, :length]


def dropout_by_block(weights: Float[Array, "batch heads q k"], rate: float, rng: RowKeys | None) -> Array:
    """Each block of queries has keys of its own, so the mask is the same whether they come at once or in turn."""
    if rng is None or not rate:
        return weights
    blocks = _blocks(weights)
    dropped = jax.vmap(lambda block, number: dropout(block, rate, fold(rng, number)))(blocks, jnp.arange(len(blocks)))
    return _joined(dropped, weights.shape[2])


def recomputed(
    attend: Attend,
    query: Float[Array, "batch heads q d_k"],
    mask: Bool[Array, "batch 1 q k"],
    bias: Float[Array, "batch heads q k"] | None,
    rate: float,
    rng: RowKeys | None,
) -> Float[Array, "batch heads q d_v"]:
    """`attend(query, mask, bias, drop)`, with no matrix of weights alive beyond its own layer.

    On the CPU, XLA holds every layer's matrix in spite of `jax.checkpoint`. So there a loop takes a block of queries
    at a time, which also stays in cache.
    """

    @jax.checkpoint
    def one_block(block: tuple[Array, Any]) -> Array:
        return attend(*block[1], lambda weights: dropout(weights, rate, fold(rng, block[0])))  # type: ignore[call-arg]

    def in_blocks() -> Array:
        inputs = jax.tree.map(_blocks, (query, mask, bias))
        return _joined(jax.lax.map(one_block, (jnp.arange(len(inputs[0])), inputs)), query.shape[2])

    at_once = jax.checkpoint(lambda: attend(query, mask, bias, lambda weights: dropout_by_block(weights, rate, rng)))
    return jax.lax.platform_dependent(cpu=in_blocks, default=at_once)


def within_memory(
    attend: Attend, query: Array, mask: Array, bias: Array | None, rate: float, rng: RowKeys | None, whole: bool
) -> Float[Array, "batch heads q d_v"]:
    """`attend` with dropout at `rate`: `recomputed` if the context is long, unless its weights are wanted `whole`."""
    is_long = mask.shape[2] * mask.shape[3] >= _LONG
    if is_long and not whole:
        return recomputed(attend, query, mask, bias, rate, rng)
    drop = dropout_by_block if is_long else dropout
    return attend(query, mask, bias, lambda weights: drop(weights, rate, rng))
