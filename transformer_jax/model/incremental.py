"""Decoding a few tokens at a time: how the cache is read and written around the one forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.model.inputs import Ablation, Cache, LayerCache, Memory, Sequences, Stream
from transformer_jax.ops.caches import write


def with_new_tokens(cache: Cache | None, new: Sequences) -> Cache | None:
    """The cache with the segments and positions of the new tokens in their slots, so that masks cover them."""
    if cache is None:
        return None
    return cache._replace(
        segments=write(cache.segments, new.segments, cache.slot, axis=1),
        positions=write(cache.positions, new.positions, cache.slot, axis=1),
    )


class CacheUpdate:
    """One layer's part of the cache, before and after the new tokens. Arrays are known by the order of their use.

    Outside decoding there is no `old`, and `new` only shows what the layer would keep.
    """

    def __init__(self, old: LayerCache | None, slot: Array | None) -> None:
        self.old, self.slot, self.new = old, slot, LayerCache([], [])

    def extend(self, x: Array) -> Array:
        """The new tokens' part of an array, among that of all tokens so far."""
        if self.old is not None and self.slot is not None:
            x = write(self.old.slots[len(self.new.slots)], x, self.slot, axis=2)
        self.new.slots.append(x)
        return x

    def next_state(self, initial: Any, begins: Array) -> tuple[int, Any]:
        """The index of one more state, and its value, which is `initial` in the rows where a text `begins`."""
        index = len(self.new.states)
        self.new.states.append(None)
        if self.old is None:
            return index, initial

        def choose(first: Array, kept: Array) -> Array:
            return jnp.where(jnp.expand_dims(begins, range(1, kept.ndim)), first, kept)

        return index, jax.tree.map(choose, initial, self.old.states[index])


def read_again(
    model: Any, new: Sequences, memory: Memory | None, cache: Cache, ablation: Ablation | None
) -> tuple[Stream, Cache]:
    """For a bound `Transformer` whose layers keep nothing: the new tokens join the old ones, and it runs on all."""
    batch, slots = cache.segments.shape
    places = jnp.where(new.segments > 0, new.positions, -1)
    rows, free = jnp.arange(batch)[:, None], jnp.where(places < 0, slots, places)
    tokens = jnp.asarray(cache.tokens).at[rows, free].set(new.tokens, mode="drop")
    unbound, variables = model.clone(parent=None), model.variables

    def read(length: int) -> Stream:
        real = jnp.arange(length) <= places.max(-1, keepdims=True)
        text = Sequences(tokens[:, :length] * real, real.astype(jnp.int32), jnp.arange(length) * real)
        hidden, _ = unbound.bind(variables).decode(text, memory, ablation=ablation)
        return hidden[rows, places.clip(0)]

    short = min(slots, 32)  # Most sentences end early, and should not pay for every slot.
    hidden = jax.lax.cond(places.max() < short, lambda: read(short), lambda: read(slots))
    return hidden, cache._replace(tokens=tokens, places=None)
