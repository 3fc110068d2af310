"""A mixture of experts with a balancing loss: --plugin=experts.py --model.mlp=experts --experts.count=8"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from transformer_jax import components
from transformer_jax.config import ModelConfig


@components.register("mlp", "experts")
class Experts(nn.Module):
    """A router sends each token to a few of several MLPs. For brevity all are computed, and the FLOP count says so.

    Attributes:
      count: experts in a layer.
      chosen: experts that a token is sent to.
      balance: weight of the balancing loss.
    """

    config: ModelConfig
    count: int = 4
    chosen: int = 2
    balance: float = 0.01

    @nn.compact
    def __call__(self, x, context):
        width, d_ff = x.shape[-1], self.config.d_ff
        init = nn.initializers.xavier_uniform(batch_axis=0)
        up = self.param(
            "up", components.declare(init, "matrix", ("experts", "embed", "mlp")), (self.count, width, d_ff)
        )
        down = self.param(
            "down", components.declare(init, "matrix", ("experts", "mlp", "embed")), (self.count, d_ff, width)
        )

        odds = nn.softmax(nn.Dense(self.count, use_bias=False, name="router")(x))
        sent = jax.nn.one_hot(jax.lax.top_k(odds, self.chosen)[1], self.count).sum(-2)
        gates = odds * sent / (odds * sent).sum(-1, keepdims=True)

        # The loss of Fedus et al. 2022, eq. 4. The load is a row's own, so that no split over devices changes it.
        real = context.segments[..., None] > 0
        load = (sent * real).sum(1, keepdims=True) / (self.chosen * jnp.maximum(real.sum(1, keepdims=True), 1))
        self.sow("losses", "balance", self.balance * self.count * (load * odds).sum(-1))
        self.sow("metrics", "busiest_share", load.max((1, 2)))

        inner = nn.gelu(jnp.einsum("bld,edf->blef", x, up.astype(x.dtype)))
        return jnp.einsum("blef,efd->bld", inner * gates[..., None].astype(x.dtype), down.astype(x.dtype))
