"""Linear attention with a decay, and the delta rule. Each stands twice: as its paper's recurrence, and in chunks.

A head keeps a matrix S, which maps keys to values. The recurrence updates it token by token. The chunked form gives the
same result from a few matrix products for each chunk of tokens, and is the one to train with.

All four functions take the same arguments, compute in float32, and return the outputs and the last state.

    query, key   [batch heads length d_k]. With 1 in place of heads, all heads share them.
    value        [batch heads length d_v]
    log_decay    [batch heads length]: log α, from -∞ to 0.
    beta         [batch heads length]: β, in the delta rule alone.
    segments     [batch length]: the state returns to 0 where a new document begins. Padding, 0, leaves it as it is.
    state        [batch heads d_k d_v]: S before the first token, whose document it belongs to. By default 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from transformer_jax.ops.masks import document_starts

Keys = Float[Array, "batch #heads length d_k"]
Values = Float[Array, "batch heads length d_v"]
Gate = Float[Array, "batch heads length"]
Segments = Int[Array, "batch length"]
State = Float[Array, "batch heads d_k d_v"]

_FORGET = -200.0  # In float32 its exponential is exactly 0. Unlike -∞, it can be subtracted from itself.


def linear_attention(
    query: Keys, key: Keys, value: Values, log_decay: Gate, segments: Segments | None = None, state: State | None = None
) -> tuple[Values, State]:
    """Sₜ = αₜ Sₜ₋₁ + kₜᵀ vₜ and oₜ = qₜ Sₜ, the state space model of Mamba-2 (Dao and Gu 2024).

    >>> ones = jnp.ones((1, 1, 3, 1))
    >>> linear_attention(ones, ones, ones, jnp.zeros((1, 1, 3)), jnp.array([[1, 1, 2]]))[0].ravel().tolist()
    [1.0, 2.0, 1.0]
    """

    def token(state: Array, q: Array, k: Array, v: Array, log_decay: Array, is_real: Array) -> tuple[Array, Array]:
        state = jnp.exp(log_decay) * state + k.mT @ (is_real * v)
        return state, q @ state

    return _scan(token, 1, query, key, value, log_decay, jnp.ones_like(log_decay), segments, state)


def delta_rule(
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gate,
    beta: Gate,
    segments: Segments | None = None,
    state: State | None = None,
) -> tuple[Values, State]:
    """Sₜ = αₜ (I - βₜ kₜᵀ kₜ) Sₜ₋₁ + βₜ kₜᵀ vₜ and oₜ = qₜ Sₜ, the gated delta rule (Yang et al. 2025).

    It moves what the state holds for a key towards the new value. It is stable for keys of length 1 and β up to 2.
    """

    def token(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
        state = jnp.exp(log_decay) * state
        state = state + k.mT @ (beta * (v - k @ state))
        return state, q @ state

    return _scan(token, 1, query, key, value, log_decay, beta, segments, state)


def chunked_linear_attention(
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gate,
    segments: Segments | None = None,
    state: State | None = None,
    chunk: int = 0,
) -> tuple[Values, State]:
    """`linear_attention`, `chunk` tokens at a time. 0 chooses the size that is fastest for the heads' width."""
    if (size := chunk or _chunk_size(key)) == 1:
        return linear_attention(query, key, value, log_decay, segments, state)

    def tokens(state: Array, q: Array, k: Array, v: Array, log_decay: Array, is_real: Array) -> tuple[Array, Array]:
        return _write_and_read(state, q, k, is_real * v, _decays(log_decay))

    return _scan(tokens, size, query, key, value, log_decay, jnp.ones_like(log_decay), segments, state)


