"""What training minimises: a loss for each token, or their sum under `weights`."""

from jaxtyping import Array

from transformer_jax import components
from transformer_jax.config.fields import require
from transformer_jax.ops import losses


@components.register("objective", "cross_entropy")
def cross_entropy(
    hidden: Array,
    output: losses.Output,
    labels: Array,
    weights: Array,
    label_smoothing: float,
    chunk_tokens: int,
    z_loss: float = 0.0,
) -> Array:
    """Cross-entropy with label smoothing (Vaswani et al. 2017, section 5.4).

    Args:
      z_loss: the weight of (log Σ exp(logits))², which keeps the logits from drifting (Chowdhery et al. 2022).
    """
    require(z_loss >= 0, f"cross_entropy.z_loss cannot be {z_loss}.", "Give 0 or more, such as 1e-4.")
    return losses.cross_entropy(hidden, output, labels, weights, label_smoothing, chunk_tokens, z_loss)
