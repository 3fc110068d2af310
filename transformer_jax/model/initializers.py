"""The initial weights of each scheme in `model.init`."""

from flax.linen import initializers
from jax.nn.initializers import Initializer

from transformer_jax.config import ModelConfig

_GPT2_DEVIATION = 0.02


def matrix_initializer(config: ModelConfig, depth: int, writes_to_stream: bool, makes_queries: bool) -> Initializer:
    """For a projection in a stack of `depth` layers."""
    if config.init == "gpt2":
        # Those that write to the residual stream shrink with depth (Radford et al. 2019, section 2.3).
        return initializers.normal(_GPT2_DEVIATION * ((2 * depth) ** -0.5 if writes_to_stream else 1))
    stands_in_for_scale = config.init == "compensated" and makes_queries and not config.attention_scale
    return initializers.variance_scaling(1 / config.key_size if stands_in_for_scale else 1, "fan_avg", "uniform")


def table_initializer(init: str, d_model: int, unscaled_tokens: bool = False) -> Initializer:
    """For the tables of tokens, positions and logits."""
    if init == "gpt2":
        return initializers.normal(_GPT2_DEVIATION)
    return initializers.normal(1 if init == "compensated" and unscaled_tokens else d_model**-0.5)
