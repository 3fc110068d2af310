"""The three places at which a position scheme can act, and the schemes of one stack."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float, Int

from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import require
from transformer_jax.model.building import chosen


class Positions(nn.Module):
    """A position scheme overrides one or more of these methods. One that makes parameters is marked `@nn.compact`.

    The encoder and the decoder each have their own parameters, which all their layers share.
    """

    def embed(self, positions: Int[Array, "batch length"]) -> Float[Array, "batch length d_model"]:
        """What is added to the embeddings."""
        raise NotImplementedError

    def rotate(
        self, x: Float[Array, "batch heads length d_k"], positions: Int[Array, "batch length"]
    ) -> Float[Array, "batch heads length d_k"]:
        """The queries or keys of self-attention, changed by their positions."""
        raise NotImplementedError

    def bias(self, distances: Int[Array, "batch 1 q k"], causal: bool) -> Float[Array, "batch heads q k"]:
        """What is added to the scores of self-attention. The distance to an earlier key is negative."""
        raise NotImplementedError


def acts_by(method: str, config: ModelConfig) -> bool:
    """Whether a layer's scheme has `embed`, `rotate` or `bias`."""
    return getattr(chosen("positions", config).code, method) is not getattr(Positions, method)


def _identity(config: ModelConfig) -> Any:
    component = chosen("positions", config)
    names = ("position_base", "sinusoid_layout") * ("config" in component.inputs)
    names += ("num_heads",) * acts_by("bias", config) + ("key_size",) * acts_by("rotate", config)
    read = [getattr(config, name, None) for name in (*names, *component.inputs) if name != "config"]
    return component.name, component.own(dict(config.settings)), read


def scheme_owners(config: ModelConfig) -> list[int]:
    """For each layer of a period, the first layer that has the same scheme. They share its parameters."""
    identities = [_identity(layer) for layer in config.layers]
    owners = [identities.index(identity) for identity in identities]
    for layer in config.layers if any(owners) else ():
        require(
            not acts_by("embed", layer),
            f"model.positions={layer.positions} is added once, before the first layer, so it cannot vary by layer.",
            "Use schemes that act inside attention in a pattern, as in --model.positions=rotary/none.",
        )
    return owners
