"""Multi-token prediction (Gloeckle et al. 2024): a second head also predicts the token after the next.

transformer-jax ablate --preset=modern --plugin=experiments/plugins/multi_token.py --vary=train.objective=multi_token
"""

import flax.linen as nn
import jax.numpy as jnp

from transformer_jax import components, ops


def following(x):
    """Each token's right neighbour, and 0 at the row's end."""
    return jnp.pad(x[:, 1:], [(0, 0), (0, 1)])


@components.register("objective", "multi_token")
class MultiToken(nn.Module):
    """Cross-entropy of the next token, and of the one after it.

    Attributes:
      weight: of the second loss.
    """

    weight: float = 0.3

    @nn.compact
    def __call__(self, hidden, output, labels, weights, context, label_smoothing):
        head = hidden + nn.Dense(hidden.shape[-1], dtype=hidden.dtype, name="head")(nn.gelu(hidden))
        in_document = following(context.segments) == context.segments
        first = ops.cross_entropy(hidden, output, labels, weights, label_smoothing)
        second = ops.cross_entropy(head, output, following(labels), following(weights) * in_document, label_smoothing)
        return first + self.weight * second
