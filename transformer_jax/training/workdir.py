"""Makes a run folder ready to train in, or checks that a config may resume the run that is there."""

import contextlib
import dataclasses
import itertools
import os
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from transformer_jax.config import Config
from transformer_jax.config.presets import earlier_values
from transformer_jax.config.run import FILE_FIELDS
from transformer_jax.config.tree import FIELDS, describe, differences
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.preparation import ensure_tokenizer, ensure_tokens
from transformer_jax.errors import UserError
from transformer_jax.files import to_path, write_whole
from transformer_jax.parallel.hosts import gather, on_leader
from transformer_jax.storage.checkpoints import Checkpoints
from transformer_jax.storage.description import Bundle, Description, kind_of, read_description
from transformer_jax.storage.lock import locked
from transformer_jax.training.fine_tuning import with_adopted

_OWN_NAMES = ("checkpoints", "metrics.jsonl", "curves.png", "tokenizer.model", "tokenizer.json", "vocab.json")


@contextlib.contextmanager
def claimed(folder: epath.Path) -> Iterator[None]:
    """Holds the folder for this job, once it is clear that it is a run's and that every host sees it."""

    def claim() -> None:
        is_run = (folder / "config.json").exists() and kind_of(folder) == "run"
        foreign = [name for name in ("config.json", *_OWN_NAMES) if not is_run and (folder / name).exists()]
        if foreign:
            raise UserError(f"{folder} has a {foreign[0]}, but it is not a run folder.", "Name a new --workdir.")
        stack.enter_context(locked(folder))

    with contextlib.ExitStack() as stack:
        on_leader(claim)
        if jax.process_count() > 1:
            _require_shared(folder)
        yield


def _require_shared(folder: epath.Path) -> None:
    probe = folder / gather(f".{uuid.uuid4().hex}.partial")[0]
    on_leader(lambda: write_whole(probe, ""))
    seen = gather(probe.exists())
    on_leader(probe.unlink)
    if not all(seen):
        raise UserError(
            f"Process {seen.index(False)} does not see the files that process 0 writes to its workdir.",
            "Give every host the same --workdir, in a bucket or on a shared file system.",
        )


def require_same_job(config: Config) -> None:
    """Hosts with different settings would hang, or average unlike gradients."""
    local = {"parallel.process_id", "parallel.coordinator", "data.dir"} | {f"data.{name}" for name in FILE_FIELDS}
    first, *others = gather({name: value for name, value in config.flat().items() if name not in local})
    if unlike := [name for name in first if any(other[name] != first[name] for other in others)]:
        raise UserError(f"The hosts disagree on {', '.join(unlike)}.", "Start them all with the same flags.")


def saved_run(folder: epath.Path) -> Description | None:
    """The run to resume. Before its first checkpoint there is nothing to lose, so any config may take its place."""
    return read_description(folder) if Checkpoints(folder).steps() else None


def resumed(config: Config, saved: Description, folder: epath.Path) -> Description:
    """The run as it goes on under `config`, which may differ only where that leaves its weights meaningful."""
    config = config.override(earlier_values(config, saved.config))
    if config.train.init_from:
        config = with_adopted(config, saved.adopted)
    config = config.sized(saved.tokenizer.size)
    paths = {f"data.{name}" for name in FILE_FIELDS}  # Files may move. Their content is what is compared.
    changes = {
        name: values
        for name, values in differences(saved.config, config).items()
        if not FIELDS[name].metadata["may_change"] and name not in paths
    }
    if changes:
        raise UserError(
            f"{folder} holds a run with other settings: {describe(changes)}.",
            "Resume it with its own settings, or name a new --workdir.",
        )
    return dataclasses.replace(saved, config=config)


def require_same_corpus(run: Description, corpus: Corpus, folder: epath.Path) -> None:
    now = corpus.fingerprints()
    if changed := sorted(field for field in now | run.corpus if now.get(field) != run.corpus.get(field)):
        raise UserError(
            f"The text behind {', '.join(changed)} is not what {folder} was trained on.",
            "Put the old files back, or name a new --workdir. --train.init_from starts one from these weights.",
        )


def _cache_folder(config: Config, folder: epath.Path) -> epath.Path:
    return to_path(config.data.cache_dir) if config.data.cache_dir else folder / "cache"


def begun(
    config: Config, corpus: Corpus, folder: epath.Path, start: Bundle | None, adopted: dict[str, Any]
) -> Description:
    """A new run, with the tokenizer of the model that it starts from or else one of its own."""
    fingerprints = corpus.fingerprints()
    cache = _cache_folder(config, folder)
    tokenizer = start.tokenizer if start else ensure_tokenizer(cache, config, corpus, fingerprints)
    return Description("run", config.sized(tokenizer.size), tokenizer, fingerprints, adopted)


def prepare_data(run: Description, corpus: Corpus, folder: epath.Path) -> tuple[str, list[tuple[str, str]]]:
    """Where the tokens are, and the dev pairs to translate. The folder describes the run from here on."""
    config = run.config
    tokens = ensure_tokens(_cache_folder(config, folder), config, corpus, run.corpus, run.tokenizer)
    run.write(folder)
    if not config.model.has_encoder or "dev" not in corpus.splits:
        return os.fspath(tokens), []

    def fits(source: str) -> bool:
        return len(run.tokenizer.encode([config.decode.prefix + source], source=True)[0]) < config.data.max_length

    usable = (pair for pair in corpus.pairs("dev") if all(pair) and fits(pair[0]))
    return os.fspath(tokens), list(itertools.islice(usable, config.train.bleu_sentences))
