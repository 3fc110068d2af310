"""Linear attention with a recurrent state: --plugin=linear_attention.py --model.attention=linear"""

import flax.linen as nn
import jax.numpy as jnp

from transformer_jax import components, ops
from transformer_jax.config import ModelConfig


@components.register("attention", "linear")
class LinearAttention(nn.Module):
    """φ(Q) (φ(K)ᵀ V) / φ(Q) Σ φ(K), where φ = elu + 1 (Katharopoulos et al. 2020).

    Among the tokens that it is given it is a masked product. Of earlier ones it keeps only the sums.
    """

    config: ModelConfig

    @nn.compact
    def __call__(self, x, context):
        config = self.config

        def heads(name, width):
            projection = components.Projection(config, config.num_heads * width, ("embed", "heads"), name=name)
            return ops.split_heads(projection(x), config.num_heads).astype(jnp.float32)

        query, key = (nn.elu(heads(name, config.key_size)) + 1 for name in ("query", "key"))
        value = heads("value", config.value_size)
        value = jnp.concatenate([value, jnp.ones_like(value[..., :1])], axis=-1)  # The ones sum to the divisor.
        mixed = (query @ key.mT * context.mask) @ value

        if context.causal and not config.window:  # A sum cannot forget, so with a window the text is read again.
            sums = context.read_state(jnp.zeros((*key.shape[:2], key.shape[-1], value.shape[-1])))
            mixed += query @ sums
            context.write_state(sums + (key * (context.segments > 0)[:, None, :, None]).mT @ value)

        mixed = context.gate_heads(mixed[..., :-1] / (mixed[..., -1:] + 1e-6)).astype(x.dtype)
        return components.Projection(config, config.d_model, ("heads", "embed"), name="output")(ops.merge_heads(mixed))
