"""A stock Optax optimizer: --plugin=nadamw.py --train.optimizer=nadamw --nadamw.b2=0.95"""

import optax

from transformer_jax import components


@components.register("optimizer", "nadamw")
def nadamw(learning_rate, weight_decay, decay_mask, b1: float = 0.9, b2: float = 0.99):
    """AdamW with Nesterov's momentum (Dozat 2016)."""
    return optax.nadamw(learning_rate, b1, b2, weight_decay=weight_decay, mask=decay_mask)
