"""Skips from every layer to every later one: --plugin=dense_skips.py --model.stack=dense_skips"""

import flax.linen as nn

from transformer_jax import components


@components.register("stack", "dense_skips")
class DenseSkips(nn.Module):
    """Each layer's output gains a learned share of the embeddings and of each earlier output. The shares start at 0."""

    @nn.compact
    def __call__(self, x, layers, context):
        earlier = [x]
        for number, layer in enumerate(layers):
            shares = self.param(f"shares_{number}", nn.initializers.zeros, (len(earlier),))
            output = layer(x)
            x = output + sum(share * one for share, one in zip(shares, earlier, strict=True))
            earlier.append(output)
        return x
