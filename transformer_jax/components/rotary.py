"""Rotary positions, and the ways to stretch them beyond the length that a model was first trained on."""

import math

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.config.fields import require
from transformer_jax.model.positions import Positions
from transformer_jax.ops import positions as ops


class _Turning(Positions):
    position_base: float
    sinusoid_layout: str

    @nn.nowrap
    def usual(self, width: int) -> np.ndarray:
        require(
            width % 2 == 0,
            f"Rotary positions pair features, and would turn {width}, which is odd.",
            "Make model.d_k even, and also the part of it that rotary.share or latent.rotary_width turns.",
        )
        return ops.frequencies(width, self.position_base)

    @nn.nowrap
    def slowed(self, width: int, factor: float, share: np.ndarray | float) -> np.ndarray:
        """Each frequency, this share of the way to being divided by `factor`."""
        return self.usual(width) * (1 + np.clip(share, 0, 1) * (1 / factor - 1))

    def frequencies(self, width: int) -> np.ndarray:
        raise NotImplementedError

    def rotate(self, x: Array, positions: Array) -> Array:
        return ops.rotate_at(x, positions, self.frequencies(x.shape[-1]), self.sinusoid_layout)


def _require_stretch(name: str, factor: float) -> None:
    require(factor >= 1, f"Rotary positions cannot be stretched by {factor}.", f"Give a {name}.factor of 1 or more.")


def _require_range(name: str, length: int, low: float, high: float) -> None:
    require(
        length > 0 and 0 < low < high,
        f"Rotary positions cannot be blended from {low} to {high} turns in {length} tokens.",
        f"Give a {name}.length and a {name}.low_turns above 0, and a {name}.high_turns above that.",
    )


@components.register("positions", "rotary")
class Rotary(_Turning):
    """Queries and keys turn by an angle that grows with the position (Su et al. 2021).

    Attributes:
      share: of a head's features, the first share turns and the rest stay, as in GPT-NeoX.
    """

    position_base: float
    sinusoid_layout: str
    share: float = 1.0

    def frequencies(self, width: int) -> np.ndarray:
        turned = int(self.share * width)
        require(0 < turned <= width, f"rotary.share={self.share} turns {turned} of {width} features.", "Give up to 1.")
        return self.usual(turned)


@components.register("positions", "rotary_linear")
class Linear(_Turning):
    """Rotary positions with every frequency divided by a factor (Chen et al. 2023).

    Attributes:
      factor: how many times longer the context becomes.
    """

    position_base: float
    sinusoid_layout: str
    factor: float = 4.0

    def frequencies(self, width: int) -> np.ndarray:
        _require_stretch("rotary_linear", self.factor)
        return self.slowed(width, self.factor, 1)


@components.register("positions", "rotary_llama3")
class Llama3(_Turning):
    """Rotary positions whose low frequencies alone are divided by a factor, as in Llama 3.1.

    Attributes:
      factor: how many times longer the context becomes.
      length: the context that the model was first trained on.
      low_turns: a pair that turns less often than this in that context is slowed in full.
      high_turns: one that turns more often is left alone. Between the two, the share goes by the turns.
    """

    position_base: float
    sinusoid_layout: str
    factor: float = 8.0
    length: int = 8192
    low_turns: float = 1.0
    high_turns: float = 4.0

    def frequencies(self, width: int) -> np.ndarray:
        _require_stretch("rotary_llama3", self.factor)
        _require_range("rotary_llama3", self.length, self.low_turns, self.high_turns)
        turns = self.length * self.usual(width) / (2 * math.pi)
        return self.slowed(width, self.factor, (self.high_turns - turns) / (self.high_turns - self.low_turns))


@components.register("positions", "rotary_yarn")
class Yarn(_Turning):
    """Rotary positions with the low frequencies slowed, and the scores sharpened (Peng et al. 2024, section 3).

    Attributes:
      factor: how many times longer the context becomes.
      length: the context that the model was first trained on.
      low_turns: a pair that turns less often than this in that context is slowed in full.
      high_turns: one that turns more often is left alone. Between the two, the share goes by the pair's number.
      magnitude: multiplies the queries and the keys. 0: 1 + ln(factor) / 10.
    """

    position_base: float
    sinusoid_layout: str
    factor: float = 4.0
    length: int = 4096
    low_turns: float = 1.0
    high_turns: float = 32.0
    magnitude: float = 0.0

    def frequencies(self, width: int) -> np.ndarray:
        _require_stretch("rotary_yarn", self.factor)
        _require_range("rotary_yarn", self.length, self.low_turns, self.high_turns)

        def pair_with(turns: float) -> float:
            return width / 2 * math.log(self.length / (2 * math.pi * turns), self.position_base)

        first = max(math.floor(pair_with(self.high_turns)), 0)
        last = min(math.ceil(pair_with(self.low_turns)), width - 1)
        return self.slowed(width, self.factor, (np.arange(width // 2) - first) / (last - first or 1e-3))

    def rotate(self, x: Array, positions: Array) -> Array:
        return super().rotate(x, positions) * (self.magnitude or 1 + math.log(self.factor) / 10)
