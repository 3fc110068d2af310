"""Mamba-2: a state space model, written as the linear attention that it is. Its C, B and x are query, key and value."""

import flax.linen as nn
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.components.norms import RMSNorm
from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import require
from transformer_jax.model.context import Context
from transformer_jax.model.declarations import declare
from transformer_jax.model.inputs import Stream
from transformer_jax.model.mixing import Decay, ShortConvolution, recur
from transformer_jax.model.projection import Projection
from transformer_jax.ops.attention import merge_heads, split_heads
from transformer_jax.ops.recurrences import chunked_linear_attention


@components.register("attention", "mamba2")
class Mamba2(nn.Module):
    """Sₜ = exp(-A Δₜ) Sₜ₋₁ + Δₜ Bₜᵀ xₜ and yₜ = Cₜ Sₜ + D xₜ in each head (Dao and Gu 2024). All heads share B and C.

    Attributes:
      state_size: the width of B and C.
      expand: a head's width is this many times model.d_v.
      conv_width: tokens in the convolution of x, B and C.
    """

    config: ModelConfig
    state_size: int = 64
    expand: int = 2
    conv_width: int = 4

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        config, heads = self.config, self.config.num_heads
        require(
            self.state_size > 0 and self.expand > 0,
            f"Mamba-2 cannot have a state of {self.state_size} and expand by {self.expand}.",
            "Give a mamba2.state_size and a mamba2.expand of 1 or more.",
        )
        width = self.expand * heads * config.value_size

        def convolved(name: str, features: int, axis: str | None) -> Array:
            projected = Projection(config, features, ("embed", axis), name=name)(x)
            convolution = ShortConvolution(self.conv_width, biased=True, name=f"{name}_convolution")
            return nn.silu(convolution(projected, context))

        query = convolved("query", self.state_size, None)[:, None]
        key = convolved("key", self.state_size, None)[:, None]
        value = split_heads(convolved("value", width, "heads"), heads)
        step, log_decay = Decay(config, name="decay")(x)

        y = recur(chunked_linear_attention, context, query, key, step[..., None] * value, log_decay)
        y += self.param("skip", declare(nn.initializers.ones, "scale"), (heads,))[:, None, None] * value
        gate = Projection(config, width, ("embed", "heads"), name="gate")(x)
        y = RMSNorm(config.norm_epsilon, name="norm")(merge_heads(context.gate_heads(y)) * nn.silu(gate))
        return Projection(config, config.d_model, ("heads", "embed"), name="output")(y.astype(x.dtype))