def chunked_delta_rule(
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gate,
    beta: Gate,
    segments: Segments | None = None,
    state: State | None = None,
    chunk: int = 0,
) -> tuple[Values, State]:
    """`delta_rule`, `chunk` tokens at a time. 0 chooses the size that is fastest for the heads' width.

    It is linear attention that writes uᵢ = βᵢ (vᵢ - αᵢ kᵢ Sᵢ₋₁) in place of vᵢ. Since Sᵢ₋₁ holds the u of the chunk's
    earlier tokens, the u of a chunk solve a triangular system.
    """
    if (size := chunk or _chunk_size(key)) == 1:
        return delta_rule(query, key, value, log_decay, beta, segments, state)

    def tokens(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
        decays = _decays(log_decay)
        from_earlier_tokens = beta * decays.between * (k @ k.mT)
        errors = beta * (v - decays.from_start * (k @ state))
        u = solve_triangular(from_earlier_tokens, errors, lower=True, unit_diagonal=True)
        return _write_and_read(state, q, k, u, decays)

    return _scan(tokens, size, query, key, value, log_decay, beta, segments, state)


class _Decays(NamedTuple):
    """The products of α over stretches of a chunk."""

    from_start: Float[Array, "batch heads chunk 1"]  # Up to and with token i.
    between: Float[Array, "batch heads chunk chunk"]  # After token j, up to and with token i. 0 if j comes later.
    to_end: Float[Array, "batch heads chunk 1"]  # After token j.


def _decays(log_decay: Float[Array, "batch heads chunk 1"]) -> _Decays:
    # Sums of logarithms, as a quotient of products could be 0 / 0. A difference of two large sums would lose its small
    # terms to rounding, so the terms' sixteenths, which add up exactly, are summed apart from their remainders.
    coarse = jnp.round(16 * jax.lax.stop_gradient(log_decay)) / 16
    coarse, fine = jnp.cumsum(coarse, axis=2), jnp.cumsum(log_decay - coarse, axis=2)
    between = (coarse - coarse.mT) + (fine - fine.mT)
    to_end = (coarse[:, :, -1:] - coarse) + (fine[:, :, -1:] - fine)
    is_earlier = jnp.tri(log_decay.shape[2], dtype=bool)
    return _Decays(jnp.exp(coarse + fine), jnp.exp(jnp.where(is_earlier, between, _FORGET)), jnp.exp(to_end))


def _write_and_read(state: Array, q: Array, k: Array, v: Array, decays: _Decays) -> tuple[Array, Array]:
    """A token reads the state from before its chunk, and attends to the chunk's tokens up to itself."""
    output = decays.from_start * (q @ state) + (decays.between * (q @ k.mT)) @ v
    return decays.from_start[:, :, -1:] * state + k.mT @ (decays.to_end * v), output


def _chunk_size(key: Array) -> int:
    """A chunk's own work grows with its size. It does not repay for a narrow head, or in a step of decoding."""
    length, width = key.shape[2:]
    return 1 if width < 16 else min(max(width // 2, 16), 64, length)


def _scan(
    step: Callable[..., tuple[Array, Array]],
    size: int,
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gate,
    beta: Gate,
    segments: Segments | None,
    state: State | None,
) -> tuple[Values, State]:
    """Calls `step(state, q, k, v, log α, β)` on `size` tokens at a time, with each as [batch heads size width]."""
    batch, heads, length, width = value.shape
    size = min(size, length)
    log_decay = jnp.maximum(log_decay, _FORGET)
    if segments is not None:
        # A document's first token forgets everything. Padding neither forgets nor writes.
        is_real = (segments > 0)[:, None]
        log_decay = jnp.where(document_starts(segments)[:, None], _FORGET, jnp.where(is_real, log_decay, 0))
        beta = jnp.where(is_real, beta, 0)

    def in_pieces(x: Array) -> Array:
        x = jnp.pad(x.astype(jnp.float32), [(0, 0), (0, 0), (0, -length % size), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, x.shape[3]), 2, 0)

    pieces = [in_pieces(x) for x in (query, key, value, log_decay[..., None], beta[..., None])]
    first = jnp.zeros((batch, heads, key.shape[-1], width)) if state is None else state.astype(jnp.float32)
    # The backward pass keeps only the states, and computes each step again. On a CPU that is also faster.
    recomputed = jax.checkpoint(lambda state, piece: step(state, *piece), prevent_cse=False)
    last, outputs = jax.lax.scan(recomputed, first, pieces)
    return jnp.moveaxis(outputs, 0, 2).reshape(batch, heads, -1, width)[:, :, :length], last
