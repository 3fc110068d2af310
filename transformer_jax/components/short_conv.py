"""The gated short convolution, which sees only a few neighbours. Hybrids put attention in some of their layers."""

import flax.linen as nn

from transformer_jax import components
from transformer_jax.config import ModelConfig
from transformer_jax.model.context import Context
from transformer_jax.model.inputs import Stream
from transformer_jax.model.mixing import ShortConvolution
from transformer_jax.model.projection import Projection


@components.register("attention", "short_conv")
class GatedConvolution(nn.Module):
    """q ⊙ Convolution(k ⊙ v), where q, k and v are projections of the input, as in LFM2.

    Attributes:
      conv_width: tokens in the convolution.
    """

    config: ModelConfig
    conv_width: int = 3

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        config = self.config
        query, key, value = (Projection(config, config.d_model, name=name)(x) for name in ("query", "key", "value"))
        y = query * ShortConvolution(self.conv_width, config.biases, name="convolution")(key * value, context)
        return Projection(config, config.d_model, ("mlp", "embed"), name="output")(y)
