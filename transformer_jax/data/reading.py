"""The one reader of users' text: sentences, aligned pairs and documents."""

import dataclasses
import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import TypeVar

from transformer_jax.config import DataConfig
from transformer_jax.data.lines import STANDARD_INPUT, display_name, read_lines, read_text
from transformer_jax.data.tables import Side, read_column, table_format
from transformer_jax.errors import UserError
from transformer_jax.files import is_remote, to_path

T = TypeVar("T")


def groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


def _matches(pattern: str) -> list[str]:
    if pattern == STANDARD_INPUT or (pattern and to_path(pattern).exists()):
        return [pattern]
    if not re.search(r"[*?[]", pattern):
        return []
    if is_remote(pattern):
        folder, _, name = pattern.rpartition("/")
        return sorted(map(os.fspath, to_path(folder).glob(name)))
    return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))


def expand(spec: str) -> list[str]:
    """The files that a path, a glob or a comma-separated list names. A comma that is part of a name stays there."""
    names: list[str] = []
    parts = spec.split(",")
    while parts:
        for count in range(len(parts), 0, -1):
            if found := _matches(",".join(parts[:count])):
                names, parts = names + found, parts[count:]
                break
        else:
            raise UserError(f"There is no file {','.join(parts)!r}.", f"Check the path, from {os.getcwd()}.")
    for name in names:
        if name != STANDARD_INPUT and to_path(name).is_dir():
            raise UserError(f"{name} is a folder.", f"Name files in it, as in '{name.rstrip('/')}/*.txt'.")
    return names


def _without_trailing(items: Iterable[T], blank: T) -> Iterator[T]:
    held = 0
    for item in items:
        if item == blank:
            held += 1
        else:
            yield from itertools.repeat(blank, held)
            held = 0
            yield item


def _refuse_empty(items: Iterable[T], name: str) -> Iterator[T]:
    empty = name != STANDARD_INPUT  # Nothing in, nothing out is what a pipe expects.
    for item in items:
        empty = False
        yield item
    if empty:
        raise UserError(f"{name} is empty.", "Name a file that has text in it.")


def normalise(sentence: str) -> str:
    """Translation text as every model gets it: on one line, with accents composed."""
    return unicodedata.normalize("NFC", sentence.replace("\n", " ").strip())


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads plain text and tables, lazily. Each method takes what `expand` takes, or a list of names."""

    encoding: str = "utf-8"
    source_column: str = ""
    target_column: str = ""

    @classmethod
    def from_config(cls, data: DataConfig) -> "Reader":
        return cls(data.encoding, data.source_column, data.target_column)

    def _records(self, name: str, side: Side) -> Iterator[str]:
        if table_format(name):
            return read_column(
                name, side, self.source_column if side == "source" else self.target_column, self.encoding
            )
        return read_lines(name, self.encoding)

    def lines(self, files: str | list[str], side: Side) -> Iterator[str]:
        """Each line, or each cell of the column for `side`, as it stands. Blank lines at a file's end are left out."""
        for name in _names(files):
            lines = (line if line.strip() else "" for line in self._records(name, side))
            yield from _refuse_empty(_without_trailing(lines, ""), name)

    def pairs(self, sources: str | list[str], targets: str | list[str]) -> Iterator[tuple[str, str]]:
        """Aligned, normalised sentences. Without `targets`, both sides come from the tables in `sources`."""
        left = _names(sources)
        right = _names(targets) if targets else left
        if right == left and not targets and not all(map(table_format, left)):
            raise UserError(
                f"{display_name(left[0])} has one side only.",
                "Name the file of translations too, or a table (.tsv, .csv, .jsonl, .parquet) that has both.",
            )
        if STANDARD_INPUT in left and STANDARD_INPUT in right:
            raise UserError("Both sides cannot come from standard input.", "Name a file for one of them.")
        if not targets and not self.source_column and not self.target_column:
            self._require_two_columns(left[0])
        # File by file where possible, since two mistakes could cancel in the totals.
        parts = [([a], [b]) for a, b in zip(left, right, strict=True)] if len(left) == len(right) else [(left, right)]
        for source, target in parts:
            yield from _refuse_empty(_without_trailing(self._zip(source, target), ("", "")), ", ".join(source))

    def _require_two_columns(self, name: str) -> None:
        sides: tuple[Side, Side] = ("source", "target")
        first, second = (list(itertools.islice(self._records(name, side), 100)) for side in sides)
        if first and first == second:
            raise UserError(f"{name} has one side only.", "Name the file of translations too.")

    def _zip(self, sources: list[str], targets: list[str]) -> Iterator[tuple[str, str]]:
        def sentences(names: list[str], side: Side) -> Iterator[str]:
            return map(normalise, self._records(names[0], side) if len(names) == 1 else self.lines(names, side))

        rows = itertools.zip_longest(sentences(sources, "source"), sentences(targets, "target"))
        for shared, (source, target) in enumerate(rows):
            if source is not None and target is not None:
                yield source, target
                continue
            surplus = itertools.chain([(source, target)], rows)
            extra = max((count for count, row in enumerate(surplus, 1) if any(row)), default=0)
            if extra:
                counts = (shared, shared + extra) if source is None else (shared + extra, shared)
                left, right = (", ".join(map(display_name, names)) for names in (sources, targets))
                raise UserError(
                    f"{left} has {counts[0]} lines, but {right} has {counts[1]}.",
                    "Line N of one must translate line N of the other. Find where they part, and mend it.",
                )

    def documents(self, files: str | list[str], unit: str = "file") -> Iterator[Iterator[str]]:
        """A language model's documents, each as consecutive parts, so that one may be larger than memory."""
        for name in _names(files):
            if table_format(name) or unit == "line":
                yield from (iter([line]) for line in self.lines([name], "text") if line)
            elif unit == "paragraph":
                runs = itertools.groupby(self.lines([name], "text"), key=bool)
                yield from (iter(["\n".join(lines)]) for is_text, lines in runs if is_text)
            else:
                yield _refuse_empty(_parts(read_text(name, self.encoding)), name)


def _names(files: str | list[str]) -> list[str]:
    return expand(files) if isinstance(files, str) else files


def _parts(blocks: Iterable[str], size: int = 1 << 16) -> Iterator[str]:
    """Text cut where no tokenizer joins two characters. It ends in one newline, whether the file had none or many."""
    text, any_text = "", False
    for block in blocks:
        text += block
        while len(text) > 2 * size and text[size:].strip():
            edge = re.compile(r"(?<=\S\n)(?=\S)").search(text, size, 2 * size)
            edge = edge or re.compile(r"(?<=\S)(?= \S)").search(text, size, 2 * size)
            cut = edge.start() if edge else size
            yield text[:cut]
            text, any_text = text[cut:], True
    if any_text or text.strip():
        yield text.rstrip("\n") + "\n"
