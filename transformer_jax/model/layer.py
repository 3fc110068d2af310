"""One layer of a stack: the chosen block, with its context. The block's parameters lie directly in the layer."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import require
from transformer_jax.model.building import build, chosen, is_diagnosed, shaped_like
from transformer_jax.model.context import Context, Handed, LayerInputs, Record, StackInputs
from transformer_jax.model.declarations import SURVEYING
from transformer_jax.model.inputs import LayerCache, Stream
from transformer_jax.model.positions import acts_by
from transformer_jax.ops.dropout import fold

# What goes from layer to layer. Nothing is handed on while the parameters are made.
Carry = tuple[Stream, Handed | None]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class LayerInfo:
    """What a layer does with its context. It is learnt by tracing it, so no component has to declare it.

    Attributes:
      cache: the shapes of what it keeps of one token.
      asked: the parts of the context that it uses.
    """

    cache: LayerCache
    asked: frozenset[str]


class Layer(nn.Module):
    config: ModelConfig
    causal: bool

    def setup(self) -> None:
        self.block = build("block", self.config)
        nn.share_scope(self, self.block)

    def __call__(self, carry: Carry, own: LayerInputs, shared: StackInputs) -> tuple[Carry, LayerCache | None]:
        """Returns the new stream, and this layer's part of the cache if it was given one."""
        config, (x, handed) = self.config, carry

        def rotate(x: jax.Array) -> Any:
            if not acts_by("rotate", config):
                return x
            scheme = build("positions", config, parent=None)
            return scheme.apply({"params": shared.rotation}, x, shared.positions, method="rotate")

        record = Record(dict(handed or {}))
        context = Context(self.causal, shared, own, rotate, fold(shared.rng, own.number), record)
        entering = nn.with_logical_constraint(x, ("batch", "length", "stream"))
        x = shaped_like(x, self.block(entering, context), "block", config)
        if own.gates is not None:
            x = jnp.where(own.gates.layers > 0, x, entering)
        self.sow("intermediates", "output", x)
        if is_diagnosed(self):
            self.sow("diagnostics", "activations", jnp.mean(x.astype(jnp.float32) ** 2, axis=-1))

        if SURVEYING.get():
            require(
                not context.has_source or "cross_attention" in self.variables.get("params", {}),
                f"The {chosen('block', config)} never looks at the encoder's output.",
                'Where context.has_source, call components.CrossAttention(config, name="cross_attention") in it.',
            )
            shapes = jax.tree.map(lambda kept: jax.ShapeDtypeStruct(kept.shape, kept.dtype), record.cache)
            self.sow("habits", "habits", LayerInfo(shapes, frozenset(record.asked)))
        return (x, None if handed is None else record.handed), None if own.cache is None else record.cache
