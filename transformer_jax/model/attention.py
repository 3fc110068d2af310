"""Multi-head attention (Vaswani et al. 2017, section 3.2.2): what self-attention and cross-attention share."""

import flax.linen as nn
from jaxtyping import Array, Float

from transformer_jax.config import ModelConfig
from transformer_jax.model.building import build
from transformer_jax.model.context import Bias, Context, Mask
from transformer_jax.model.inputs import KeyValue, Stream
from transformer_jax.model.positions import acts_by
from transformer_jax.model.projection import Projection
from transformer_jax.ops import kernels
from transformer_jax.ops.attention import attention_scores, attention_weights, merge_heads, mix_values, split_heads
from transformer_jax.ops.dropout import RowKeys, dropout
from transformer_jax.ops.recomputing import recomputed

# From this many scores a head, the backward pass computes them again rather than keep those of every layer.
_RECOMPUTE_FROM = 1024 * 1024


class MultiHeadAttention(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        self.query = Projection(config, config.num_heads * config.key_size, ("embed", "heads"))
        self.key = Projection(config, config.kv_heads * config.key_size, ("embed", "heads"))
        self.value = Projection(config, config.kv_heads * config.value_size, ("embed", "heads"))
        self.output = Projection(config, config.d_model, ("heads", "embed"))
        if config.qk_norm:
            self.query_norm, self.key_norm = build("norm", config), build("norm", config)

    def queries(self, x: Stream) -> Float[Array, "batch heads q d_k"]:
        query = split_heads(self.query(x), self.config.num_heads)
        return self.query_norm(query).astype(x.dtype) if self.config.qk_norm else query

    def keys_and_values(self, x: Stream) -> KeyValue:
        key, value = split_heads(self.key(x), self.config.kv_heads), split_heads(self.value(x), self.config.kv_heads)
        return KeyValue(self.key_norm(key).astype(x.dtype) if self.config.qk_norm else key, value)

    def attend(
        self, query: Array, key: Array, value: Array, mask: Mask, bias: Bias, context: Context, source: Array | None
    ) -> Float[Array, "batch heads q d_v"]:
        """softmax(Q Kᵀ / √d_k + bias) V over the visible keys. `source` is their segments, in cross-attention."""
        config, rng = self.config, context.rng()
        scale = config.key_size**-0.5 if config.attention_scale else 1.0
        kernel = config.attention_kernel if context._layer.cache is None else "xla"
        if kernel == "splash":
            causal, window = (context.causal, config.window) if source is None else (False, 0)
            return kernels.splash_attention(query * scale, key, value, context.segments, source, causal, window)
        if kernel == "cudnn":
            return kernels.cudnn_attention(query * scale, key, value, mask)

        def attend(query: Array, mask: Mask, bias: Bias, rng: RowKeys | None) -> tuple[Array, Array, Array]:
            scores = attention_scores(query, key, scale)
            if bias is not None:
                scores += bias
            weights = attention_weights(scores, mask)
            return scores, weights, mix_values(dropout(weights, config.attention_dropout, rng), value)

        if query.shape[2] * key.shape[2] >= _RECOMPUTE_FROM and not self.is_mutable_collection("intermediates"):
            return recomputed(lambda *inputs: attend(*inputs)[2], query, mask, bias, rng)
        scores, weights, mixed = attend(query, mask, bias, rng)
        seen = {"queries": query, "keys": key, "values": value, "scores": scores, "weights": weights, "mask": mask}
        for name, array in seen.items():
            self.sow("intermediates", name, array)
        return mixed


class CrossAttention(MultiHeadAttention):
    """The decoder's attention over the encoder's output. A block makes it with `name="cross_attention"`."""

    def __call__(self, x: Stream, context: Context) -> Stream:
        memory, mask, gates = context._stack.memory, context._stack.memory_mask, context._layer.gates
        assert memory is not None and mask is not None, "There is no encoder: ask context.has_source first."
        query = self.queries(x)
        key, value = context._layer.projected_memory or self.keys_and_values(memory.hidden)
        mixed = self.attend(query, key, value, mask, None, context, memory.segments)
        if gates is not None and gates.cross_heads is not None:
            mixed *= gates.cross_heads[: mixed.shape[1], None, None].astype(mixed.dtype)
        return self.output(merge_heads(mixed))


def kernel_obstacle(config: ModelConfig, platform: str) -> str | None:
    """Why the config's kernel cannot serve this model on this platform, or None if it can."""
    needed = {"splash": "tpu", "cudnn": "gpu"}.get(config.attention_kernel)
    if needed is None:
        return None
    if platform != needed:
        return f"it needs a {needed.upper()}"
    if needed == "gpu" and config.dtype != "bfloat16":
        return "it needs model.dtype=bfloat16"
    for layer in config.layers:
        if layer.attention_dropout:
            return "it has no model.attention_dropout"
        if acts_by("bias", layer):
            return f"it cannot add the bias of model.positions={layer.positions}"
        if needed == "gpu" and (layer.key_size != layer.value_size or layer.key_size % 8 or layer.key_size > 128):
            return "it needs model.d_k = model.d_v, a multiple of 8 up to 128"
    return None
