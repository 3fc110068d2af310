"""The one reader of users' text: sentences, aligned pairs and documents."""

import codecs
import functools
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from transformer_jax.config import DataConfig
from transformer_jax.config.fields import require
from transformer_jax.data.readers import hub_files
from transformer_jax.data.readers.formats import TABLE_KINDS, columns_for, kind_of, memory_limit, open_content, text_of
from transformer_jax.data.readers.tables import PAIR, Cells, Side, Table, account, choose, plain, texts
from transformer_jax.data.readers.text import (
    MAX_LINE_CHARACTERS,
    STANDARD_INPUT,
    display_name,
    flag,
    gathered,
    is_stream,
    read_bytes,
)
from transformer_jax.errors import UserError
from transformer_jax.files import matching, to_path

logger = logging.getLogger(__name__)

T = TypeVar("T")
Text = TypeVar("Text", bound=Sequence[str])
_Column = Callable[[str, Side], Iterable[str]]
_LINE_START, _WORD_END = re.compile(r"(?<=\S\n)(?=\S)"), re.compile(r"(?<=\S)(?= \S)")
PREPARED = "prepared.json"  # It marks a folder that `prepare` wrote.
_MOST_COMMAS = 8  # In one name.
_SYSTEM_FILES = {"desktop.ini", "thumbs.db", "ehthumbs.db", "icon\r"}  # Those of macOS and Linux are mostly hidden.


def groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


def _matches(pattern: str) -> list[str]:
    if hub_files.is_on_hub(pattern):
        return [] if ",hf://" in pattern.replace(" ", "") else hub_files.matching(pattern)
    if pattern == STANDARD_INPUT or (pattern and to_path(pattern).exists()):
        return [pattern]
    return matching(pattern) if re.search(r"[*?[]", pattern) else []


def _files_in(name: str, folders: bool, above: tuple[str, ...] = ()) -> list[str]:
    if name == STANDARD_INPUT or hub_files.is_on_hub(name) or not to_path(name).is_dir():
        return [name]
    if (to_path(name) / PREPARED).exists():
        return [os.path.join(name, PREPARED)]
    if not folders:
        raise UserError(f"{name} is a folder.", f"Name files in it, as in '{name.rstrip('/')}/*.txt'.")
    real = os.path.realpath(name)
    require(real not in above, f"{name} is a link to a folder that it is in.", "Remove the link.")
    inside = sorted(os.path.join(name, path.name) for path in to_path(name).iterdir() if not path.name.startswith("."))
    return [file for path in inside for file in _files_in(path, True, (*above, real))]


def _is_blank(name: str) -> bool:
    if hub_files.is_on_hub(name):
        return not hub_files.LISTED[name][0]
    if is_stream(name) or to_path(name).stat().length > 256:
        return False
    return not any(block.removeprefix(codecs.BOM_UTF8).strip() for block in read_bytes(name))


def _files_of(part: str, matches: list[str], folders: bool, text_version: int) -> list[str]:
    names = list(dict.fromkeys(file for name in matches for file in _files_in(name, folders)))
    if names != [part] and text_version >= 3:
        names = [name for name in names if os.path.basename(name).lower() not in _SYSTEM_FILES]
        # Of aligned files, an empty one stays an error: its partner's lines would meet those of the next.
        names = [name for name in names if not (folders and _is_blank(name))]
    require(names, f"{part} has no files with text in them.", "Name a folder of text files.")
    return names


def expand_parts(
    spec: str, folders: bool = False, text_version: int = 3, as_stored: bool = False
) -> list[tuple[str, list[str]]]:
    """Each path or glob of a comma-separated list, with its files. A comma that is part of a name stays there.

    With `folders`, a folder stands for the files in it and below it that are neither hidden nor empty. Only
    `as_stored` leaves files on the hub, and takes a prepared folder, as the name of its description.
    """
    found, parts = [], spec.split(",")
    while parts:
        joined = ((count, ",".join(parts[:count])) for count in range(min(len(parts), _MOST_COMMAS + 1), 0, -1))
        for count, part in ((count, form) for count, text in joined for form in dict.fromkeys([text, text.strip()])):
            if matches := _matches(part):
                names = _files_of(part, matches, folders, text_version)
                is_text = as_stored or PREPARED not in map(os.path.basename, names)
                require(is_text, f"{part} is a prepared folder, which only training reads.", "Name files of text.")
                found.append((part, names if as_stored else [*map(hub_files.fetched, names)]))
                parts = parts[count:]
                break
        else:
            raise UserError(f"There is no file {','.join(parts).strip()!r}.", f"Check the path, from {os.getcwd()}.")
    return found


def expand(spec: str, folders: bool = False) -> list[str]:
    """The files that a path, a glob or a comma-separated list names."""
    return [name for _, names in expand_parts(spec, folders) for name in names]


