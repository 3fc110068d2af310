"""The initial weights of each scheme in `model.init`."""

from flax.linen import initializers
from jax.nn.initializers import Initializer

from transformer_jax.config import ModelConfig

_GPT2_DEVIATION = 0.02


def matrix_initializer(config: ModelConfig, path: tuple[str, ...], writes_to_stream: bool) -> Initializer:
    """For the projection at `path` among the modules."""
    depth = config.encoder_layers if path[:1] == ("encoder",) else config.decoder_layers
    if config.init == "zero_outputs" and writes_to_stream:
        return initializers.zeros
    if config.init == "gpt2":
        deviation = _GPT2_DEVIATION * config.width_ratio**-0.5
        # Those that write to the residual stream shrink with depth (Radford et al. 2019, section 2.3).
        return initializers.normal(deviation * ((2 * depth) ** -0.5 if writes_to_stream else 1))
    stands_in_for_scale = config.init == "compensated" and path[-1:] == ("query",) and not config.attention_scale
    return initializers.variance_scaling(1 / config.key_size if stands_in_for_scale else 1, "fan_avg", "uniform")


def table_initializer(init: str, width: int, unscaled_tokens: bool = False) -> Initializer:
    """For the tables of tokens, positions and logits."""
    if init == "gpt2":
        return initializers.normal(_GPT2_DEVIATION)
    return initializers.normal(1 if init == "compensated" and unscaled_tokens else width**-0.5)
