"""The encoder or the decoder: positions, masks, and layers one after another."""

import operator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from transformer_jax.config import ModelConfig
from transformer_jax.model.block import Block, Own, Shared, Stream
from transformer_jax.model.initializers import table_initializer
from transformer_jax.model.inputs import Cache, Gates, KeyValue, Memory, Sequences, View
from transformer_jax.model.layers import Norm
from transformer_jax.ops.caches import write
from transformer_jax.ops.dropout import RowKeys, dropout, fold
from transformer_jax.ops.masks import causal_mask, distances, segment_mask, window_mask
from transformer_jax.ops.positions import POSITION_SCHEMES


class Stack(nn.Module):
    """`depth` blocks. The decoder is the causal one."""

    config: ModelConfig
    depth: int
    causal: bool

    def setup(self) -> None:
        config = self.config
        self.scheme = POSITION_SCHEMES[config.positions]._asdict()
        shape = self.scheme["table_shape"]
        self.table = shape and self.param("positions", table_initializer(config, "positions"), shape(config))
        block: Any = nn.remat(Block, prevent_cse=not config.scan_layers) if config.remat else Block
        if config.scan_layers:
            axes: Any = {"params": 0, "intermediates": 0}
            scanned = nn.scan(block, variable_axes=axes, split_rngs={"params": True}, in_axes=(0, nn.broadcast))
            self.layers = scanned(config, self.causal)
        else:
            self.layer = [block(config, self.causal) for _ in range(self.depth)]
        if config.has_final_norm:
            self.final_norm = Norm(config)

    def __call__(
        self,
        x: Stream,
        sequences: Sequences,
        keys: RowKeys | None,
        gates: Gates | None,
        memory: Memory | None = None,
        cache: Cache | None = None,
        visible: jax.Array | None = None,
    ) -> tuple[Stream, Cache | None]:
        config = self.config
        self.sow("intermediates", "embeddings", x)
        if embed := self.scheme["embed"]:
            x += embed(sequences.positions, self.table, config)
        x = dropout(x.astype(config.dtype), config.dropout, fold(keys, 0))
        self.sow("intermediates", "input", x)

        if cache is not None:
            cache = cache._replace(
                segments=write(cache.segments, sequences.segments, cache.slot, axis=1),
                positions=write(cache.positions, sequences.positions, cache.slot, axis=1),
            )
        cross_view = None
        if memory is not None:
            cross_view = View(
                segment_mask(sequences.segments, memory.segments),
                sequences.segments,
                sequences.positions,
                memory=memory,
            )
        shared = Shared(self._self_view(sequences, cache, visible), cross_view, fold(keys, 1))

        if config.scan_layers:
            if cache is not None:
                raise ValueError("Cached decoding needs model.scan_layers=False. The parameters are the same.")
            x, _ = self.layers(x, Own(jnp.arange(self.depth), gates), shared)
        else:
            seen = []
            for number, block in enumerate(self.layer):
                own = Own(
                    number,
                    gates=jax.tree.map(operator.itemgetter(number), gates),
                    past=cache.layers[number] if cache else None,
                    memory=memory.layers[number] if memory and memory.layers else None,
                )
                x, key_value = block(x, own, shared)
                seen.append(key_value)
            if cache is not None:
                cache = cache._replace(layers=seen, filled=cache.filled + x.shape[1], places=None)
        return self.finish(x), cache

    def finish(self, x: Stream) -> Stream:
        return self.final_norm(x) if self.config.has_final_norm else x

    def project_memory(self, hidden: Stream) -> list[KeyValue]:
        return [block.cross_attention.project(hidden) for block in self.layer]

    def _self_view(self, queries: Sequences, cache: Cache | None, visible: jax.Array | None) -> View:
        config, keys = self.config, cache or queries
        mask = segment_mask(queries.segments, keys.segments)
        if self.causal:
            mask &= causal_mask(queries.positions, keys.positions)
        if config.window:
            mask &= window_mask(queries.positions, keys.positions, config.window)
        if visible is not None:
            mask &= visible[:, None]
        bias = None
        if scheme_bias := self.scheme["bias"]:
            bias = scheme_bias(distances(queries.positions, keys.positions), self.causal, self.table, config)
            self.sow("intermediates", "position_bias", bias)
        return View(mask, queries.segments, queries.positions, bias, slot=cache.slot if cache else None)
