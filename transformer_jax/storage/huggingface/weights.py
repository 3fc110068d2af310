"""Their tensors to our stored layout and back, by a family's links."""

from collections.abc import Iterator

import numpy as np

from transformer_jax.config import ModelConfig
from transformer_jax.errors import UserError
from transformer_jax.model.building import is_gated
from transformer_jax.model.parameters import Parameters, flatten, parameter_shapes, unflatten
from transformer_jax.storage.huggingface.family import Family, Link
from transformer_jax.storage.huggingface.gpt2 import GPT2
from transformer_jax.storage.huggingface.llama import LLAMA
from transformer_jax.storage.huggingface.marian import MARIAN
from transformer_jax.storage.huggingface.t5 import T5

Tensors = dict[str, np.ndarray]

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "marian": MARIAN, "t5": T5}


def _names(family: Family, config: ModelConfig) -> Iterator[tuple[Link, list[str]]]:
    """Each link that this config has, with their name for each of its layers."""
    shapes, suffix = flatten(parameter_shapes(config)), "_1" * is_gated(config)
    for link in family.links:
        if link.ours in shapes:
            layers = shapes[link.ours].shape[0] if "{n}" in link.theirs else 1
            yield link, [link.theirs.format(n=n, _1=suffix) for n in range(layers)]


def find(tensors: Tensors, family: Family, name: str) -> np.ndarray:
    # Of the names that share one tied matrix, a file keeps any one.
    tied = [name.replace("shared", f"{stack}.embed_tokens") for stack in ("encoder", "decoder")] + ["lm_head.weight"]
    for candidate in [name, name.removeprefix(family.base), *(tied if name == family.links[0].theirs else [])]:
        if candidate in tensors:
            return tensors[candidate]
    raise UserError(f"The weights lack the tensor {name}.", "Download the model again, with its own config.json.")


def from_tensors(tensors: Tensors, family: Family, config: ModelConfig) -> Parameters:
    like = parameter_shapes(config)
    shapes, leaves = flatten(like), {}
    for link, names in _names(family, config):
        leaf = np.empty(shapes[link.ours].shape, np.float32)
        if link.transposed:  # It keeps their order in memory, which is quick to copy and is what decoding wants.
            leaf = leaf.reshape(leaf.mT.shape).mT
        leaves[link.ours] = leaf
        for name, layer in zip(names, leaf if "{n}" in link.theirs else [leaf], strict=True):
            tensor = find(tensors, family, name)
            tensor = tensor.T if link.transposed else tensor.ravel() if layer.ndim == 1 else tensor
            tensor = tensor if link.third is None else np.array_split(tensor, 3, axis=-1)[link.third]
            if tensor.shape != layer.shape:
                raise UserError(
                    f"The tensor {name} is {tensor.shape}, where config.json calls for {layer.shape}.",
                    "Download the model again, with its own config.json.",
                )
            layer[...] = tensor
    deeper = {link.theirs.format(n=len(names), _1="") for link, names in _names(family, config) if "{n}" in link.theirs}
    if extra := (deeper | {name.removeprefix(family.base) for name in deeper}) & set(tensors):
        raise UserError(f"The weights have more layers than config.json says: {min(extra)}.", "Mend config.json.")
    return unflatten(leaves, like)


def to_tensors(parameters: Parameters, family: Family, config: ModelConfig) -> Tensors:
    leaves, tensors = flatten(parameters), Tensors()
    for link, names in _names(family, config):
        for name, layer in zip(names, leaves[link.ours] if "{n}" in link.theirs else [leaves[link.ours]], strict=True):
            tensor = layer.T if link.transposed else layer[None] if link.ours == "bias" else layer
            tensors[name] = np.concatenate([tensors[name], tensor], axis=-1) if link.third else tensor
    return tensors
