"""A new linear mixer: --plugin=gated_linear.py --model.attention=gated_linear"""

import flax.linen as nn
import jax.numpy as jnp

from transformer_jax import components, ops
from transformer_jax.config import ModelConfig


@components.register("attention", "gated_linear")
class GatedLinear(nn.Module):
    """Sₜ = αₜ Sₜ₋₁ + (1 - αₜ) kₜᵀ vₜ: a moving average of the pairs, at a rate that each token and head chooses."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x, context):
        config = self.config
        x = components.ShortConvolution(width=4)(x, context)

        def heads(name, width):
            projection = components.Projection(config, config.num_heads * width, ("embed", "heads"), name=name)
            return ops.split_heads(projection(x), config.num_heads)

        query, key = heads("query", config.key_size), heads("key", config.key_size)
        log_decay = nn.log_sigmoid(heads("decay", 1).astype(jnp.float32) + 3)
        value = -jnp.expm1(log_decay) * heads("value", config.value_size)
        y = components.recur(ops.chunked_linear_attention, context, query, key, value, log_decay[..., 0])
        y = ops.merge_heads(context.gate_heads(ops.rms_norm(y))).astype(x.dtype)
        return components.Projection(config, config.d_model, ("heads", "embed"), name="output")(y)
