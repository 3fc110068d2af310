"""Files of data sets on the Hugging Face hub, named as `hf://datasets/OWNER/NAME[@REVISION]/GLOB`."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator

from transformer_jax.errors import UserError

_NAME = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", re.DOTALL)
_DATA = re.compile(r"\.(parquet|jsonl|ndjson|json|csv|tsv|txt|bin|npy)(\.(gz|bz2|xz|zst))?$")

# The size and the hub's own hash of each file that has been listed. Its name holds the commit, so they stay true.
LISTED: dict[str, tuple[int, str]] = {}


def is_on_hub(name: str) -> bool:
    return name.startswith("hf://")


def _parsed(name: str) -> tuple[str, str | None, str]:
    if not (found := _NAME.fullmatch(name)):
        raise UserError(f"{name} names no data set.", "Write it as hf://datasets/OWNER/NAME/GLOB.")
    return found[1], found[2] and urllib.parse.unquote(found[2]), found[3]


@contextlib.contextmanager
def _asking(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library passes on those of its HTTP client.
        if isinstance(error, OSError) and error.filename:
            raise
        raise UserError(
            f"The hub did not give {name}: {str(error).strip().partition(chr(10))[0] or type(error).__name__}",
            "Check the name and the connection. For a private or gated data set, log in with `hf auth login`.",
        ) from None


def matching(pattern: str) -> list[str]:
    """The files of a glob, or the data files below a folder. Each name holds the commit that was listed."""
    import huggingface_hub
    from fsspec.utils import glob_translate

    repository, revision, glob = _parsed(pattern)
    folder, api = re.split(r"[*?[,]", glob)[0].rpartition("/")[0], huggingface_hub.HfApi()
    with _asking(pattern):
        commit = api.dataset_info(repository, revision=revision).sha
        entries = api.list_repo_tree(repository, folder or None, recursive=True, revision=commit, repo_type="dataset")
        files = {one.path: one for one in entries if isinstance(one, huggingface_hub.hf_api.RepoFile)}
    is_named, below = re.compile(glob_translate(glob)).match, f"{glob.rstrip('/')}/".lstrip("/")
    names = []
    for path, file in sorted(files.items()):
        if is_named(path) or (path.startswith(below) and _DATA.search(path)):
            names.append(f"hf://datasets/{repository}@{commit}/{path}")
            LISTED[names[-1]] = file.size, file.lfs.sha256 if file.lfs else file.blob_id
    return names


def fetched(name: str) -> str:
    """A name that can be opened. A file of the hub is downloaded once, to the cache of `huggingface_hub`."""
    if not is_on_hub(name):
        return name
    import huggingface_hub

    repository, commit, path = _parsed(name)
    with _asking(name):
        return huggingface_hub.hf_hub_download(repository, path, repo_type="dataset", revision=commit)
