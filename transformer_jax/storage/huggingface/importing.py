"""A Hugging Face folder as a config, a tokenizer and weights."""

import json
from typing import Any

import flax.serialization
import numpy as np
import tokenizers
from etils import epath
from flax.traverse_util import flatten_dict

from transformer_jax.config import Config
from transformer_jax.data.tokenizers import HuggingFace, Marian, SentencePiece, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import local_copy, read_json
from transformer_jax.storage.description import Bundle
from transformer_jax.storage.huggingface.family import Family, Settings
from transformer_jax.storage.huggingface.weights import FAMILIES, Tensors, find, from_tensors
from transformer_jax.storage.native import read_tensors

WEIGHT_FILES = ("model*.safetensors", "flax_model*.msgpack")


def family_of(settings: Settings, name: object) -> Family:
    if settings.get("model_type") not in FAMILIES:
        raise UserError(
            f"{name} has the architecture {settings.get('model_type')!r}, which cannot be loaded.",
            f"Use a model of one of these types: {', '.join(FAMILIES)}.",
        )
    return FAMILIES[settings["model_type"]]


def _flax_tensors(path: epath.Path) -> Tensors:
    """Under the names and in the layouts of PyTorch's files. Every Flax kernel is the transpose of its weight."""
    try:
        leaves = flatten_dict(flax.serialization.msgpack_restore(path.read_bytes()), sep=".")
    except (ValueError, TypeError, AssertionError) as error:
        raise UserError(f"{path} is cut off or damaged: {error}", "Download or copy it again.") from None
    tensors = {}
    for name, leaf in leaves.items():
        module, _, kind = name.rpartition(".")
        renamed = f"{module}.weight" if kind in ("kernel", "embedding", "scale") else name
        tensors[renamed] = leaf.T if kind == "kernel" else leaf
    return tensors


def _tensors(folder: epath.Path, architecture: str) -> Tensors:
    if paths := sorted(folder.glob(WEIGHT_FILES[0])):
        return {name: tensor for path in paths for name, tensor in read_tensors(path)[0].items()}
    if paths := sorted(folder.glob(WEIGHT_FILES[1])):
        return {name: tensor for path in paths for name, tensor in _flax_tensors(path).items()}
    hub_folder = folder.parent.parent.name
    source = (
        hub_folder.removeprefix("models--").replace("--", "/") if hub_folder.startswith("models--") else str(folder)
    )
    code = (
        f"import transformers as t; [c.from_pretrained({source!r}).save_pretrained('converted') "
        f"for c in (t.{architecture}, t.AutoTokenizer)]"
    )
    raise UserError(
        f"{source} has no safetensors or Flax weights, and a pickle is never loaded, since it can run code.",
        f'If you trust it, convert it with PyTorch and Transformers, then use --model=converted:\n  python -c "{code}"',
    )


def _optional(path: epath.Path) -> Settings:
    return read_json(path) if path.exists() else {}


def _tokenizer(folder: epath.Path, settings: Settings) -> Tokenizer:
    generation = settings | {
        name: x for name, x in _optional(folder / "generation_config.json").items() if x is not None
    }

    def first(*names: str) -> int:
        for name in names:
            for value in (settings.get(name), generation.get(name)):
                if value is not None:
                    return value[0] if isinstance(value, list) else value
        raise KeyError(names[0])

    banned = [ids[0] for ids in generation.get("bad_words_ids") or [] if len(ids) == 1]
    banned += generation.get("suppress_tokens") or []
    if settings["model_type"] == "marian":
        banned.append(first("pad_token_id"))
    start = (
        first("decoder_start_token_id", "pad_token_id")
        if _translates(settings)
        else first("bos_token_id", "eos_token_id")
    )
    ids: Any = start, first("eos_token_id"), tuple(sorted(set(banned) - {first("eos_token_id")}))

    for kind in (Marian, HuggingFace):
        if all((folder / name).exists() for name in kind.file_names):
            return kind({name: (folder / name).read_bytes() for name in kind.file_names}, *ids)
    for name in ("spiece.model", "tokenizer.model"):
        if (folder / name).exists():
            return SentencePiece({"tokenizer.model": (folder / name).read_bytes()}, *ids)
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        built = tokenizers.ByteLevelBPETokenizer(local_copy(folder / "vocab.json"), local_copy(folder / "merges.txt"))
        built.add_special_tokens([built.id_to_token(ids[1])])
        return HuggingFace({"tokenizer.json": built.to_str().encode()}, *ids)
    raise UserError(f"{folder} has no tokenizer.", "Copy the model's tokenizer.json or SentencePiece files into it.")


def _translates(settings: Settings) -> bool:
    return settings["model_type"] in ("marian", "t5")


def _starts_prompts(folder: epath.Path, settings: Settings, tokenizer: Tokenizer) -> bool:
    """Whether their tokenizer would put the start token before a text."""
    if "tokenizer.json" in tokenizer.files:
        return "SpecialToken" in json.dumps(json.loads(tokenizer.files["tokenizer.json"]).get("post_processor"))
    return _optional(folder / "tokenizer_config.json").get("add_bos_token", settings["model_type"] == "llama")


def load_pretrained(folder: epath.Path) -> Bundle:
    settings = read_json(folder / "config.json")
    family = family_of(settings, folder)
    try:
        fields = family.read(settings) | {"vocab_size": settings["vocab_size"]}
        tensors, tokenizer = _tensors(folder, family.architecture), _tokenizer(folder, settings)
    except KeyError as error:
        raise UserError(f"{folder / 'config.json'} lacks {error}.", "Download it again.") from None
    try:
        pieces = tokenizer.size
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise UserError(f"The tokenizer in {folder} is damaged: {error}", "Download or copy it again.") from None
    # A config may call a model tied whatever its file holds.
    output = tensors.get("lm_head.weight")
    fields["tie_embeddings"] = output is None or np.array_equal(output, find(tensors, family, family.links[0].theirs))
    context = min(fields["max_positions"], 512) if _translates(settings) else fields["max_positions"]
    own = settings.get("transformer_jax", {})  # What an export from here adds: its context and decoding defaults.
    config = Config.from_dict(
        {
            "model": fields,
            "data": {"vocab_size": settings["vocab_size"], "max_length": own.get("max_length", context)},
            "decode": {"start_prompts": _starts_prompts(folder, settings, tokenizer)} | own.get("decode", {}),
        }
    ).sized(pieces)
    return Bundle(config, tokenizer, from_tensors(tensors, family, config.model))
