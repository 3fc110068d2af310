"""Folds a trained adapter into the projections beside it."""

import dataclasses
import operator
from typing import Any

import jax
import numpy as np

from transformer_jax.config import ModelConfig
from transformer_jax.model.building import build
from transformer_jax.model.parameters import Parameters, depths, layer_groups


class _NotLinear(Exception):
    pass


def _as_matrix(config: ModelConfig, own: Parameters, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """What the adapter makes of each unit vector, if it makes of a random vector the same as that matrix does."""
    probe, adapter = np.random.default_rng(0).normal(size=(1, shape[0])), build("adapter", config)
    with jax.default_matmul_precision("highest"):
        found = np.asarray(
            adapter.apply({"params": own}, np.vstack([np.eye(shape[0]), probe], dtype="f"), shape[1], name)
        )
    if abs(probe @ found[:-1] - found[-1]).max() > 1e-3 * abs(found[-1]).max():
        raise _NotLinear
    return found[:-1]


def _folded(tree: Any, name: str, layers: list[ModelConfig]) -> Any:
    """Parameters with one row for each of these layers."""
    if not isinstance(tree, dict):
        return tree
    if "adapter" not in tree:
        return {key: _folded(part, key, layers) for key, part in tree.items()}
    each = [jax.tree.map(operator.itemgetter(row), tree["adapter"]) for row in range(len(layers))]
    added = [_as_matrix(layer, own, name, tree["kernel"].shape[1:]) for layer, own in zip(layers, each, strict=True)]
    return {key: part for key, part in tree.items() if key != "adapter"} | {"kernel": tree["kernel"] + np.stack(added)}


def _folded_stack(config: ModelConfig, stack: str, parameters: Parameters) -> Parameters:
    groups, folded = layer_groups(config, stack), {}
    for name, part in parameters.items():
        if name in groups:
            folded[name] = _folded(part, name, [config.layer(number) for number in groups[name]])
        else:  # A plugin's stack or position scheme may have projections too.
            one_row = _folded(jax.tree.map(lambda x: x[None], part), name, [config.layer(0)])
            folded[name] = jax.tree.map(operator.itemgetter(0), one_row)
    return folded


def merged(config: ModelConfig, parameters: Parameters) -> tuple[ModelConfig, Parameters]:
    """The same function with no adapter. One that is not linear stays as it is."""
    if config.adapter == "none":
        return config, parameters
    try:
        stacks = {stack: _folded_stack(config, stack, parameters[stack]) for stack in depths(config)}
    except _NotLinear:
        return config, parameters
    return dataclasses.replace(config, adapter="none"), parameters | stacks
