"""Components that are wrong, each in one way."""

import flax.linen as nn
import jax.numpy as jnp
import optax

from transformer_jax import components, ops


class OneHead(nn.Module):
    @nn.compact
    def __call__(self, x, context):
        query, key, value = (nn.Dense(x.shape[-1])(x)[:, None] for _ in range(3))
        return ops.dot_product_attention(query, *self.seen(key, value, context))[:, 0]


@components.register("attention", "clairvoyant")
class Clairvoyant(OneHead):
    def seen(self, key, value, context):
        return key, value, ops.segment_mask(context.segments, context.segments)


@components.register("attention", "porous")
class Porous(OneHead):
    def seen(self, key, value, context):
        return key, value, jnp.tri(key.shape[2], dtype=bool)[None, None]


@components.register("attention", "drifting")
class Drifting(nn.Module):
    """A running sum, whose state decays between calls and not within one."""

    @nn.compact
    def __call__(self, x, context):
        value = nn.Dense(x.shape[-1])(x)
        before = context.read_state(jnp.zeros_like(value[:, 0]))
        context.write_state(0.99 * before + (value * (context.segments > 0)[..., None]).sum(1))
        return context.mask[:, 0] @ value + before[:, None]


@components.register("block", "chunk_mean")
class ChunkMean(nn.Module):
    """From the second chunk on, a token gets the mean of its own chunk."""

    @nn.compact
    def __call__(self, x, context):
        chunk, segments = context.positions // 64, context.segments
        seen = (segments[:, :, None] == segments[:, None]) & (chunk[:, :, None] == chunk[:, None])
        return x + (seen & (chunk[:, None] > 0)) / 64 @ nn.Dense(x.shape[-1])(x)


@components.register("mlp", "border")
class Border(nn.Module):
    """Only in training, the last token of each 32 reads the id of the next one, and no gradient shows it."""

    def __call__(self, x, context):
        is_last = (context.positions % 32 == 31) & (context.rng() is not None)
        return x + jnp.where(is_last, jnp.roll(context.tokens, -1, 1), 0)[..., None] * jnp.arange(x.shape[-1]) / 99


@components.register("mlp", "steep")
class Steep(nn.Module):
    @nn.compact
    def __call__(self, x, context):
        return jnp.sqrt(nn.Dense(x.shape[-1])(x) * 0)


@components.register("mlp", "gregarious")
class Gregarious(nn.Module):
    def __call__(self, x, context):
        self.sow("losses", "all_rows", jnp.full(len(x), x.mean() ** 2))
        return x


@components.register("mlp", "lumped")
class Lumped(nn.Module):
    def __call__(self, x, context):
        self.sow("losses", "one_number", x.mean())
        return x


@components.register("mlp", "thin")
class Thin(nn.Module):
    def __call__(self, x, context):
        return x[..., :1]


@components.register("activation", "misspelt")
def misspelt(x):
    return jnp.maximun(x, 0)


@components.register("optimizer", "uphill")
def uphill(learning_rate):
    return optax.scale(learning_rate)


@components.register("schedule", "negative")
def negative(progress):
    return 0.5 - progress
