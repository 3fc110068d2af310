"""Layers that run several times with the same weights: --plugin=looped.py --model.stack=looped --looped.loops=3"""

import flax.linen as nn

from transformer_jax import components


@components.register("stack", "looped")
class Looped(nn.Module):
    """All layers in order, again and again (Dehghani et al. 2019). With one layer, a single block is shared.

    Attributes:
      loops: how often each layer runs.
    """

    loops: int = 2

    def __call__(self, x, layers, context):
        for _ in range(self.loops):
            for layer in layers:
                x = layer(x)
        return x
