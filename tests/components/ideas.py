"""A plugin with a component of every kind that a run can use."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from transformer_jax import components, ops
from transformer_jax.config import ModelConfig


@components.register("activation", "leaky")
def leaky(x, slope: float = 0.1):
    return nn.leaky_relu(x, slope)


@components.register("mlp", "narrow")
class Narrow(nn.Module):
    """An MLP of plain Flax.

    Attributes:
      width: of its inside.
    """

    config: ModelConfig
    width: int = 16

    @nn.compact
    def __call__(self, x, context):
        inner = nn.gelu(nn.Dense(self.width)(x))
        self.sow("losses", "size", 1e-3 * (inner**2).mean(-1))
        self.sow("metrics", "active", (inner > 0).mean(-1))
        return nn.Dense(x.shape[-1])(inner)


@components.register("mlp", "counting")
class Counting(nn.Module):
    """Sows what a test can work out by hand."""

    weight: float = 1.0

    def __call__(self, x, context):
        self.sow("losses", "place", self.weight * jnp.where(context.segments > 0, context.positions, jnp.nan))
        self.sow("metrics", "layer", jnp.full(len(x), context.layer))
        return x


@components.register("mlp", "assorted")
class Assorted(nn.Module):
    @nn.compact
    def __call__(self, x, context):
        zeros = nn.initializers.zeros
        self.param("odd", zeros, (301, 301))
        self.param("gain", zeros, (x.shape[-1],))
        self.param("table", components.declare(zeros, "embedding", ("vocab", None)), (6, 4))
        self.param("boxed", nn.with_logical_partitioning(zeros, ("mlp", "embed")), (8, 8))
        return nn.DenseGeneral((2, x.shape[-1]))(x).sum(-2)


@components.register("attention", "averaging")
class Averaging(nn.Module):
    """It keeps no cache."""

    @nn.compact
    def __call__(self, x, context):
        return ops.attention_weights(jnp.zeros(context.mask.shape), context.mask)[:, 0] @ nn.Dense(x.shape[-1])(x)


@components.register("norm", "tanh")
class Tanh(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(self.param("alpha", nn.initializers.ones, ()) * x)


@components.register("positions", "stretched")
class Stretched(components.Positions):
    num_heads: int

    @nn.compact
    def rotate(self, x, positions):
        return ops.rotate(x * self.param("gain", nn.initializers.ones, x.shape[-1:]), positions).astype(x.dtype)

    @nn.compact
    def bias(self, distances, causal):
        return -self.param("slopes", nn.initializers.ones, (self.num_heads, 1, 1)) * jnp.log1p(abs(distances))


@components.register("block", "abreast")
class Abreast(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x, context):
        y = components.build("norm", self.config)(x)
        x += components.build("attention", self.config)(y, context) + components.build("mlp", self.config)(y, context)
        if context.has_source:
            x += components.CrossAttention(self.config, name="cross_attention")(y, context)
        return x


@components.register("optimizer", "sign")
def sign(learning_rate):
    return optax.sign_sgd(learning_rate)


@components.register("optimizer", "noisy")
def noisy(learning_rate):
    """Its state holds a random key and bfloat16."""
    return optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(0)), optax.adam(learning_rate, mu_dtype=jnp.bfloat16))


@components.register("schedule", "halving")
def halving(progress, when: Literal["early", "late"] = "early"):
    return jnp.where(progress < (0.25 if when == "early" else 0.75), 1, 0.5)


@components.register("objective", "plain")
def plain(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
