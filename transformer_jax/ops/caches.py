"""Writing to a key/value cache. Under jit it happens in place."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def write(cache: Array, new: Array, slot: Int[Array, ""] | Int[Array, "batch q"], axis: int) -> Array:
    """`cache` with `new` along `axis`: from one slot on in all rows, or each token at a slot of its own.

    >>> write(jnp.zeros((2, 3), int), jnp.array([[7], [8]]), jnp.array([[2], [0]]), axis=1).tolist()
    [[0, 0, 7], [8, 0, 0]]
    """
    if jnp.ndim(slot) == 0:

        def as_slice() -> Array:
            return jax.lax.dynamic_update_slice_in_dim(cache, new, slot, axis)

        if new.shape[axis] > 1:
            return as_slice()
        # A CPU would merge a slice's update into each of its readers, and give each a copy of the cache.
        return jax.lax.platform_dependent(
            cpu=lambda: write(cache, new, jnp.full((len(new), 1), slot), axis), default=as_slice
        )
    # Every leading axis is indexed: XLA would transpose the whole cache to skip one.
    *leading, _ = jnp.indices(new.shape[: axis + 1], sparse=True)
    return cache.at[(*leading, jnp.expand_dims(slot, range(1, axis)))].set(new, unique_indices=True)
