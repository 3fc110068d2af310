"""The initial weights of each scheme in `model.init`."""

from flax.linen import initializers
from jax.nn.initializers import Initializer

from transformer_jax.config import ModelConfig

_GPT2_DEVIATION = 0.02


def matrix_initializer(config: ModelConfig, name: str) -> Initializer:
    """For the projection called `name`."""
    if config.init == "gpt2":
        # Those that write to the residual stream shrink with depth (Radford et al. 2019, section 2.3).
        shrink = (2 * config.decoder_layers) ** -0.5 if name in ("output", "down") else 1
        return initializers.normal(_GPT2_DEVIATION * shrink)
    stands_in_for_scale = config.init == "compensated" and name == "query" and not config.attention_scale
    return initializers.variance_scaling(1 / config.key_size if stands_in_for_scale else 1, "fan_avg", "uniform")


def table_initializer(config: ModelConfig, name: str) -> Initializer:
    """For the tables `tokens`, `positions` and `logits`."""
    if config.init == "gpt2":
        return initializers.normal(_GPT2_DEVIATION)
    stands_in_for_scale = config.init == "compensated" and name == "tokens" and not config.embedding_scale
    return initializers.normal(1 if stands_in_for_scale else config.d_model**-0.5)
