"""Feed-forward blocks: `__call__(x, context)`."""

import flax.linen as nn

from transformer_jax import components
from transformer_jax.config import ModelConfig
from transformer_jax.model.building import build, is_gated, shaped_like
from transformer_jax.model.context import Context
from transformer_jax.model.inputs import Stream
from transformer_jax.model.projection import Projection


@components.register("mlp", "dense")
class Dense(nn.Module):
    """f(x W₁ + b₁) W₂ + b₂ (Vaswani et al. 2017, eq. 2), or its gated form."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream, context: Context) -> Stream:
        config = self.config
        up = Projection(config, config.d_ff, name="up")(x)
        gate = {"gate": Projection(config, config.d_ff, name="gate")(x)} if is_gated(config) else {}
        inner = shaped_like(up, build("activation", config, name="activation")(up, **gate), "activation", config)
        self.sow("intermediates", "activations", inner)
        inner = context.dropout(inner, config.activation_dropout)
        return Projection(config, config.d_model, ("mlp", "embed"), name="down")(inner)
