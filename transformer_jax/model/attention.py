"""Multi-head attention (Vaswani et al. 2017, section 3.2.2): what self-attention and cross-attention share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.config import ModelConfig
from transformer_jax.model.building import build, is_diagnosed
from transformer_jax.model.context import Bias, Context, Mask
from transformer_jax.model.inputs import KeyValue, Stream
from transformer_jax.model.projection import Projection
from transformer_jax.ops import kernels
from transformer_jax.ops.attention import attention_scores, attention_weights, merge_heads, mix_values, split_heads
from transformer_jax.ops.blockwise_attention import Drop, dropout_by_block, recomputed
from transformer_jax.ops.dropout import dropout
from transformer_jax.ops.norms import soft_cap

# From this many scores a head, the backward pass computes them again rather than keep those of every layer.
_RECOMPUTE_FROM = 1024 * 1024


class MultiHeadAttention(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.make_projections(self.config.biases)

    @nn.nowrap
    def make_projections(self, qkv_biases: bool) -> None:
        config = self.config
        self.query = Projection(config, config.num_heads * config.key_size, ("embed", "heads"), qkv_biases)
        self.key = Projection(config, config.kv_heads * config.key_size, ("embed", "heads"), qkv_biases)
        self.value = Projection(config, config.kv_heads * config.value_size, ("embed", "heads"), qkv_biases)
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
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Mask,
        bias: Bias,
        context: Context,
        source: Array | None = None,
        *,
        scale: float = 0.0,
        cap: float = 0.0,
        sinks: Array | None = None,
    ) -> Float[Array, "batch heads q d_v"]:
        """softmax(Q Kᵀ / √d_k + bias) V over the visible keys. `source` is their segments, in cross-attention."""
        config, rng = self.config, context.rng()
        scale, kernel = scale or config.score_scale, config.attention_kernel
        if changes_scores := bool(cap) or sinks is not None:
            context._record.asked.add("scores")
        is_watched = self.is_mutable_collection("intermediates") or is_diagnosed(self)
        if changes_scores or is_diagnosed(self) or context._layer.cache is not None:
            kernel = "xla"
        if kernel == "splash":
            causal, window = (context.causal, config.window) if source is None else (False, 0)
            return kernels.splash_attention(query * scale, key, value, context.segments, source, causal, window)
        if kernel == "cudnn":
            return kernels.cudnn_attention(query * scale, key, value, mask)

        def attend(query: Array, mask: Mask, bias: Bias, drop: Drop) -> tuple[Array, Array, Array]:
            scores = attention_scores(query, key, scale)
            scores = soft_cap(scores, cap) if cap else scores
            if bias is not None:
                scores += bias
            weights = attention_weights(scores, mask, sinks)
            return scores, weights, mix_values(drop(weights), value)

        rate, is_long = config.attention_dropout, query.shape[2] * key.shape[2] >= _RECOMPUTE_FROM
        if is_long and not is_watched:
            return recomputed(lambda *inputs: attend(*inputs)[2], query, mask, bias, rate, rng)
        drop = dropout_by_block if is_long else dropout
        scores, weights, mixed = attend(query, mask, bias, lambda weights: drop(weights, rate, rng))
        seen = {"queries": query, "keys": key, "values": value, "scores": scores, "weights": weights, "mask": mask}
        for name, array in seen.items():
            self.sow("intermediates", name, array)
        if is_diagnosed(self):
            self.sow("diagnostics", "largest_score", jnp.max(scores, (1, 3), where=mask, initial=-jnp.inf))
            self.sow("diagnostics", "attention_entropy", jax.scipy.special.entr(weights).sum(-1).mean(1))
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
