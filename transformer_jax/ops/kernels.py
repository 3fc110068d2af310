"""Fused attention kernels, which never write the matrix of weights to memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.ops.mesh import BATCH_AXES, on_mesh

_BLOCK = 128


def _pad(x: Array, axis: int, length: int) -> Array:
    return jnp.pad(x, [(0, length - size if index == axis else 0) for index, size in enumerate(x.shape)])


def block_size(length: int) -> int:
    """The largest of 512, 256 and 128 that divides a length. The kernel's own 128 leaves a TPU waiting for memory."""
    return math.gcd(length, 4 * _BLOCK)


def splash_attention(
    query: Float[Array, "batch heads q d_k"],
    key: Float[Array, "batch kv_heads k d_k"],
    value: Float[Array, "batch kv_heads k d_v"],
    query_segments: Int[Array, "batch q"],
    key_segments: Int[Array, "batch k"] | None,
    causal: bool,
    window: int,
) -> Float[Array, "batch heads q d_v"]:
    """Pallas's TPU kernel, on queries that are scaled already. `key_segments` is None in self-attention.

    Off a TPU it runs in Pallas's interpreter, which is slow and meant for tests.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import, and rarely needed.

    length = query.shape[2]
    q = -(-length // _BLOCK) * _BLOCK
    # The kernel forbids a query that sees nothing, so cross-attention gets at least one key of padding.
    k = q if key_segments is None else (key.shape[2] // _BLOCK + 1) * _BLOCK
    mask: splash.Mask
    if window:
        mask = splash.LocalMask((q, k), (window - 1, 0 if causal else window - 1), offset=0)
    else:
        mask = splash.CausalMask((q, k)) if causal else splash.FullMask((q, k))

    sizes = dict.fromkeys(["block_q", "block_q_dkv", "block_q_dq"], block_size(q))
    sizes |= dict.fromkeys(
        ["block_kv", "block_kv_compute", "block_kv_dkv", "block_kv_dkv_compute", "block_kv_dq"], block_size(k)
    )
    options: Any = {"block_sizes": splash.BlockSizes(**sizes), "head_shards": 1, "q_seq_shards": 1}  # type: ignore[arg-type]

    def on_one_device(query: Array, key: Array, value: Array, segments: splash.SegmentIds) -> Array:
        def run(interpret: bool) -> Array:
            masks = splash.MultiHeadMask([mask] * query.shape[1])
            kernel = splash.make_splash_mha(masks, interpret=interpret, **options)
            return jax.vmap(kernel)(query, key, value, segments)

        return jax.lax.platform_dependent(tpu=lambda: run(False), default=lambda: run(True))

    attend = on_one_device
    if on_mesh():
        rows, heads = PartitionSpec(BATCH_AXES), PartitionSpec(BATCH_AXES, "tensor")
        attend = jax.shard_map(attend, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)
    key_segments = query_segments if key_segments is None else key_segments
    segments = splash.SegmentIds(_pad(query_segments, 1, q), _pad(key_segments, 1, k))
    return attend(_pad(query, 2, q), _pad(key, 2, k), _pad(value, 2, k), segments)[:, :, :length]


def cudnn_attention(
    query: Float[Array, "batch heads q d"],
    key: Float[Array, "batch kv_heads k d"],
    value: Float[Array, "batch kv_heads k d"],
    mask: Bool[Array, "batch 1 q k"],
) -> Float[Array, "batch heads q d"]:
    """cuDNN's GPU kernel, on queries that are scaled already. Off a GPU, JAX's own version of the same call."""
    length, (q, k) = query.shape[2], (size + size % 2 for size in mask.shape[2:])  # It takes only even lengths.
    query, key, value = (_pad(x, 2, size).swapaxes(1, 2) for x, size in [(query, q), (key, k), (value, k)])
    mask = _pad(_pad(mask, 2, q), 3, k)
    mask |= ~mask.any(-1, keepdims=True)  # Padding sees everything, so that no row is empty.
    mixed = jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, implementation="cudnn" if jax.default_backend() == "gpu" else "xla"
    )
    return mixed.swapaxes(1, 2)[:, :, :length]
