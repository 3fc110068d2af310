"""The encoder or the decoder: positions, masks, and layers one after another."""

import operator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import require
from transformer_jax.model.attention import CrossAttention
from transformer_jax.model.building import build, shaped_like
from transformer_jax.model.context import Bias, Handed, LayerInputs, Mask, StackInputs
from transformer_jax.model.inputs import Cache, Gates, KeyValue, Memory, Sequences, Stream
from transformer_jax.model.layer import Carry, Layer
from transformer_jax.model.positions import acts_by, scheme_owners
from transformer_jax.ops.caches import write
from transformer_jax.ops.dropout import RowKeys, dropout, fold
from transformer_jax.ops.masks import causal_mask, distances, segment_mask, window_mask

_STACKED: Any = dict.fromkeys(["params", "intermediates", "losses", "metrics", "diagnostics", "habits"], 0)


def scan_shape(config: ModelConfig, depth: int) -> tuple[int, int]:
    """How often a stack's pattern repeats in full, and its length. Any layers that are left over are not scanned."""
    period = min(config.period, depth)
    return depth // period if config.scan_layers else 0, period


def _layer_class(config: ModelConfig) -> Any:
    return nn.remat(Layer, prevent_cse=not config.scan_layers) if config.remat else Layer


def _require_begun(before: Carry, after: Carry) -> None:
    """For any layer but the first, which would otherwise be taken to have handed on zeros."""
    for name in (after[1] or {}).keys() - (before[1] or {}).keys():
        require(False, f"A layer takes {name!r} from the first, which hands on none.", "Begin its pattern with it on.")


class _Period(nn.Module):
    """The layers of one period, which is what a scan repeats."""

    config: ModelConfig
    causal: bool

    @nn.compact
    def __call__(self, carry: Carry, own: LayerInputs, shared: list[StackInputs]) -> tuple[Carry, None]:
        for place, inputs in enumerate(shared):
            layer = _layer_class(self.config)(self.config.layer(place), self.causal, name=f"place_{place}")
            after, _ = layer(carry, jax.tree.map(operator.itemgetter(place), own), inputs)
            _require_begun(carry, after)
            carry = after
        return carry, None


