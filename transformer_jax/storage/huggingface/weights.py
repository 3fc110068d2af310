"""Their tensors to our stored layout and back, by a family's links."""

import re
from collections.abc import Iterator

import jax.numpy as jnp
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


def quantised(sign: str) -> UserError:
    return UserError(f"The model is quantised: {sign}.", "Use its original weights, in floats of 16 or 32 bits.")


def _aliases(family: Family, name: str) -> list[str]:
    """The names under which a file may hold a tensor. Of those that share one tied matrix, it keeps any."""
    tied = [name.replace("shared", f"{stack}.embed_tokens") for stack in ("encoder", "decoder")]
    return [alias for x in (name, *tied) for alias in (x, x.removeprefix(family.base))]


def find(tensors: Tensors, family: Family, name: str) -> np.ndarray:
    for candidate in _aliases(family, name) + ["lm_head.weight"] * (name == family.links[0].theirs):
        if candidate in tensors:
            return tensors[candidate]
    raise UserError(f"The weights lack the tensor {name}.", "Download the model again, with its own config.json.")


def _is_our_sinusoids(name: str, tensor: np.ndarray, config: ModelConfig) -> bool:
    """Marian's files may hold its table of positions, rounded to 16 bits at worst, and then Transformers reads it."""
    if not name.endswith("coder.embed_positions.weight") or config.positions != "sinusoidal":
        return False
    rates = config.position_base ** (-np.arange(0, config.d_model, 2) / config.d_model)
    angles = np.arange(config.max_positions)[:, None] * rates
    table = np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
    return tensor.shape == table.shape and np.allclose(tensor.astype(np.float32), table, rtol=0, atol=2**-8)


def _require_all_used(tensors: Tensors, family: Family, config: ModelConfig) -> None:
    wanted = {alias: name for _, names in _names(family, config) for name in names for alias in _aliases(family, name)}
    wanted.setdefault("lm_head.weight", family.links[0].theirs)
    deeper = {link.theirs.format(n=len(names), _1="") for link, names in _names(family, config) if "{n}" in link.theirs}
    if extra := (deeper | {name.removeprefix(family.base) for name in deeper}) & set(tensors):
        raise UserError(f"The weights have more layers than config.json says: {min(extra)}.", "Mend config.json.")
    for name, tensor in sorted(tensors.items()):
        if re.fullmatch(family.buffers, name) or _is_our_sinusoids(name, tensor, config):
            continue
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.itemsize < 2:
            raise quantised(f"the tensor {name} is {tensor.dtype}")
        if name not in wanted:
            raise UserError(
                f"The weights have the tensor {name}, which a {family.architecture} with this config.json has not.",
                "Use a model without it, or mend config.json.",
            )
        if (used := find(tensors, family, wanted[name])) is not tensor and not np.array_equal(used, tensor):
            raise UserError(f"The tensors {name} and {wanted[name]} differ, and are one here.", "Use another model.")


def from_tensors(tensors: Tensors, family: Family, config: ModelConfig) -> Parameters:
    _require_all_used(tensors, family, config)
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
    return unflatten(leaves, like)


def to_tensors(parameters: Parameters, family: Family, config: ModelConfig) -> Tensors:
    leaves, tensors = flatten(parameters), Tensors()
    for link, names in _names(family, config):
        for name, layer in zip(names, leaves[link.ours] if "{n}" in link.theirs else [leaves[link.ours]], strict=True):
            tensor = layer.T if link.transposed else layer[None] if link.ours == "bias" else layer
            tensors[name] = np.concatenate([tensors[name], tensor], axis=-1) if link.third else tensor
    return tensors
