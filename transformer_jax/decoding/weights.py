"""A model's weights as decoding reads them: on a device or a mesh, transposed, and perhaps rounded to 8 bits."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from transformer_jax.config import ModelConfig
from transformer_jax.model.inputs import Ablation
from transformer_jax.model.parameters import Parameters, to_variables
from transformer_jax.ops.quantization import COLLECTION, Quantized, quantize
from transformer_jax.parallel.strategies import Strategy, spread


def _is_kernel(path: Any, leaf: Any) -> bool:
    return path[-1].key == "kernel" and leaf.ndim == 2


def _transpose_kernels(variables: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: x.T if _is_kernel(path, x) else x, variables)


@functools.partial(jax.jit, static_argnums=0)
def _on_mesh(config: ModelConfig, parameters: Parameters) -> Any:
    return _transpose_kernels(to_variables(parameters, config))


def place(parameters: Parameters, config: ModelConfig, where: Any) -> Any:
    """Stored parameters as `Weights.transposed`, on a device or in shards on a `Strategy`."""
    if isinstance(where, Strategy):
        return _on_mesh(config, spread(parameters, where))
    return jax.device_put(_transpose_kernels(to_variables(jax.tree.map(np.asarray, parameters), config)), where)


def in_8_bits(transposed: Any) -> Any:
    """With the kernels rounded to 8 bits, and the tables of tokens to 16. All else stays as it is."""

    def one(path: Any, leaf: Any) -> Any:
        if path[1].key in ("tokens", "logits"):  # In 8 bits, GPT-2's table raises its perplexity by a tenth.
            return quantize(leaf, "int16")
        return quantize(leaf, "int8") if _is_kernel(path, leaf) else leaf

    return jax.tree.map_with_path(one, transposed)


class Weights(NamedTuple):
    """What a compiled function takes of a model. The gates are data, so no mask costs a compilation."""

    transposed: Any  # Kernels lie as [out in], which is how `inner_products` reads them.
    ablation: Ablation

    @property
    def variables(self) -> Any:
        """As the model takes them, in floats. Under jit the transposes cancel, and what is not read is not computed."""
        quantized = {path: x for path, x in flatten_dict(self.transposed["params"]).items() if isinstance(x, Quantized)}
        floats = jax.tree.map(_as_floats, self.transposed, is_leaf=lambda x: isinstance(x, Quantized))
        return _transpose_kernels(floats) | ({COLLECTION: unflatten_dict(quantized)} if quantized else {})


def _as_floats(leaf: Any) -> Any:
    return leaf.matrix() if isinstance(leaf, Quantized) else leaf
