"""One layer of the encoder or the decoder (Vaswani et al. 2017, section 3.1)."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.config import ModelConfig
from transformer_jax.model.attention import Attention
from transformer_jax.model.inputs import Gates, KeyValue, View
from transformer_jax.model.layers import FeedForward, Norm
from transformer_jax.ops.dropout import RowKeys, dropout, fold

Stream = Float[Array, "batch length d_model"]


class Shared(NamedTuple):
    """What all layers of a stack are given alike."""

    self_view: View
    cross_view: View | None
    keys: RowKeys | None


class Own(NamedTuple):
    """What one layer is given for itself."""

    number: Int[Array, ""] | int
    gates: Gates | None
    past: KeyValue | None = None
    memory: KeyValue | None = None


class Block(nn.Module):
    """Self-attention, cross-attention if there is an encoder to look at, and the feed-forward block."""

    config: ModelConfig
    causal: bool

    def setup(self) -> None:
        config = self.config
        self.self_attention, self.self_attention_norm = Attention(config, self.causal), Norm(config)
        if self.causal and config.has_encoder:
            self.cross_attention, self.cross_attention_norm = Attention(config), Norm(config)
        if config.feed_forward:
            self.feed_forward, self.feed_forward_norm = FeedForward(config), Norm(config)

    def __call__(self, x: Stream, own: Own, shared: Shared) -> tuple[Stream, KeyValue | None]:
        """Returns the new stream, and this layer's part of the cache if it was given one."""
        x = entering = nn.with_logical_constraint(x, ("batch", "length", "stream"))
        keys = fold(shared.keys, own.number)
        self_gates, cross_gates, layer_gate = own.gates or (None, None, None)

        y, seen = self.self_attention(
            self._enter("self_attention", x), shared.self_view, own.past, self_gates, fold(keys, 0)
        )
        x = self._leave("self_attention", x, y, fold(keys, 1))
        if shared.cross_view is not None:
            y, _ = self.cross_attention(
                self._enter("cross_attention", x), shared.cross_view, own.memory, cross_gates, fold(keys, 2)
            )
            x = self._leave("cross_attention", x, y, fold(keys, 3))
        if self.config.feed_forward:
            y = self.feed_forward(self._enter("feed_forward", x), fold(keys, 4))
            x = self._leave("feed_forward", x, y, fold(keys, 5))

        if layer_gate is not None:
            x = jnp.where(layer_gate > 0, x, entering)
        self.sow("intermediates", "output", x)
        return x, None if own.past is None else seen

    def _enter(self, sublayer: str, x: Stream) -> Stream:
        return getattr(self, f"{sublayer}_norm")(x) if self.config.norm_placement == "pre" else x

    def _leave(self, sublayer: str, x: Stream, y: Stream, keys: RowKeys | None) -> Stream:
        """x + Dropout(y), and under post-norm the norm of that."""
        self.sow("intermediates", f"{sublayer}_update", y)
        y = dropout(y, self.config.dropout, keys)
        x = x + y if self.config.residual else y
        return getattr(self, f"{sublayer}_norm")(x) if self.config.norm_placement == "post" else x
