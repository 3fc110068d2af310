"""Which code made a folder: this package's versions and commit, and a copy of each plugin. No copy is ever imported."""

import functools
import hashlib
import importlib.metadata
import logging
import pathlib
import shlex
import subprocess
from collections.abc import Iterable
from typing import Any

from etils import epath

from transformer_jax import __version__
from transformer_jax.config import registry
from transformer_jax.config.plugins import Plugin
from transformer_jax.errors import UserError
from transformer_jax.files import is_remote, read_json, sha256, write_whole

logger = logging.getLogger(__name__)

PluginCopy = dict[str, Any]

_PACKAGE = pathlib.Path(__file__).resolve().parents[1]
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "sacrebleu", "sentencepiece")


def _git(folder: pathlib.Path, *arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def commit_of(path: pathlib.Path) -> str | None:
    """The commit of the repository that tracks a file or a folder, with `-dirty` if that differs from it."""
    if not _git(path.parent, "ls-files", "--", path.name):
        return None
    commit = _git(path.parent, "rev-parse", "--short=12", "HEAD")
    return commit + "-dirty" * bool(_git(path.parent, "status", "--porcelain", "--", path.name)) if commit else None


def _installed_commit() -> str | None:
    """pip notes the commit of a package that it installs from a git URL."""
    notes = [
        read_json(epath.Path(path)) for path in _PACKAGE.parent.glob("transformer_jax-*.dist-info/direct_url.json")
    ]
    return next((note["vcs_info"]["commit_id"][:12] for note in notes if "vcs_info" in note), None)


@functools.cache
def code_record() -> dict[str, Any]:
    """`package` is a hash of the source, which tells versions apart where there is no commit."""
    sources = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    return {
        "versions": {"transformer_jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "commit": commit_of(_PACKAGE) or _installed_commit(),
        "package": hashlib.sha256(sources).hexdigest(),
    }


def keep_plugins(components: Iterable[registry.Component], folder: epath.Path) -> list[PluginCopy]:
    """Copies the code of these components, as it was imported, to `plugins/HASH/`. Returns what describes it."""
    owners: dict[Plugin, list[list[str]]] = {}
    for component in components:
        if component.plugin:
            owners.setdefault(component.plugin, []).append([component.kind, component.name])
    records = []
    for plugin, names in owners.items():
        home = f"plugins/{plugin.digest[:12]}"
        for name, content in plugin.files:
            write_whole(folder / home / name, content)
        commit = commit_of(pathlib.Path(plugin.spec)) if plugin.spec.startswith("/") else None
        described = {"spec": plugin.spec, "copy": f"{home}/{plugin.name}", "sha256": plugin.digest, "commit": commit}
        records.append(described | {"files": plugin.hashes, "components": names})
    return records


def _flag(record: PluginCopy, folder: epath.Path) -> str:
    """The user's own file if it is still as it was, or else the folder's copy."""
    spec, original = record["spec"], next(iter(record["files"].values()))
    is_module = spec and not spec.startswith("/")
    is_there = spec.startswith("/") and epath.Path(spec).exists() and sha256(epath.Path(spec)) == original
    return shlex.quote(f"--plugin={spec if is_module or is_there else folder / record['copy']}")


def require_plugins(records: list[PluginCopy], folder: epath.Path) -> None:
    plugged = [[one.kind, one.name] for one in registry.every() if one.plugin]
    missing = [record for record in records if not all(one in plugged for one in record["components"])]
    if missing:
        names = ", ".join(f"the {kind} {name}" for record in missing for kind, name in record["components"])
        fetch = " Download a copy before you name it." * is_remote(folder)
        raise UserError(
            f"{folder} needs {names}, from a plugin. Code in a model's folder is never run unless you name it.",
            f"If you trust that code, add {' '.join(_flag(record, folder) for record in missing)} "
            f"(in Python, import it first).{fetch}",
        )


def require_built_ins(components: Iterable[registry.Component], records: list[PluginCopy], folder: epath.Path) -> None:
    """A plugin may have taken the name of a built-in component that the folder was trained with."""
    for one in components:
        if one.plugin and not any([one.kind, one.name] in record["components"] for record in records):
            raise UserError(
                f"{folder} was trained with the built-in {one.kind} {one.name}, which the {one} replaces.",
                "Leave out that plugin, or give its component another name.",
            )


def changed_plugins(records: list[PluginCopy]) -> list[PluginCopy]:
    """Those whose components are now registered from other code."""

    def is_same(kind: str, name: str, digest: str) -> bool:
        plugin = registry.find(kind, name).plugin
        return plugin is not None and plugin.digest == digest

    return [one for one in records if not all(is_same(kind, name, one["sha256"]) for kind, name in one["components"])]


def describe_changed(records: list[PluginCopy], folder: epath.Path) -> str:
    return " ".join(f"{next(iter(one['files']))} differs from its copy, {folder / one['copy']}." for one in records)


def warn_of_changed_plugins(records: list[PluginCopy], folder: epath.Path) -> None:
    if changed := changed_plugins(records):
        logger.warning(f"The plugin code has changed since training: {describe_changed(changed, folder)}")
