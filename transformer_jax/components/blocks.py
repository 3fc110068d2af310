"""Whole layers: `__call__(x, context)`. A block makes its parts with `build`."""

import flax.linen as nn

from transformer_jax import components
from transformer_jax.config import ModelConfig
from transformer_jax.model.attention import CrossAttention
from transformer_jax.model.building import build, shaped_like
from transformer_jax.model.context import Context
from transformer_jax.model.inputs import Stream


@components.register("block", "sequential")
class Sequential(nn.Module):
    """Self-attention, cross-attention if there is an encoder, then the MLP (Vaswani et al. 2017, section 3.1)."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        config = self.config
        x = self.sublayer("attention", build("attention", config, name="self_attention"), x, context, site=0)
        if context.has_source:
            x = self.sublayer("attention", CrossAttention(config, name="cross_attention"), x, context, site=2)
        if config.feed_forward:
            x = self.sublayer("mlp", build("mlp", config, name="feed_forward"), x, context, site=4)
        return x

    @nn.nowrap
    def sublayer(self, kind: str, module: nn.Module, x: Stream, context: Context, site: int) -> Stream:
        """Norm(x + Dropout(Sublayer(x))), or under pre-norm x + Dropout(Sublayer(Norm(x)))."""
        config, norm = self.config, build("norm", self.config, name=f"{module.name}_norm")
        entering = shaped_like(x, norm(x), "norm", config) if config.norm_placement == "pre" else x
        y = shaped_like(x, module(entering, context.at(site)), kind, config)
        self.sow("intermediates", f"{module.name}_update", y)
        y = context.at(site + 1).dropout(y, config.dropout)
        x = x + y if config.residual else y
        return shaped_like(x, norm(x), "norm", config) if config.norm_placement == "post" else x
