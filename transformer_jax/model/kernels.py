"""Which models a fused attention kernel can serve."""

from transformer_jax.config import ModelConfig
from transformer_jax.model.parameters import layer_info
from transformer_jax.model.positions import acts_by


def kernel_obstacle(config: ModelConfig, platform: str) -> str | None:
    """Why the config's kernel cannot serve this model on this platform, or None if it can."""
    needed = {"splash": "tpu", "cudnn": "gpu"}.get(config.attention_kernel)
    if needed is None:
        return None
    if platform != needed:
        return f"it needs a {needed.upper()}"
    if needed == "gpu" and config.dtype != "bfloat16":
        return "it needs model.dtype=bfloat16"
    for number, layer in enumerate(config.layers):
        if "scores" in layer_info(config, "decoder", number).asked:
            return f"it cannot cap the scores of the attention {layer.attention}, or give them a sink"
        if layer.attention_dropout:
            return "it has no model.attention_dropout"
        if acts_by("bias", layer):
            return f"it cannot add the bias of model.positions={layer.positions}"
        if needed == "gpu" and layer.attention == "differential":
            return "the values of model.attention=differential are wider than its keys"
        if needed == "gpu" and (layer.key_size != layer.value_size or layer.key_size % 8 or layer.key_size > 128):
            return "it needs model.d_k = model.d_v, a multiple of 8 up to 128"
    return None
