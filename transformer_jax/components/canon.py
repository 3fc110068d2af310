"""Canon layers, which let each token borrow from the few before it at almost no cost."""

from transformer_jax import components
from transformer_jax.model.context import Context
from transformer_jax.model.inputs import Stream
from transformer_jax.model.mixing import ShortConvolution
from transformer_jax.model.transformer import Block


@components.register("block", "canon")
class Canon(Block):
    """The sequential block, in which attention and the MLP read x + Convolution(x), after the norm (Allen-Zhu 2025).

    Attributes:
      conv_width: tokens in the convolution.
    """

    conv_width: int = 4

    def self_attention(self, x: Stream, context: Context) -> Stream:
        x += ShortConvolution(self.conv_width, name="self_attention_canon")(x, context)
        return super().self_attention(x, context)

    def feed_forward(self, x: Stream, context: Context) -> Stream:
        x += ShortConvolution(self.conv_width, name="feed_forward_canon")(x, context)
        return super().feed_forward(x, context)
