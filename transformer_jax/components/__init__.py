"""The parts that a model and its recipe are made of. `register` adds one of your own: see docs/components.md.

The other files of this package hold the built-in ones, which register in the same way.
"""

import importlib
from typing import TYPE_CHECKING, Any

from transformer_jax.components.scoring import metric
from transformer_jax.config.registry import register

if TYPE_CHECKING:
    from transformer_jax.model.attention import CrossAttention
    from transformer_jax.model.building import build
    from transformer_jax.model.context import Context
    from transformer_jax.model.declarations import declare
    from transformer_jax.model.positions import Positions
    from transformer_jax.model.projection import Projection

__all__ = ["Context", "CrossAttention", "Positions", "Projection", "build", "declare", "metric", "register"]
_HOMES = {"CrossAttention": "attention", "build": "building", "declare": "declarations"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a plugin that holds only a metric needs no JAX.
    if name in __all__:
        return getattr(importlib.import_module(f"transformer_jax.model.{_HOMES.get(name, name.lower())}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
