"""Self-attention: `__call__(x, context)`."""

from transformer_jax import components
from transformer_jax.config import ModelConfig
from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.context import Context
from transformer_jax.model.inputs import Stream
from transformer_jax.ops.attention import merge_heads


@components.register("attention", "dot_product")
class DotProduct(MultiHeadAttention):
    """softmax(Q Kᵀ / √d_k) V in each head (Vaswani et al. 2017, section 3.2)."""

    config: ModelConfig

    def __call__(self, x: Stream, context: Context) -> Stream:
        query = context.rotate(self.queries(x))
        key, value = self.keys_and_values(x)
        key, value, mask, bias = context.kv_cache(context.rotate(key), value)
        mixed = self.attend(query, key, value, mask, bias, context, source=None)
        return self.output(merge_heads(context.gate_heads(mixed)))
