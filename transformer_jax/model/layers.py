"""The smallest modules: a projection, a norm and the feed-forward block."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.config import ModelConfig
from transformer_jax.model.initializers import matrix_initializer
from transformer_jax.ops.activations import ACTIVATIONS
from transformer_jax.ops.dropout import RowKeys, dropout
from transformer_jax.ops.norms import NORMS
from transformer_jax.ops.products import inner_products


class Projection(nn.Module):
    """x W + b."""

    config: ModelConfig
    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "*shape d"]) -> Float[Array, "*shape features"]:
        kernel = self.param("kernel", matrix_initializer(self.config, str(self.name)), (x.shape[-1], self.features))
        y = inner_products(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype).T, x.dtype)
        if self.config.biases:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """The config's normalisation, then a learned scale. A layer norm has a bias too."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "*shape d"]) -> Float[Array, "*shape d"]:
        config = self.config
        y = NORMS[config.norm](x, config.norm_epsilon) * self.param("scale", nn.initializers.ones, x.shape[-1:])
        if config.biases and config.norm == "layer":
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return jnp.asarray(y, x.dtype)


class FeedForward(nn.Module):
    """f(x W₁ + b₁) W₂ + b₂ (Vaswani et al. 2017, eq. 2), or its gated form."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length d_model"], keys: RowKeys | None
    ) -> Float[Array, "batch length d_model"]:
        config = self.config
        function, gated = ACTIVATIONS[config.activation]
        up = Projection(config, config.d_ff, name="up")(x)
        inner = function(Projection(config, config.d_ff, name="gate")(x)) * up if gated else function(up)
        self.sow("intermediates", "activations", inner)
        return Projection(config, config.d_model, name="down")(dropout(inner, config.activation_dropout, keys))
