"""Parts that recurrent mixers share. Each restarts at a new document, and keeps what decoding needs."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import require
from transformer_jax.model.context import Context
from transformer_jax.model.declarations import declare
from transformer_jax.model.inputs import Stream
from transformer_jax.model.projection import Projection
from transformer_jax.ops.convolution import causal_convolution


class CausalConvolution(nn.Module):
    """Each feature becomes a learned sum of its values at the last `width` tokens of the document."""

    width: int = 4
    biased: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch length d"], context: Context) -> Float[Array, "batch length d"]:
        require(self.width > 0, f"A convolution cannot have the width {self.width}.", "Give a conv_width of 1 or more.")
        batch, _, features = x.shape
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        weights = self.param("weights", declare(uniform, "scale"), (self.width, features))  # A scale for each token.
        context = context.at(0)
        earlier = context.read_state(jnp.zeros((batch, self.width - 1, features), x.dtype))
        y, latest = causal_convolution(x, weights, context.segments, earlier)
        context.write_state(latest)
        if self.biased:
            y += self.param("bias", declare(nn.initializers.zeros, "bias"), (features,))
        return y.astype(x.dtype)


class Decay(nn.Module):
    """Mamba-2's step Δ = softplus(x W + b) and decay log α = -A Δ, each as [batch heads length].

    A starts between 1 and 16, and Δ between 0.001 and 0.1, so the heads' memories last from 1 to 1,000 tokens.
    """

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Stream) -> tuple[Array, Array]:
        def first_log_rates(key: Array, shape: tuple[int, ...]) -> Array:
            return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))

        def first_biases(key: Array, shape: tuple[int, ...]) -> Array:
            step = jnp.exp(jax.random.uniform(key, shape, minval=math.log(0.001), maxval=math.log(0.1)))
            return jnp.log(jnp.expm1(step))  # The inverse of softplus.

        heads = self.config.num_heads
        log_rate = self.param("log_rate", declare(first_log_rates, "bias"), (heads,))
        bias = self.param("bias", declare(first_biases, "bias"), (heads,))
        step = nn.softplus(Projection(self.config, heads, ("embed", "heads"), biased=False, name="step")(x) + bias)
        return step.mT, (-jnp.exp(log_rate) * step).mT


def recur(
    recurrence: Callable[..., tuple[Array, Array]],
    context: Context,
    query: Array,
    key: Array,
    value: Array,
    *gates: Array,
) -> Float[Array, "batch heads length d_v"]:
    """The outputs of a recurrence such as `ops.chunked_delta_rule`, in float32. Decoding keeps its state."""
    require_decoder(context)
    context = context.at(0)
    state = context.read_state(jnp.zeros((*value.shape[:2], key.shape[-1], value.shape[-1])))
    outputs, state = recurrence(query, key, value, *gates, segments=context.segments, state=state)
    context.write_state(state)
    return outputs


def require_decoder(context: Context) -> None:
    """In an encoder, a mixer that looks only back would lose to attention for that reason alone."""
    require(
        context.causal,
        "This model.attention reads from left to right, and an encoder must look both ways.",
        "Use it in a language model, with model.encoder_layers=0.",
    )
