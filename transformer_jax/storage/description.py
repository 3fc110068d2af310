"""`config.json` and the tokenizer's files: what a run folder and an export have in common."""

import dataclasses
from typing import Any, Literal, NamedTuple

from etils import epath

from transformer_jax import __version__
from transformer_jax.config import Config
from transformer_jax.data.tokenizers import KINDS, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import read_json, write_json, write_whole
from transformer_jax.model.parameters import Parameters

FORMAT_VERSION = 1


class Bundle(NamedTuple):
    """All that is needed to use a model. The parameters are in the stored layout."""

    config: Config
    tokenizer: Tokenizer
    parameters: Parameters


@dataclasses.dataclass(frozen=True)
class Description:
    """A folder's account of itself.

    Attributes:
      corpus: a hash of the content behind each file field that was trained on.
      adopted: the settings that came from the model that `train.init_from` names.
    """

    kind: Literal["run", "export"]
    config: Config
    tokenizer: Tokenizer
    corpus: dict[str, str] = dataclasses.field(default_factory=dict)
    adopted: dict[str, Any] = dataclasses.field(default_factory=dict)

    def write(self, folder: epath.Path) -> None:
        """Writes the files that differ. `config.json` goes first, since it marks the folder as this project's."""
        content = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "written_by": f"transformer_jax {__version__}",
            **self.config.to_dict(),
            "tokenizer": self.tokenizer.spec() | {"sha256": self.tokenizer.fingerprint()},
            "corpus": self.corpus,
            "adopted": self.adopted,
        }
        if not (folder / "config.json").exists() or read_json(folder / "config.json") != content:
            write_json(folder / "config.json", content)
        for name, data in self.tokenizer.files.items():
            if not (folder / name).exists() or (folder / name).read_bytes() != data:
                write_whole(folder / name, data)


def require_readable(content: dict[str, Any], folder: epath.Path) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format_version {version}, and this release reads up to {FORMAT_VERSION}.",
            "Upgrade transformer_jax.",
        )


def kind_of(folder: epath.Path) -> str | None:
    """`run`, `export`, or None for a `config.json` that something else wrote."""
    content = read_json(folder / "config.json")
    if "format_version" not in content:
        return None
    require_readable(content, folder)
    return content.get("kind")


def read_description(folder: epath.Path) -> Description:
    kind_of(folder)
    content, remedy = read_json(folder / "config.json"), "Restore the file from a copy."
    try:
        spec = content["tokenizer"]
        kind = KINDS[spec["kind"]]
        files = {name: (folder / name).read_bytes() for name in kind.file_names}
        tokenizer = kind(files, spec["start_id"], spec["end_id"], tuple(spec["banned_ids"]))
        if tokenizer.fingerprint() != spec["sha256"]:
            raise UserError(f"The tokenizer in {folder} is not the one that the weights were trained with.", remedy)
        return Description(content["kind"], Config.from_dict(content), tokenizer, content["corpus"], content["adopted"])
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing.", remedy) from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / 'config.json'} is damaged: {error!r}.", remedy) from None


def start_id(config: Config, tokenizer: Tokenizer) -> int:
    return tokenizer.start_id if config.model.start_token < 0 else config.model.start_token
