"""`scan_shape` is in `layers.py`."""

from transformer_jax.model.layers import scan_shape

__all__ = ["scan_shape"]