def labels_of(specs: Sequence[str]) -> list[str]:
    """A short name for each path or glob, from as many of its last parts as it takes to tell them apart.

    >>> labels_of(["data/news.txt.gz", "data/blimp/*.jsonl"]), labels_of(["a/dev.txt", "b/dev.txt"])
    (['news', 'blimp'], ['a-dev', 'b-dev'])
    """
    paths = [[part.partition(".")[0] for part in re.split(r"[*?[]", spec)[0].split("/")] for spec in specs]
    paths = [[re.sub(r"[^\w-]+", "_", part) for part in path if part] or ["files"] for path in paths]
    for depth in range(1, max(map(len, paths), default=0) + 1):
        if len(set(labels := ["-".join(path[-depth:]) for path in paths])) == len(specs):
            return labels
    return [f"{path[-1]}-{number}" for number, path in enumerate(paths, 1)]


def _without_trailing(rows: Iterable[Text]) -> Iterator[Text]:
    """Without the lines, or rows of cells, that are empty and have no text after them."""
    blank, held = None, 0
    for row in rows:
        if not any(row):
            blank, held = row, held + 1
            continue
        if blank is not None:
            yield from itertools.repeat(blank, held)
            blank, held = None, 0
        yield row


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


class _Everything(set[tuple[str, ...]]):
    def __contains__(self, item: object) -> bool:
        return True


class Reader:
    """Reads plain text and tables, lazily. Each method takes what `expand` takes, or a list of names."""

    def __init__(self, options: DataConfig | None = None, quiet: bool = False) -> None:
        self.options = options or DataConfig()
        # Training reads a file several times, and says once how it did.
        self.told: set[tuple[str, ...]] = _Everything() if quiet else set()

    def _rows(self, name: str, sides: Sequence[Side], named: Sequence[Side], several: bool = False) -> Iterator[Cells]:
        """The text of `sides` in each row of a file, to which the column options of the `named` sides apply."""
        columns, shown = columns_for(self.options, *named), display_name(name)
        content = open_content(name, self.options, columns)
        if not isinstance(content, Table):
            if len(sides) > 1 and any(map(str.strip, content)):
                raise UserError(
                    f"{shown} has one side only.",
                    "Name the file of translations too, or a table that has both. If tabs part the two sides, give "
                    f"--source_column=1 and {flag('target_column', '2')}.",
                )
            yield from zip(content)
        elif content.names:
            chosen = self._choose(shown, content, sides, columns, several)
            rows = texts(shown, content, chosen)
            for cells in rows:
                if any(cells) and (name, *sides) not in self.told:
                    self.told.add((name, *sides))
                    logger.info(account(shown, content, sides, chosen, cells))
                yield cells
                if any(cells):
                    break
            yield from rows

    def _choose(
        self, name: str, table: Table, sides: Sequence[Side], columns: dict[Side, str], several: bool
    ) -> list[int]:
        if self.options.text_version == 1 and len(sides) > 1:
            return [choose(name, table, [side], {side: columns[side]}, False)[0] for side in sides]
        chosen = choose(name, table, sides, columns, several)
        others = [plain(column) for index, column in enumerate(table.names) if index not in chosen]
        if "instruction" in others and not any(columns.values()) and self.options.text_version > 1:
            raise UserError(
                f"{name} has instructions, which would be ignored. It has: {', '.join(table.names)}.",
                "Join each instruction to its input, or name the fields to use with --source_column and "
                f"{flag('target_column')}.",
            )
        return chosen

    def _column(self, name: str, side: Side) -> Iterator[str]:
        """One side of a pair whose other side is in another file."""
        return (normalise(cell) for (cell,) in self._rows(name, [side], [side]))

    def lines(self, files: str | list[str], side: Side, live: bool = False) -> Iterator[str]:
        """Each line, or each cell of the column for `side`, as it stands.

        Blank lines at a file's end are left out, so each is held back until text follows. A `live` pipe's are not.
        """
        for name in _names(files):
            rows = self._rows(name, [side], ["text"] if side == "text" else PAIR)
            lines = (line if line.strip() else "" for (line,) in rows)
            yield from _refuse_empty(lines if live and is_stream(name) else _without_trailing(lines), name)

    def _both_sides(self, names: list[str], several: bool = False) -> Iterator[Cells]:
        for name in names:
            rows = (tuple(map(normalise, cells)) for cells in self._rows(name, PAIR, PAIR, several))
            yield from _refuse_empty(_without_trailing(rows), name)

    def _holds_both(self, sources: list[str], targets: list[str]) -> bool:
        """Whether the targets are to be found in the tables of the sources. Plain text twice is a copy task."""
        if STANDARD_INPUT in sources and STANDARD_INPUT in targets:
            raise UserError("Both sides cannot come from standard input.", "Name a file for one of them.")
        if not targets or STANDARD_INPUT in sources + targets:
            return not targets
        columns = columns_for(self.options, *PAIR)
        same = [*map(to_path, sources)] == [*map(to_path, targets)]
        return same and all(kind_of(name, self.options, columns) in TABLE_KINDS for name in sources)

    def pairs(self, sources: str | list[str], targets: str | list[str]) -> Iterator[tuple[str, str]]:
        """Aligned, normalised sentences. Without `targets`, both sides come from the tables in `sources`."""
        left, right = _names(sources), _names(targets) if targets else []
        if self._holds_both(left, right):
            yield from ((source, target) for source, target in self._both_sides(left))
        else:
            yield from _aligned(left, right, self._column)

    def test_set(self, sources: list[str], references: Sequence[list[str]]) -> list[Cells]:
        """Each source with all its references, which are whole sets of files or else columns of the sources' table."""
        if len(references) <= 1 and self._holds_both(sources, references[0] if references else []):
            rows = list(self._both_sides(sources, several=True))
            if len(set(map(len, rows))) > 1:
                raise UserError(f"{', '.join(sources)} have unequal numbers of references.", "Evaluate on each alone.")
            return rows

        @functools.cache  # A pipe can be read once.
        def rows_of(name: str, side: Side) -> list[Cells]:
            return list(self._rows(name, [side], [side], several=True))

        def column(name: str, side: Side, number: int = 0) -> list[str]:
            return [normalise(cells[number % len(cells) if side == "target" else 0]) for cells in rows_of(name, side)]

        def length(names: list[str], side: Side) -> int:
            return sum(1 for name in names for _ in _without_trailing(column(name, side)))

        aligned: list[list[tuple[str, str]]] = []
        for names in references:
            if self._holds_both(sources, names):
                aligned.append(list(self.pairs(sources, names)))
                continue
            # A list of files is one text in parts, unless each part is as long as the source.
            are_whole = {length([name], "target") for name in names} == {length(sources, "source")}
            for parts in [[name] for name in names] if are_whole else [names]:
                for number in range(max(map(len, rows_of(parts[0], "target")), default=1)):
                    aligned.append(list(_aligned(sources, parts, functools.partial(column, number=number))))
        rows_of_pairs = itertools.zip_longest(*aligned, fillvalue=("", ""))
        return [(pairs[0][0], *(reference for _, reference in pairs)) for pairs in rows_of_pairs]

    def documents(self, files: str | list[str], unit: str = "file") -> Iterator[Iterator[str]]:
        """A language model's documents, each as consecutive parts, so that one may be larger than memory."""
        for name in _names(files):
            kind = kind_of(name, self.options, columns_for(self.options, "text"))
            if unit == "line" or kind in TABLE_KINDS or (kind is None and self.options.target_column):
                yield from (iter([line]) for line in self.lines([name], "text") if line)
            elif unit == "paragraph":
                runs = itertools.groupby(self.lines([name], "text"), key=bool)
                too_long = (
                    f"{display_name(name)} has a paragraph",
                    "Part paragraphs by blank lines, or read it by line.",
                )
                for lines in (lines for is_text, lines in runs if is_text):
                    yield iter(["\n".join(gathered(lines, memory_limit(self.options, MAX_LINE_CHARACTERS), *too_long))])
            else:
                yield _refuse_empty(in_parts(text_of(name, self.options)), name)


