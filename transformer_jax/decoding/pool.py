"""The compiled side of translation: a pool of sentences under search, whose rows are filled and emptied one by one."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer_jax.config import ModelConfig
from transformer_jax.decoding import beam
from transformer_jax.decoding.runtime import Weights
from transformer_jax.model.inputs import Cache, KeyValue, Memory, Sequences
from transformer_jax.model.transformer import Transformer, empty_cache


class Shape(NamedTuple):
    """A pool's sizes. The width, the longest source that it holds, also sets the cache's, so that shapes are few."""

    rows: int
    beams: int
    width: int

    @property
    def slots(self) -> int:
        """Room for a translation a little longer than the width, and for where its beams differ."""
        return self.width + self.beams * (self.width // 8 + 12)


class Pool(NamedTuple):
    beams: beam.Beams
    cache: Cache
    memory: Memory


def _vacant(config: ModelConfig, shape: Shape) -> Pool:
    source = empty_cache(config, shape.rows, shape.width)
    return Pool(
        beam.begin(jnp.full(shape.rows, -1, jnp.int32), shape.beams, shape.slots, start_id=0),
        empty_cache(config, shape.rows, shape.slots),
        Memory(jnp.zeros((shape.rows, shape.width, 0), config.dtype), source.segments, source.layers),
    )


@functools.partial(jax.jit, static_argnums=0)
def encode(model: Transformer, weights: Weights, packed: Sequences) -> list[KeyValue] | None:
    """What each decoder layer attends over, for rows that hold several sources end to end."""
    return model.bind(weights.variables).remember(packed, weights.ablation).layers


@functools.partial(jax.jit, static_argnums=(0, 1))
def resize(config: ModelConfig, shape: Shape, pool: Pool | None, rows: Int[Array, " rows"]) -> Pool:
    """A pool of another shape, made of these rows. A row of -1 is vacant."""

    def fit(vacant: Array, old: Array) -> Array:
        if not old.ndim:
            return old
        kept = old[(rows, *map(slice, vacant.shape[1:]))]
        return jnp.pad(kept, [(0, new - size) for new, size in zip(vacant.shape, kept.shape, strict=True)])

    vacant = _vacant(config, shape)
    pool = vacant if pool is None else jax.tree.map(fit, vacant, pool)
    return pool._replace(beams=pool.beams._replace(done=pool.beams.done | (rows < 0)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def admit(
    shape: Shape,
    pool: Pool,
    encoded: list[KeyValue],
    arrivals: Int[Array, "rows 5"],
    count: Array | int,
    start_id: Array | int,
) -> Pool:
    """Begins `count` searches. An arrival is its row in the pool, limit, and row, start and length in `encoded`."""

    def one(index: Array, old: tuple[beam.Beams, Memory]) -> tuple[beam.Beams, Memory]:
        row, limit, source_row, start, length = arrivals[index]
        places = jnp.arange(shape.width)
        memory = Memory(
            pool.memory.hidden[:1],
            (places < length)[None].astype(jnp.int32),
            jax.tree.map(lambda x: x[source_row, None].take(start + places, axis=2, mode="clip"), encoded),
        )
        new = beam.begin(limit[None], shape.beams, shape.slots, start_id), memory
        return jax.tree.map(lambda rows, one: jax.lax.dynamic_update_slice_in_dim(rows, one, row, 0), old, new)

    beams, memory = jax.lax.fori_loop(0, count, one, (pool.beams, pool.memory))
    return Pool(beams, pool.cache, memory)  # What is left in the cache, no new beam sees.


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def proceed(model: Transformer, weights: Weights, pool: Pool, rules: beam.Rules, leave: Array | int) -> Pool:
    """Searches until at most `leave` rows are open, or one of them needs a larger pool."""

    def step(
        cache: Cache, tokens: Array, positions: Array, places: Array, visible: Array
    ) -> tuple[Array, Cache | None]:
        bound, target = model.bind(weights.variables), Sequences(tokens, jnp.ones_like(tokens), positions)
        hidden, written = bound.decode(
            target, pool.memory, cache._replace(places=places), visible, ablation=weights.ablation
        )
        return bound.logits(hidden), written

    return Pool(*beam.search(step, pool.beams, pool.cache, rules, leave), pool.memory)
