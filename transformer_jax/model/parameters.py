"""The one stored layout of the parameters: nested dicts, with a stack's layers along the first axis of `layers`.

Where a pattern gives some layers other parameters than the first has, those layers lie in `layers_1`, `layers_2`, ...
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.config import ModelConfig, registry
from transformer_jax.model.declarations import SURVEYING, Declaration, declaration_of, is_box
from transformer_jax.model.inputs import Sequences
from transformer_jax.model.layer import LayerInfo
from transformer_jax.model.stack import scan_shape
from transformer_jax.model.transformer import Transformer

Parameters = dict[str, Any]


def flatten(tree: Any) -> dict[str, Any]:
    """The leaves of a tree by names such as `decoder/layers/feed_forward/up/kernel`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten(leaves: dict[str, Any], like: Any) -> Any:
    """The inverse of `flatten`, into the structure of `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in flatten(like)])


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def depths(config: ModelConfig) -> dict[str, int]:
    both = {"encoder": config.encoder_layers, "decoder": config.decoder_layers}
    return {stack: depth for stack, depth in both.items() if depth}


def _scanned(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, scan_layers=True, remat=False, attention_kernel="xla")


def _init(config: ModelConfig, seed: Any) -> Any:
    token = Sequences.from_lists([[0]])
    source = token if config.has_encoder else None
    return Transformer(config).init(jax.random.key(seed), token, source, mutable=["params", "habits"])


@functools.cache
def _traced(config: ModelConfig) -> tuple[Parameters, dict[str, Any]]:
    """The declarations and the habits of a scanned model."""
    before = SURVEYING.set(True)
    try:
        variables = jax.eval_shape(lambda: _init(config, 0))
    finally:
        SURVEYING.reset(before)

    def one(path: Any, made: Any) -> Declaration:
        return declaration_of(_name(path), made, _name(path[1:2]) == "layers", config.d_model)

    return jax.tree.map_with_path(one, variables["params"], is_leaf=is_box), variables["habits"]


def layer_info(config: ModelConfig, stack: str, number: int) -> LayerInfo:
    """Of one layer."""
    return _traced(_scanned(config.layer(number)))[1][stack]["layers"]["habits"][0]


@functools.cache
def layer_groups(config: ModelConfig, stack: str) -> dict[str, list[int]]:
    """The numbers of the layers that are stored together, since their parameters are declared alike."""
    kinds = [_traced(_scanned(layer))[0][stack].get("layers") for layer in config.layers] if config.patterns else [0]
    groups: dict[int, list[int]] = {}
    for number in range(depths(config)[stack]):
        groups.setdefault(kinds.index(kinds[number % len(kinds)]), []).append(number)
    return {f"layers_{index}" if index else "layers": numbers for index, numbers in enumerate(groups.values())}


def _assembled(config: ModelConfig, make: Callable[[ModelConfig], Parameters], join: Callable[..., Any]) -> Parameters:
    """The stored layout. Each layer comes from a model made wholly of its kind, so a pattern changes no other layer."""
    make = functools.cache(make)
    stored = dict(make(_scanned(config)))
    for stack in depths(config) if config.patterns else ():
        stored[stack] = {name: part for name, part in stored[stack].items() if not name.startswith("layer")}
        for name, numbers in layer_groups(config, stack).items():
            wholes = [make(_scanned(config.layer(number)))[stack].get("layers", {}) for number in numbers]
            stored[stack][name] = jax.tree.map(functools.partial(join, numbers), *wholes)
    return stored


def init_parameters(config: ModelConfig, seed: Any = 0) -> Parameters:
    """Fresh parameters in the stored layout."""

    def join(numbers: list[int], *wholes: jax.Array) -> jax.Array:
        return jnp.stack([whole[number] for number, whole in zip(numbers, wholes, strict=True)])

    def make(config: ModelConfig) -> Parameters:
        return jax.tree.map(lambda x: x.value if is_box(x) else x, _init(config, seed)["params"], is_leaf=is_box)

    return _assembled(config, make, join)


def declarations(config: ModelConfig) -> Parameters:
    """The stored layout, with a `Declaration` for each parameter. Nothing is allocated."""

    def join(numbers: list[int], first: Declaration, *_: Declaration) -> Declaration:
        return dataclasses.replace(first, shape=(len(numbers), *first.shape[1:]))

    return _assembled(config, lambda config: _traced(config)[0], join)


def parameter_shapes(config: ModelConfig) -> Parameters:
    return jax.tree.map(lambda declared: jax.ShapeDtypeStruct(declared.shape, np.float32), declarations(config))


def count_parameters(config: ModelConfig) -> int:
    return sum(declared.size for declared in jax.tree.leaves(declarations(config)))


def count_active_parameters(config: ModelConfig) -> int:
    """Less those of the experts that a token is not sent to."""
    return sum(round(declared.size * declared.active) for declared in jax.tree.leaves(declarations(config)))


def to_variables(parameters: Parameters, config: ModelConfig) -> dict[str, Parameters]:
    """Stored parameters as `Transformer(config).apply` takes them: split by layer, unless the layers are scanned."""
    variables = dict(parameters)
    for name in depths(config).keys() & parameters.keys():
        repeats, period = scan_shape(config, depths(config)[name])
        if repeats and period == 1:
            continue
        stack, scanned = dict(parameters[name]), {}
        for group, numbers in layer_groups(config, name).items():
            leaves, structure = jax.tree.flatten(stacked := stack.pop(group, {}))
            rows = [leaf if isinstance(leaf, np.ndarray) else jnp.unstack(leaf) for leaf in leaves]
            stride = sum(number < period for number in numbers)
            for index, number in enumerate(numbers):
                if number >= repeats * period:
                    stack[f"layer_{number}"] = jax.tree.unflatten(structure, [row[index] for row in rows])
                elif number < period:
                    every_period = operator.itemgetter(slice(index, repeats * stride, stride))
                    scanned[f"place_{number}"] = jax.tree.map(every_period, stacked)
        variables[name] = stack | ({"layers": scanned} if scanned else {})
    return {"params": variables}


registry.ON_REDEFINITION += [_traced.cache_clear, layer_groups.cache_clear]
