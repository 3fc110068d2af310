"""Multi-head attention (Vaswani et al. 2017, section 3.2.2)."""

import flax.linen as nn
from jaxtyping import Array, Float

from transformer_jax.config import ModelConfig
from transformer_jax.model.inputs import KeyValue, View
from transformer_jax.model.layers import Norm, Projection
from transformer_jax.ops import kernels
from transformer_jax.ops.attention import attention_scores, attention_weights, merge_heads, mix_values, split_heads
from transformer_jax.ops.caches import write
from transformer_jax.ops.dropout import RowKeys, dropout
from transformer_jax.ops.positions import POSITION_SCHEMES
from transformer_jax.ops.recomputing import recomputed

# From this many scores a head, the backward pass computes them again rather than keep those of every layer.
_RECOMPUTE_FROM = 1024 * 1024


class Attention(nn.Module):
    """Self-attention, or cross-attention when the view has a memory."""

    config: ModelConfig
    causal: bool = False

    def setup(self) -> None:
        config = self.config
        self.query = Projection(config, config.num_heads * config.key_size)
        self.key = Projection(config, config.kv_heads * config.key_size)
        self.value = Projection(config, config.kv_heads * config.value_size)
        self.output = Projection(config, config.d_model)
        if config.qk_norm:
            self.query_norm, self.key_norm = Norm(config), Norm(config)

    def project(self, x: Float[Array, "batch k d_model"]) -> KeyValue:
        key, value = split_heads(self.key(x), self.config.kv_heads), split_heads(self.value(x), self.config.kv_heads)
        return KeyValue(self.key_norm(key) if self.config.qk_norm else key, value)

    def __call__(
        self,
        x: Float[Array, "batch q d_model"],
        view: View,
        cached: KeyValue | None,
        head_gates: Float[Array, " heads"] | None,
        keys: RowKeys | None,
    ) -> tuple[Float[Array, "batch q d_model"], KeyValue]:
        """Returns the output, and the keys and values that it attended over."""
        config = self.config
        query = split_heads(self.query(x), config.num_heads)
        if config.qk_norm:
            query = self.query_norm(query)

        if view.memory is not None:
            key, value = cached or self.project(view.memory.hidden)
        else:
            key, value = self.project(x)
            if turn := POSITION_SCHEMES[config.positions].turn:
                query, key = turn(query, view.positions, config), turn(key, view.positions, config)
            if cached is not None and view.slot is not None:
                key, value = write(cached.key, key, view.slot, axis=2), write(cached.value, value, view.slot, axis=2)

        mixed = self._attend(query, key, value, view, keys)
        if head_gates is not None:
            mixed *= head_gates[:, None, None].astype(mixed.dtype)
        return self.output(merge_heads(mixed)), KeyValue(key, value)

    def _attend(self, query: Array, key: Array, value: Array, view: View, keys: RowKeys | None) -> Array:
        config = self.config
        scale = config.key_size**-0.5 if config.attention_scale else 1.0
        if config.attention_kernel == "splash" and view.slot is None:
            key_segments, window = (view.memory.segments, 0) if view.memory else (None, config.window)
            return kernels.splash_attention(query * scale, key, value, view.segments, key_segments, self.causal, window)
        if config.attention_kernel == "cudnn" and view.slot is None:
            return kernels.cudnn_attention(query * scale, key, value, view.mask)

        def attend(query: Array, mask: Array, bias: Array | None, keys: RowKeys | None) -> tuple[Array, Array, Array]:
            scores = attention_scores(query, key, scale)
            if bias is not None:
                scores += bias
            weights = attention_weights(scores, mask)
            return scores, weights, mix_values(dropout(weights, config.attention_dropout, keys), value)

        if query.shape[2] * key.shape[2] >= _RECOMPUTE_FROM and not self.is_mutable_collection("intermediates"):
            return recomputed(lambda *inputs: attend(*inputs)[2], query, view.mask, view.bias, keys)
        scores, weights, mixed = attend(query, view.mask, view.bias, keys)
        seen = {"queries": query, "keys": key, "values": value, "scores": scores, "weights": weights, "mask": view.mask}
        for name, array in seen.items():
            self.sow("intermediates", name, array)
        return mixed
