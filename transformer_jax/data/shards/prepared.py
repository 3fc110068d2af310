"""What a prepared folder says of itself, in `prepared.json`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer_jax.config import DataConfig
from transformer_jax.config.fields import require
from transformer_jax.data.readers.reader import PREPARED
from transformer_jax.data.shards.plan import Source
from transformer_jax.data.tokenizers.tokenizer import KINDS, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import read_json, sha256, to_path, write_json, write_whole

_VERSION = 1
READING = ("encoding", "source_column", "target_column", "documents", "format", "header", "quotes")
OF_TOKENIZER = ("tokenizer", "vocab_size", "byte_fallback")
_REMEDY = "Run `prepare` again, or restore the folder from a copy."


class Prepared(NamedTuple):
    """A folder that `prepare` wrote.

    Attributes:
      settings: the data settings that it was prepared with.
      sources: of the training set, under each path or glob that was given.
      held_out: by field, each path or glob of the dev and test sets, with the names of the copies in the folder.
      checksums: of those copies.
      dev_share: that was held out, or 0.
    """

    folder: str
    tokenizer: Tokenizer
    translates: bool
    settings: dict[str, Any]
    sources: list[tuple[str, list[Source]]]
    held_out: dict[str, list[tuple[str, list[str]]]]
    checksums: dict[str, str]
    dev_share: float

    def write(self) -> None:
        for name, data in self.tokenizer.files.items():
            write_whole(f"{self.folder}/{name}", data)
        content = self._asdict() | {"tokenizer": self.tokenizer.spec() | {"sha256": self.tokenizer.fingerprint()}}
        del content["folder"]  # It may move.
        write_json(f"{self.folder}/{PREPARED}", {"format_version": _VERSION} | content, indent=None)

    def copies(self, field: str) -> list[tuple[str, list[str]]]:
        for name in [name for _, names in self.held_out.get(field, []) for name in names]:
            path = to_path(self.folder) / name
            require(path.exists() and sha256(path) == self.checksums[name], f"{path} is missing or damaged.", _REMEDY)
        return [(spec, [f"{self.folder}/{name}" for name in names]) for spec, names in self.held_out.get(field, [])]


def read_prepared(folder: str) -> Prepared:
    path = to_path(folder)
    content = read_json(path / PREPARED)
    require(content.pop("format_version", 0) == _VERSION, f"{folder} is not of a format that is known.", _REMEDY)
    try:
        spec = content.pop("tokenizer")
        files = {name: (path / name).read_bytes() for name in KINDS[spec["kind"]].file_names}
        tokenizer = KINDS[spec["kind"]].from_spec(spec, files)
        require(tokenizer.fingerprint() == spec["sha256"], f"The tokenizer in {folder} is damaged.", _REMEDY)
        content["sources"] = [
            (given, [Source.from_json(source)._replace(folder=str(path)) for source in sources])
            for given, sources in content["sources"]
        ]
        return Prepared(str(path), tokenizer, **content)
    except (KeyError, TypeError, FileNotFoundError) as error:
        raise UserError(f"{folder} is damaged: {error!r}.", _REMEDY) from None


def as_prepared(options: DataConfig, folders: Sequence[Prepared]) -> DataConfig:
    """The options with which the folders' text was read. One that the user gave must agree."""
    given = {name: getattr(options, name) for name in (*READING, "dev_share")}
    given = {name: value for name, value in given.items() if value != getattr(DataConfig, name)}
    for one in folders:
        for name in (*READING, "dev_share"):
            require(
                given.setdefault(name, one.settings[name]) == one.settings[name],
                f"{one.folder} was prepared with data.{name}={one.settings[name]}, and not with {given[name]}.",
                "Leave the flag out, or prepare it again with the same flags as the rest.",
            )
        cause = f"{one.folder} and {folders[0].folder} have different tokenizers."
        remedy = f"Prepare the first again, with --data.tokenizer_from={folders[0].folder}."
        require(one.tokenizer.fingerprint() == folders[0].tokenizer.fingerprint(), cause, remedy)
    return dataclasses.replace(options, **given)
