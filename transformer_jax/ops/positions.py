"""The mathematics of positions: sinusoids, rotations, and the slopes and buckets of biases."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def frequencies(width: int, base: float) -> np.ndarray:
    """base^(-2i / width): the angle that pair i of features turns by from one position to the next."""
    return base ** (-np.arange(0, width, 2) / width)


def _angles(positions: Int[Array, "*shape"], frequencies: np.ndarray) -> Float[Array, "*shape pairs"]:
    # Always float32: bfloat16 cannot tell position 2,000 from 2,001.
    return positions[..., None].astype(jnp.float32) * frequencies.astype(np.float32)


def _join_pairs(first: Array, second: Array, layout: str) -> Array:
    if layout == "split":
        return jnp.concatenate([first, second], axis=-1)
    return jnp.stack([first, second], axis=-1).reshape(*first.shape[:-1], -1)


def sinusoids(
    positions: Int[Array, "*shape"], width: int, base: float = 10000.0, layout: str = "interleaved"
) -> Float[Array, "*shape width"]:
    """PE(pos, 2i) = sin(pos / base^(2i/width)), and PE(pos, 2i+1) its cosine (Vaswani et al. 2017, section 3.5).

    >>> sinusoids(jnp.array([0]), 4).tolist()
    [[0.0, 1.0, 0.0, 1.0]]
    """
    angles = _angles(positions, frequencies(width, base))
    return _join_pairs(jnp.sin(angles), jnp.cos(angles), layout)


def rotate(
    x: Float[Array, "batch heads length d"],
    positions: Int[Array, "batch length"],
    base: float = 10000.0,
    layout: str = "interleaved",
) -> Float[Array, "batch heads length d"]:
    """Turns each pair of features by an angle that grows with position (Su et al. 2021, eq. 15)."""
    return rotate_at(x, positions, frequencies(x.shape[-1], base), layout)


def rotate_at(
    x: Float[Array, "batch heads length d"], positions: Int[Array, "batch length"], frequencies: np.ndarray, layout: str
) -> Float[Array, "batch heads length d"]:
    """The same at any frequencies. If there are too few, the last features stay as they are."""
    if (width := 2 * len(frequencies)) < x.shape[-1]:
        return jnp.concatenate([rotate_at(x[..., :width], positions, frequencies, layout), x[..., width:]], axis=-1)
    angles = _angles(positions, frequencies)[:, None]
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    # Joined before they meet x, these are computed once. Otherwise XLA computes them again for each head and layer.
    own, other = _join_pairs(cos, cos, layout), _join_pairs(-sin, sin, layout)
    pairs = x.reshape(*x.shape[:-1], -1, 2 if layout == "interleaved" else x.shape[-1])
    partners = jnp.roll(pairs, pairs.shape[-1] // 2, axis=-1).reshape(x.shape)
    return (x * own + partners * other).astype(x.dtype)


def alibi_slopes(heads: int) -> Float[Array, " heads"]:
    """2^(-8h/n) for n a power of two; further heads take the slopes in between (Press et al. 2022).

    >>> alibi_slopes(2).tolist()
    [0.0625, 0.00390625]
    """
    n = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, n + 1), np.arange(heads - n) + 0.5])
    return jnp.asarray(2.0 ** (-8 * steps / n), jnp.float32)


def relative_buckets(
    distance: Int[Array, "*shape"], causal: bool, buckets: int = 32, max_distance: int = 128
) -> Int[Array, "*shape"]:
    """T5's buckets: one for each near distance, logarithmic beyond (Raffel et al. 2020, section 2.1)."""
    each_way = buckets if causal else buckets // 2
    exact = each_way // 2
    # A table made in float64, since devices round a logarithm differently at the edge of a bucket.
    near = np.arange(max_distance + 1)
    share = np.log(np.maximum(near, exact) / exact) / math.log(max_distance / exact)
    far = np.minimum(exact + (share * (each_way - exact) + 1e-9).astype(int), each_way - 1)
    table = jnp.asarray(np.where(near < exact, near, far))
    if causal:
        return table[jnp.clip(-distance, 0, max_distance)]
    return table[jnp.minimum(abs(distance), max_distance)] + each_way * (distance > 0)
