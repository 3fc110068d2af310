"""What a model costs in arithmetic, and what known chips can do."""

import math
from typing import NamedTuple

from transformer_jax.config import Config
from transformer_jax.model.parameters import flatten, parameter_shapes


class Chip(NamedTuple):
    flops: float  # The vendor's peak for dense bfloat16 products.
    memory: int


# By the start of JAX's `device_kind`, the longer names first.
CHIPS = {
    "TPU v4": Chip(275e12, 32 << 30),
    "TPU v5 lite": Chip(197e12, 16 << 30),
    "TPU v5": Chip(459e12, 95 << 30),
    "TPU v6 lite": Chip(918e12, 32 << 30),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40 << 30),
    "NVIDIA A100": Chip(312e12, 80 << 30),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 80 << 30),
    "NVIDIA H200": Chip(989e12, 141 * 10**9),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for name, chip in CHIPS.items() if device_kind.startswith(name)), None)


def flops_per_token(config: Config) -> int:
    """Of training on one target token and as much source, in full rows (Chowdhery et al. 2022, appendix B).

    A multiply-add is two operations, and the backward pass costs twice the forward. Recomputation does not count.
    """
    model = config.model
    shapes = flatten(parameter_shapes(model))
    matrices = sum(math.prod(leaf.shape) for name, leaf in shapes.items() if name.endswith("kernel"))
    attentions = model.encoder_layers + model.decoder_layers * (2 if model.has_encoder else 1)
    mixing = attentions * model.num_heads * (model.key_size + model.value_size) * config.data.max_length
    return 6 * (matrices + model.vocab_size * model.d_model + mixing)
