"""Position schemes. Each has one or more of `embed`, `rotate` and `bias`, as `Positions` describes them.

The rotary ones are in `rotary.py`.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.model.declarations import declare
from transformer_jax.model.initializers import table_initializer
from transformer_jax.model.positions import Positions
from transformer_jax.ops.positions import alibi_slopes, relative_buckets, sinusoids


@components.register("positions", "sinusoidal")
class Sinusoidal(Positions):
    """Sines and cosines of the position, added to the embeddings (Vaswani et al. 2017, section 3.5)."""

    d_model: int
    position_base: float
    sinusoid_layout: str

    def embed(self, positions: Array) -> Array:
        return sinusoids(positions, self.d_model, self.position_base, self.sinusoid_layout)


@components.register("positions", "learned")
class Learned(Positions):
    """A learned vector for each position, added to the embeddings."""

    d_model: int
    base_width: int
    max_positions: int
    init_scheme: str

    @nn.compact
    def embed(self, positions: Array) -> Array:
        initializer = declare(table_initializer(self.init_scheme, self.base_width), "embedding", (None, "embed"))
        return jnp.take(self.param("positions", initializer, (self.max_positions, self.d_model)), positions, axis=0)


@components.register("positions", "alibi")
class Alibi(Positions):
    """Scores fall with the distance, at a fixed slope for each head (Press et al. 2022)."""

    num_heads: int

    def bias(self, distances: Array, causal: bool) -> Array:
        return -alibi_slopes(self.num_heads)[:, None, None] * abs(distances)


@components.register("positions", "relative")
class Relative(Positions):
    """A learned bias for each head and bucket of distances (Raffel et al. 2020, section 2.1)."""

    base_width: int
    num_heads: int
    relative_buckets: int
    relative_max_distance: int
    init_scheme: str

    @nn.compact
    def bias(self, distances: Array, causal: bool) -> Array:
        initializer = declare(table_initializer(self.init_scheme, self.base_width), "embedding", (None, None))
        table = self.param("positions", initializer, (self.relative_buckets, self.num_heads))
        buckets = relative_buckets(distances[:, 0], causal, self.relative_buckets, self.relative_max_distance)
        return jnp.moveaxis(jnp.take(table, buckets, axis=0), -1, 1)


@components.register("positions", "none")
class NoPositions(Positions):
    """The model is told nothing of positions."""
