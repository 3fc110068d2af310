"""What a layer's components are told beside their input, and their way to the cache."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.config.fields import require
from transformer_jax.model.inputs import Gates, KeyValue, LayerCache, Memory
from transformer_jax.ops.caches import write
from transformer_jax.ops.dropout import RowKeys, dropout, fold

Mask = Bool[Array, "batch 1 q k"]
Handed = dict[str, Array]  # What the first layers hand on to the later ones, by name.
Bias = Float[Array, "batch heads q k"] | None


class StackInputs(NamedTuple):
    """What a stack gives alike to all its layers of one kind."""

    tokens: Int[Array, "batch q"]
    segments: Int[Array, "batch q"]
    positions: Int[Array, "batch q"]
    rng: RowKeys | None
    mask: Mask
    bias: Bias
    rotation: Any  # The parameters of the position scheme's `rotate`.
    memory: Memory | None = None
    memory_mask: Mask | None = None
    # While decoding: where the new tokens go, and how they see all slots.
    slot: Int[Array, ""] | Int[Array, "batch q"] | None = None
    cache_mask: Mask | None = None
    cache_bias: Bias = None


class LayerInputs(NamedTuple):
    """What one layer is given for itself."""

    number: Int[Array, ""] | int
    gates: Gates | None
    cache: LayerCache | None = None
    projected_memory: KeyValue | None = None


@dataclasses.dataclass
class Record:
    """What a layer's components have put in the cache or hand on, and which parts of their context they use."""

    handed: Handed = dataclasses.field(default_factory=dict)
    cache: LayerCache = dataclasses.field(default_factory=lambda: LayerCache([], []))
    asked: set[str] = dataclasses.field(default_factory=set)
    states_read: int = 0


@dataclasses.dataclass
class Context:
    """The second argument of an attention, an MLP and a block.

    A row may hold several sequences end to end, and then padding. While decoding, the input holds only the new tokens.
    An attention that calls neither `kv_cache` nor `write_state` is given all tokens again at each step instead.

    Attributes:
      causal: true in the decoder.
    """

    causal: bool
    _stack: StackInputs
    _layer: LayerInputs
    _rotate: Callable[[Array], Array]
    _rng: RowKeys | None
    _record: Record = dataclasses.field(default_factory=Record)
    _draws: int = 0

    @property
    def tokens(self) -> Int[Array, "batch length"]:
        """The ids of the input's tokens."""
        return self._stack.tokens

    @property
    def segments(self) -> Int[Array, "batch length"]:
        """Which sequence of its row each token belongs to, counted from 1. Padding is 0."""
        return self._stack.segments

    @property
    def positions(self) -> Int[Array, "batch length"]:
        """Each token's place in its own sequence."""
        return self._stack.positions

    @property
    def layer(self) -> Int[Array, ""] | int:
        """Counted from 0. Under `model.scan_layers` it is an array."""
        return self._layer.number

    @property
    def has_source(self) -> bool:
        """Whether there is an encoder's output for `CrossAttention` to look at."""
        return self._stack.memory is not None

    @property
    def mask(self) -> Mask:
        """Which of the input's tokens each may see: those of its sequence, in its window, and not after it."""
        self._record.asked.add("mask")
        return self._stack.mask

    @property
    def bias(self) -> Bias:
        """What the position scheme adds to the scores among the input's tokens, or None."""
        self._record.asked.add("bias")
        return self._stack.bias

    def rotate(self, x: Float[Array, "batch heads length d_k"]) -> Float[Array, "batch heads length d_k"]:
        """Queries or keys as the position scheme changes them. Most schemes leave them alone."""
        self._record.asked.add("rotate")
        return self._rotate(x)

    def gate_heads(self, x: Float[Array, "batch heads length d_v"]) -> Float[Array, "batch heads length d_v"]:
        """Zeroes the heads that `--mask_heads` names."""
        self._record.asked.add("gate_heads")
        gates = self._layer.gates
        return x if gates is None else x * gates.self_heads[: x.shape[1], None, None].astype(x.dtype)

    def from_first_layers(self, name: str, x: Float[Array, "*shape"], count: int = 1) -> Float[Array, "count *shape"]:
        """What each of the stack's first `count` layers gives here under this name. A layer still to come has zeros."""
        kept = self._record.handed.get(name, jnp.zeros((count, *x.shape), x.dtype))
        require(
            kept.shape == (count, *x.shape),
            f"The first layers hand on {name!r} in the shape {kept.shape[1:]}, and a later one has {x.shape}.",
            "Give all these layers the same sizes.",
        )
        is_own = jnp.expand_dims(jnp.arange(count) == self.layer, range(1, kept.ndim))
        self._record.handed[name] = jnp.where(is_own, x, kept)
        return self._record.handed[name]

    def rng(self) -> RowKeys | None:
        """New Threefry key data for each row, [batch 2], whatever the split over devices. Outside training, None."""
        self._draws += 1
        return self._rng if self._draws == 1 else fold(self._rng, 1000 + self._draws)

    def dropout(self, x: Float[Array, "batch *shape"], rate: float) -> Float[Array, "batch *shape"]:
        """In training, zeroes a share of the elements and scales up the rest."""
        return dropout(x, rate, self.rng())

    def at(self, site: int) -> "Context":
        """The same context with random bits of its own, which do not depend on what is drawn elsewhere."""
        return dataclasses.replace(self, _rng=fold(self._rng, site), _draws=0)

    def kv_cache(self, *new: Float[Array, "batch heads length width"]) -> tuple[Any, ...]:
        """`key, value, mask, bias = context.kv_cache(key, value)`: the same arrays for all tokens so far.

        It takes any number of arrays. The mask and the bias are those of the input's tokens against all of them.
        """
        self._record.asked |= {"mask", "bias"}
        require(
            all(x.ndim == 4 and x.shape[::2] == self.segments.shape for x in new),
            f"kv_cache was given the shapes {[x.shape for x in new]}.",
            "Give it arrays of [batch, heads, length, width].",
        )
        stack, kept = self._stack, self._record.cache.slots
        if self._layer.cache is None or stack.slot is None:
            kept += new
            return *new, stack.mask, stack.bias
        old = self._layer.cache.slots[len(kept) :]
        written = [write(slots, x, stack.slot, axis=2) for slots, x in zip(old, new, strict=False)]
        kept += written
        return *written, stack.cache_mask, stack.cache_bias

    def read_state(self, initial: Any) -> Any:
        """What `write_state` was given for the tokens before these, or `initial`. Arrays have the batch first."""
        self._record.states_read += 1
        if self._layer.cache is None:
            return initial

        def one(first: Array, kept: Array) -> Array:
            return jnp.where(jnp.expand_dims(self.positions[:, 0] == 0, range(1, kept.ndim)), first, kept)

        return jax.tree.map(one, initial, self._layer.cache.states[self._record.states_read - 1])

    def write_state(self, state: Any) -> None:
        """Keeps the state after the input's last real token. While decoding, a row is one sequence and its padding."""
        require(
            all(x.shape[:1] == self.segments.shape[:1] for x in jax.tree.leaves(state)),
            "write_state was given an array whose first axis is not the batch.",
            "Keep a state for each row.",
        )
        self._record.cache.states.append(state)
