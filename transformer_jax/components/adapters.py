"""What is added to a projection's output in a fine-tune: `__call__(x, features, projection)`."""

import re

import flax.linen as nn
from jaxtyping import Array, Float

from transformer_jax import components
from transformer_jax.config.fields import require
from transformer_jax.errors import suggest
from transformer_jax.model.declarations import declare

_PROJECTIONS = ("query", "key", "value", "output", "up", "gate", "down", "router")


@components.register("adapter", "none")
class NoAdapter(nn.Module):
    """The model's own weights are trained."""


@components.register("adapter", "lora")
class Lora(nn.Module):
    """x A B · alpha / rank, where B starts at 0 (Hu et al. 2022). It is merged into the weights when a run is loaded.

    Attributes:
      rank: the columns of A.
      alpha: scales the product.
      targets: the projections that get one, joined by + or commas.
    """

    rank: int = 8
    alpha: float = 16.0
    targets: str = "query+key+value+output+up+gate+down"

    @nn.compact
    def __call__(self, x: Float[Array, "tokens d"], features: int, projection: str) -> Float[Array, "tokens f"] | None:
        targets = [name.strip() for name in re.split("[+,]", self.targets)]
        for name in targets:
            require(name in _PROJECTIONS, f"lora.targets cannot have {name!r}.", suggest(name, _PROJECTIONS))
        require(self.rank > 0, f"lora.rank cannot be {self.rank}.", "Give 1 or more.")
        if projection not in targets:
            return None
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        a = self.param("a", declare(uniform, "matrix", ("embed", None)), (x.shape[-1], self.rank))
        b = self.param("b", declare(nn.initializers.zeros, "matrix", (None, "embed")), (self.rank, features))
        return x @ a.astype(x.dtype) @ b.astype(x.dtype) * (self.alpha / self.rank)
