"""Gated DeltaNet: a state of fixed size, which forgets at a learned rate and overwrites what it holds for a key."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.components.norms import RMSNorm
from transformer_jax.config import ModelConfig
from transformer_jax.model.context import Context
from transformer_jax.model.inputs import Stream
from transformer_jax.model.mixing import Decay, ShortConvolution, recur
from transformer_jax.model.projection import Projection
from transformer_jax.ops.attention import merge_heads, split_heads
from transformer_jax.ops.recurrences import chunked_delta_rule


def _unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


@components.register("attention", "gated_deltanet")
class GatedDeltaNet(nn.Module):
    """Sₜ = αₜ (I - βₜ kₜᵀ kₜ) Sₜ₋₁ + βₜ kₜᵀ vₜ and oₜ = qₜ Sₜ in each head (Yang et al. 2025), as in Qwen3-Next.

    Attributes:
      negative_eigenvalues: β goes up to 2, so that a token can reflect the state, as parity needs (Grazzi et al. 2025).
      conv_width: tokens in the convolution of the queries, keys and values.
    """

    config: ModelConfig
    negative_eigenvalues: bool = False
    conv_width: int = 4

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        config, heads = self.config, self.config.num_heads

        def project(name: str, width: int) -> Array:
            return Projection(config, heads * width, ("embed", "heads"), name=name)(x)

        def convolved(name: str, width: int) -> Array:
            convolution = ShortConvolution(self.conv_width, name=f"{name}_convolution")
            return split_heads(nn.silu(convolution(project(name, width), context)), heads)

        query = _unit_length(convolved("query", config.key_size)) * config.key_size**-0.5
        key = _unit_length(convolved("key", config.key_size))
        value = convolved("value", config.value_size)
        _, log_decay = Decay(config, name="decay")(x)
        beta = nn.sigmoid(project("beta", 1).astype(jnp.float32)).mT
        if self.negative_eigenvalues:
            beta *= 2

        y = recur(chunked_delta_rule, context, query, key, value, log_decay, beta)
        y = RMSNorm(config.norm_epsilon, name="norm")(y).astype(x.dtype)
        y *= nn.silu(split_heads(project("gate", config.value_size), heads))
        return Projection(config, config.d_model, ("heads", "embed"), name="output")(merge_heads(context.gate_heads(y)))