def _aligned(sources: list[str], targets: list[str], column: _Column) -> Iterator[tuple[str, str]]:
    # File by file where possible, since two mistakes could cancel in the totals.
    by_file = len(sources) == len(targets)
    for left, right in [([a], [b]) for a, b in zip(sources, targets, strict=True)] if by_file else [(sources, targets)]:
        yield from _refuse_empty(_without_trailing(_zipped(left, right, column)), ", ".join(left))


def _zipped(sources: list[str], targets: list[str], column: _Column) -> Iterator[tuple[str, str]]:
    def sentences(names: list[str], side: Side) -> Iterable[str]:
        if len(names) == 1:
            return column(names[0], side)
        return (line for name in names for line in _refuse_empty(_without_trailing(column(name, side)), name))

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


def _names(files: str | list[str]) -> list[str]:
    return expand(files) if isinstance(files, str) else files


def in_parts(blocks: Iterable[str], size: int = 1 << 16, ends: bool = True) -> Iterator[str]:
    """Text cut where no tokenizer joins two characters. If it `ends`, it is with one newline, not none or many."""
    text, any_text, waiting = "", False, []
    for block in itertools.chain(blocks, [""]):
        waiting.append(block)
        if block.isspace():  # To look at a run of white space again with each block would take quadratic time.
            continue
        text, start, waiting = text + "".join(waiting), 0, []
        end = len(text.rstrip())
        while len(text) > start + 2 * size and end > start + size:
            edge = _LINE_START.search(text, start + size, start + 2 * size)
            edge = edge or _WORD_END.search(text, start + size, start + 2 * size)
            cut = edge.start() if edge else start + size
            yield text[start:cut]
            start, any_text = cut, True
        text = text[start:]
    if any_text or text.strip():
        yield text.rstrip("\n") + "\n" if ends else text
