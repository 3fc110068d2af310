"""Whole layers: `__call__(x, context)`. A block makes its parts with `build`."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp

from transformer_jax import components
from transformer_jax.config import ModelConfig
from transformer_jax.model.attention import CrossAttention
from transformer_jax.model.building import build, shaped_like
from transformer_jax.model.context import Context
from transformer_jax.model.declarations import declare
from transformer_jax.model.inputs import Stream


class _Block(nn.Module):
    config: ModelConfig

    @nn.nowrap
    def sublayers(self, context: Context) -> Iterator[tuple[nn.Module, int]]:
        """Each with the site of its random bits."""
        yield build("attention", self.config, name="self_attention"), 0
        if context.has_source:
            yield CrossAttention(self.config, name="cross_attention"), 2
        if self.config.feed_forward:
            yield build("mlp", self.config, name="feed_forward"), 4

    @nn.nowrap
    def normed(self, x: Stream, name: str) -> Stream:
        return shaped_like(x, build("norm", self.config, name=name)(x), "norm", self.config)

    @nn.nowrap
    def update(self, module: nn.Module, site: int, x: Stream, context: Context) -> Stream:
        """f(x), or f(Norm(x)) under pre-norm, or Norm(f(Norm(x))) in a sandwich (Ding et al. 2021)."""
        config, kind = self.config, "mlp" if module.name == "feed_forward" else "attention"
        entering = x if config.norm_placement == "post" else self.normed(x, f"{module.name}_norm")
        y = shaped_like(x, module(entering, context.at(site)), kind, config)
        y = self.normed(y, f"{module.name}_output_norm") if config.norm_placement == "sandwich" else y
        self.sow("intermediates", f"{module.name}_update", y)
        return context.at(site + 1).dropout(y, config.dropout)

    @nn.nowrap
    def joined(self, x: Stream, update: Stream, name: str) -> Stream:
        """x + update, and under post-norm the norm of that."""
        x = x + update if self.config.residual else update
        return self.normed(x, name) if self.config.norm_placement == "post" else x

    @nn.nowrap
    def in_turn(self, x: Stream, context: Context) -> Stream:
        for module, site in self.sublayers(context):
            x = self.joined(x, self.update(module, site, x, context), f"{module.name}_norm")
        return x


@components.register("block", "sequential")
class Sequential(_Block):
    """Self-attention, cross-attention if there is an encoder, then the MLP (Vaswani et al. 2017, section 3.1)."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        return self.in_turn(x, context)


@components.register("block", "parallel_residual")
class ParallelResidual(_Block):
    """x + Attention(Norm(x)) + MLP(Norm(x)), as in GPT-NeoX (Black et al. 2022, section 2.1.2)."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        first, *others = (self.update(module, site, x, context) for module, site in self.sublayers(context))
        return self.joined(x, sum(others, first), "sum_norm")


@components.register("block", "skips")
class Skips(_Block):
    """The sequential block, with skips as in a U-Net: of n layers, a late one's input xᵢ gains wᵢ · xₙ₋₁₋ᵢ.

    The learned weights w start at 1, as in modded-nanogpt.
    """

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        depth = self.config.decoder_layers if context.causal else self.config.encoder_layers
        weight = self.param("skip", declare(nn.initializers.ones, "scale"), ())
        early, partner = context.from_first_layers("inputs", x, max(1, depth // 2)), depth - 1 - context.layer
        skipped = jnp.take(early, partner, axis=0, mode="clip")
        return self.in_turn(x + jnp.where(partner < context.layer, weight, 0).astype(x.dtype) * skipped, context)
