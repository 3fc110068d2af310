"""What training minimises: a loss for each token, or their sum under `weights`."""

from jaxtyping import Array

from transformer_jax import components
from transformer_jax.ops import losses


@components.register("objective", "cross_entropy")
def cross_entropy(
    hidden: Array, output: losses.Output, labels: Array, weights: Array, label_smoothing: float, chunk_tokens: int
) -> Array:
    """Cross-entropy with label smoothing (Vaswani et al. 2017, section 5.4)."""
    return losses.cross_entropy(hidden, output, labels, weights, label_smoothing, chunk_tokens)
