"""The one stored layout of the parameters: nested dicts, with a stack's layers along the first axis of `layers`."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.config import ModelConfig
from transformer_jax.model.inputs import Sequences
from transformer_jax.model.transformer import Transformer

Parameters = dict[str, Any]
Role = Literal["embedding", "matrix", "scale", "bias"]

_ROLES: dict[str, Role] = {
    "tokens": "embedding",
    "positions": "embedding",
    "logits": "embedding",
    "kernel": "matrix",
    "scale": "scale",
    "bias": "bias",
}


def init_parameters(config: ModelConfig, seed: int = 0) -> Parameters:
    """Fresh parameters in the stored layout."""
    model = Transformer(dataclasses.replace(config, scan_layers=True, remat=False, attention_kernel="xla"))
    token = Sequences.from_lists([[0]])
    return model.init(jax.random.key(seed), token, token if config.has_encoder else None)["params"]


@functools.cache
def parameter_shapes(config: ModelConfig) -> Parameters:
    """The stored layout as shapes alone. Nothing is allocated."""
    return jax.eval_shape(lambda: init_parameters(config))


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(parameter_shapes(config)))


def roles(parameters: Parameters) -> Parameters:
    """The role of each parameter, by which weight decay and Muon go."""
    return jax.tree.map_with_path(lambda path, _: _ROLES[path[-1].key], parameters)


def to_variables(parameters: Parameters, config: ModelConfig) -> dict[str, Parameters]:
    """Stored parameters as `Transformer(config).apply` takes them: split by layer, unless the layers are scanned."""
    if config.scan_layers:
        return {"params": parameters}
    split = dict(parameters)
    for name in {"encoder", "decoder"} & set(parameters):
        stack = split[name] = dict(parameters[name])
        leaves, structure = jax.tree.flatten(stack.pop("layers"))
        by_layer = zip(*(leaf if isinstance(leaf, np.ndarray) else jnp.unstack(leaf) for leaf in leaves), strict=True)
        stack.update({f"layer_{number}": jax.tree.unflatten(structure, layer) for number, layer in enumerate(by_layer)})
    return {"params": split}


def flatten(tree: Any) -> dict[str, Any]:
    """The leaves of a tree by names such as `decoder/layers/feed_forward/up/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def unflatten(leaves: dict[str, Any], like: Any) -> Any:
    """The inverse of `flatten`, into the structure of `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in flatten(like)])
