"""Fetches the files of a hub model that hold data. Pickles and code are never downloaded."""

import os

from etils import epath

from transformer_jax.errors import UserError
from transformer_jax.files import read_json
from transformer_jax.huggingface.importing import family_of
from transformer_jax.huggingface.tensor_files import READERS, weight_files

_TEXT_FILES = ["*.json", "*.model", "*.spm", "merges.txt", "*.jinja"]


def download(name: str, weights: bool = True) -> epath.Path:
    """The model's folder in the hub's local cache. One that is whole there costs no request."""
    import huggingface_hub
    from huggingface_hub import errors

    def fetch(patterns: list[str]) -> epath.Path:
        elsewhere = ["*/*.json", "*/*.model", "*/*.spm"]  # In folders inside, which hold other versions of the model.
        folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=elsewhere)
        return epath.Path(os.fspath(folder))

    def is_whole(folder: epath.Path) -> bool:
        has_tokenizer = any((folder / file).exists() for file in ("tokenizer.json", "source.spm"))
        files = weight_files(folder, "model.safetensors")
        return has_tokenizer and bool(files) and all((folder / file).exists() for file in files)

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
        folder = epath.Path(cached).parent
        if is_whole(folder):
            return folder
    try:
        folder = fetch(_TEXT_FILES)
        if not weights:
            return folder
        family_of(read_json(folder / "config.json"), name)  # Refuses another architecture before its weights come.
        for form in READERS:
            if files := weight_files(fetch([form]), form):
                fetch(files)
                break
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UserError(
            f"{name} is not a folder here, and it could not be fetched from the hub ({type(error).__name__}).",
            "Check the name and the network. A gated model needs `hf auth login`.",
        ) from None
    return folder
