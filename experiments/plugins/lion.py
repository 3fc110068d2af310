"""A stock Optax optimizer: --plugin=lion.py --train.optimizer=lion --lion.b2=0.98"""

import optax

from transformer_jax import components


@components.register("optimizer", "lion")
def lion(learning_rate, weight_decay, decay_mask, b1: float = 0.9, b2: float = 0.99):
    """The sign of the momentum (Chen et al. 2023). It wants a lower rate than Adam."""
    return optax.lion(learning_rate, b1, b2, weight_decay=weight_decay, mask=decay_mask)
