"""Differential attention: heads work in pairs, and one's weights are subtracted from the other's to cancel noise."""

import flax.linen as nn
import jax.numpy as jnp

from transformer_jax import components
from transformer_jax.config.fields import require
from transformer_jax.model.context import Context
from transformer_jax.model.declarations import declare
from transformer_jax.model.inputs import Stream
from transformer_jax.model.transformer import MultiHeadAttention
from transformer_jax.ops.attention import merge_heads
from transformer_jax.ops.norms import rms_norm


@components.register("attention", "differential")
class Differential(MultiHeadAttention):
    """(softmax(Q₁ K₁ᵀ / √d_k) - λ softmax(Q₂ K₂ᵀ / √d_k)) V (Ye et al. 2025), as in DiffLlama.

    Of h heads, head i pairs with head i + h/2, and the pair's V is their values side by side.
    """

    def setup(self) -> None:
        config = self.config
        require(
            config.kv_heads % 2 == 0,
            f"Differential attention pairs its heads, and has {config.kv_heads} for keys and values.",
            "Make model.num_heads and model.num_kv_heads even.",
        )
        self.make_projections(config.biases)
        self.lambdas = self.param("lambdas", declare(nn.initializers.normal(0.1), "bias"), (4, config.key_size))

    def __call__(self, x: Stream, context: Context) -> Stream:
        query = context.rotate(self.queries(x))
        key, value = self.keys_and_values(x)
        paired = jnp.concatenate(jnp.split(value, 2, axis=1), axis=-1)
        key, paired, mask, bias = context.kv_cache(context.rotate(key), paired)
        heads = self.attend(query, key, jnp.concatenate([paired, paired], axis=1), mask, bias, context)
        first, second = jnp.split(context.gate_heads(heads), 2, axis=1)

        q1, k1, q2, k2 = self.lambdas
        start = 0.8 - 0.6 * jnp.exp(-0.3 * context.layer)
        weight = jnp.exp(jnp.sum(q1 * k1)) - jnp.exp(jnp.sum(q2 * k2)) + start
        y = (1 - start) * rms_norm(first - weight * second, self.config.norm_epsilon)
        return self.output(merge_heads(y.astype(x.dtype)))