class Stack(nn.Module):
    """`depth` layers. The decoder is the causal one."""

    config: ModelConfig
    depth: int
    causal: bool

    def setup(self) -> None:
        config, (repeats, period) = self.config, scan_shape(self.config, self.depth)
        self.owners = scheme_owners(config)[:period]
        self.scheme = {str(place): build("positions", config.layer(place)) for place in set(self.owners)}
        self.rotation = {str(place): build("positions", config.layer(place)) for place in set(self.owners)}
        nn.share_scope(self, self.scheme["0"])
        if repeats:
            scanned = nn.scan(
                _Period if period > 1 else _layer_class(config),
                variable_axes=_STACKED,
                split_rngs={"params": True},
                in_axes=(0, nn.broadcast),
                metadata_params={nn.PARTITION_NAME: "layers"},
            )
            self.layers: Any = scanned(config if period > 1 else config.layer(0), self.causal)
        unrolled = range(repeats * period, self.depth)
        self.layer = {str(number): _layer_class(config)(config.layer(number), self.causal) for number in unrolled}
        if (last := config.layer(self.depth - 1)).has_final_norm:
            self.final_norm = build("norm", last)

    def __call__(
        self,
        x: Stream,
        sequences: Sequences,
        rng: RowKeys | None,
        gates: Gates | None,
        memory: Memory | None = None,
        cache: Cache | None = None,
        visible: jax.Array | None = None,
    ) -> tuple[Stream, Cache | None]:
        config, (repeats, period) = self.config, scan_shape(self.config, self.depth)
        self.sow("intermediates", "embeddings", x)
        if acts_by("embed", config.layer(0)):
            x += self.scheme["0"].embed(sequences.positions)
        x = dropout(x.astype(config.dtype), config.layer(0).dropout, fold(rng, 0))
        self.sow("intermediates", "input", x)

        if cache is not None:
            if config.scan_layers:
                raise ValueError("Cached decoding needs model.scan_layers=False. The parameters are the same.")
            cache = cache._replace(
                segments=write(cache.segments, sequences.segments, cache.slot, axis=1),
                positions=write(cache.positions, sequences.positions, cache.slot, axis=1),
            )
        shared = [self._inputs(place, sequences, fold(rng, 1), memory, cache, visible) for place in range(period)]

        own = LayerInputs(jnp.arange(self.depth), gates)
        carry = x, None if self.is_initializing() else self._room_to_hand_on(x, shared[0]) if repeats else {}
        if repeats and period == 1:
            carry, _ = self.layers(carry, own, shared[0])
        elif repeats:
            by_period = jax.tree.map(lambda a: a[: repeats * period].reshape(repeats, period, *a.shape[1:]), own)
            carry, _ = self.layers(carry, by_period, shared)
        kept = []
        for number in range(repeats * period, self.depth):
            own = LayerInputs(
                number,
                gates=jax.tree.map(operator.itemgetter(number), gates),
                cache=cache.layers[number] if cache else None,
                projected_memory=memory.layers[number] if memory and memory.layers else None,
            )
            after, layer_cache = self.layer[str(number)](carry, own, shared[number % period])
            _require_begun(carry if number else after, after)
            carry = after
            kept.append(layer_cache)
        if cache is not None:
            cache = cache._replace(layers=kept, filled=cache.filled + x.shape[1], places=None)
        return self.finish(carry[0]), cache

    @nn.nowrap
    def _room_to_hand_on(self, x: Stream, shared: StackInputs) -> Handed:
        """A scan must know beforehand what its first layer will hand on."""
        layer, stacked = (
            Layer(self.config.layer(0), self.causal, parent=None),
            self.variables["params"].get("layers", {}),
        )

        def handed() -> Any:
            parameters = jax.tree.map(operator.itemgetter(0), stacked.get("place_0", stacked))
            return layer.apply({"params": parameters}, (x, {}), LayerInputs(0, None), shared)[0][1]

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(handed))

    def finish(self, x: Stream) -> Stream:
        last = self.config.layer(self.depth - 1)
        return shaped_like(x, self.final_norm(x), "norm", last) if last.has_final_norm else x

    def project_memory(self, hidden: Stream) -> list[KeyValue]:
        def project(number: int) -> Any:
            variables = {"params": self.variables["params"][f"layer_{number}"]["cross_attention"]}
            attention = CrossAttention(self.config.layer(number), parent=None)
            return attention.apply(variables, hidden, method="keys_and_values")

        return [project(number) for number in range(self.depth)]

    def schemes(self) -> tuple[Any, Any]:
        """The first layer's position scheme: for `embed` and `bias`, and for `rotate`."""
        return self.scheme["0"], self.rotation["0"]

    def _inputs(
        self,
        place: int,
        sequences: Sequences,
        rng: RowKeys | None,
        memory: Memory | None,
        cache: Cache | None,
        visible: jax.Array | None,
    ) -> StackInputs:
        config, rotation = self.config.layer(place), self.rotation[str(self.owners[place])]
        if self.is_initializing() and acts_by("rotate", config):
            batch, length = sequences.positions.shape
            rotation.rotate(jnp.zeros((batch, config.num_heads, length, config.key_size)), sequences.positions)
        mask, bias = self._mask_and_bias(place, sequences, sequences)
        if bias is not None and not self.has_variable("intermediates", "position_bias"):
            self.sow("intermediates", "position_bias", bias)
        turning = rotation.variables.get("params", {})
        inputs = StackInputs(*sequences, rng, mask, bias, turning)
        if memory is not None:
            inputs = inputs._replace(memory=memory, memory_mask=segment_mask(sequences.segments, memory.segments))
        if cache is not None:
            mask, bias = self._mask_and_bias(place, sequences, cache)
        mask = mask if visible is None else mask & visible[:, None]
        return (
            inputs._replace(slot=cache.slot, cache_mask=mask, cache_bias=bias) if cache else inputs._replace(mask=mask)
        )

    def _mask_and_bias(self, place: int, queries: Sequences, keys: Sequences | Cache) -> tuple[Mask, Bias]:
        config, scheme = self.config.layer(place), self.scheme[str(self.owners[place])]
        mask = segment_mask(queries.segments, keys.segments)
        if self.causal:
            mask &= causal_mask(queries.positions, keys.positions)
        if config.window:
            mask &= window_mask(queries.positions, keys.positions, config.window)
        if not acts_by("bias", config):
            return mask, None
        return mask, scheme.bias(distances(queries.positions, keys.positions), self.causal)
