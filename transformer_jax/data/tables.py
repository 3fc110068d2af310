"""One column of a TSV, CSV, JSON Lines or Parquet file."""

import collections
import contextlib
import csv
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from transformer_jax.data.lines import MAX_LINE_CHARACTERS, read_lines
from transformer_jax.errors import UserError
from transformer_jax.files import to_path

logger = logging.getLogger(__name__)

Side = Literal["source", "target", "text"]
Row = tuple[int, list[str]]  # The line on which it starts, and its cells.

_SIDE_NAMES = {
    "source": {"source", "src", "input", "source_text"},
    "target": {"target", "tgt", "trg", "output", "reference", "translation", "target_text"},
    "text": {"text", "content", "prompt", "sentence"},
}
_ID_NAMES = {"id", "index", "idx", ""}
_LANGUAGES = re.compile(
    r"(ar|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hu|it|ja|ko|lt|lv|nl|pl|pt|ro|ru|sv|th|tr|uk|vi|zh)([-_][a-z]{2})?"
    r"|eng|deu|fra|spa|arabic|chinese|czech|deutsch|dutch|english|french|german|hindi|italian|japanese|korean|polish"
    r"|portuguese|romanian|russian|spanish|turkish"
)
_HEAD_ROWS = 50


def table_format(name: str) -> str | None:
    """The kind of table that the file's name promises, or None for plain text."""
    found = re.search(r"\.(tsv|csv|jsonl|ndjson|json|parquet)(\.(gz|bz2|xz))?$", name.lower())
    return found[1] if found else None


def read_column(name: str, side: Side, column: str, encoding: str) -> Iterator[str]:
    """The cells of `column`, which is a name or a number. If it is empty, those of the column that suits `side`."""
    kind = table_format(name)
    if kind == "parquet":
        return _field(name, _parquet_records(name), side, column)
    lines = read_lines(name, encoding)
    if kind in ("tsv", "csv"):
        return _cells(name, _tsv_rows(lines) if kind == "tsv" else _csv_rows(name, lines), side, column)
    return _field(name, _json_records(name, lines), side, column)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _choose(name: str, names: Sequence[str], side: Side, column: str, ordered: bool) -> int:
    """Which of the columns is meant. Order says so only in a table: the keys of a record are often alphabetical."""
    plain = [_plain(cell) for cell in names]
    if column:
        found = [index for index, cell in enumerate(plain) if cell == _plain(column)]
        if not found and column.isdecimal() and 1 <= int(column) <= len(names):
            found = [int(column) - 1]
    else:
        others = [index for index, cell in enumerate(plain) if cell not in _ID_NAMES]
        found = [index for index in others if plain[index] in _SIDE_NAMES[side]]
        if not found and len(others) == 1:
            found = others
        elif not found and len(others) == 2 and side != "text":
            opposite = _SIDE_NAMES["target" if side == "source" else "source"]
            found = [index for index in others if plain[index] not in opposite]
            if len(found) == 2 and ordered:
                found = [found[side == "target"]]
    if len(found) != 1:
        flag = "source_column" if side == "source" else "target_column"
        problem = f"has no single column {column!r}" if column else f"does not show which column is the {side}"
        raise UserError(
            f"{name} {problem}. It has: {', '.join(names)}.", f"Name one with --{flag} (--data.{flag} for training)."
        )
    return found[0]


def _tsv_rows(lines: Iterable[str]) -> Iterator[Row]:
    def cell(text: str) -> str:
        # A quote is ordinary text, except in a cell that a spreadsheet has wrapped and whose quotes it has doubled.
        wrapped = '""' in text[1:-1] and re.fullmatch(r'"(?:[^"]|"")*"', text)
        return text[1:-1].replace('""', '"') if wrapped else text

    return ((number, [cell(text) for text in line.split("\t")]) for number, line in enumerate(lines, 1))


def _csv_rows(name: str, lines: Iterator[str]) -> Iterator[Row]:
    lines = (line.replace("\r", " ") + "\n" for line in lines)
    head = list(itertools.islice(lines, _HEAD_ROWS))

    def evenness(delimiter: str) -> int:
        widths: collections.Counter[int] = collections.Counter()
        with contextlib.suppress(csv.Error):
            widths.update(len(cells) for cells in csv.reader(head, delimiter=delimiter, strict=True) if len(cells) > 1)
        return max(widths.values(), default=0)

    csv.field_size_limit(MAX_LINE_CHARACTERS)
    # On a tie the rarer mark wins: prose has a comma on every line more often than it has a semicolon.
    delimiter = max("\t;,", key=evenness) if any(map(evenness, "\t;,")) else ","
    reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {start}, is not valid CSV: {error}.",
            "Close the quote and double each quote inside a cell. If the file is cut off, copy it again.",
        ) from None


def _is_header(cells: list[str], column: str, width: int) -> bool:
    plain = [_plain(cell) for cell in cells]
    if column and not column.isdecimal():
        return _plain(column) in plain and sum(map(bool, plain)) >= min(2, width)
    known = _ID_NAMES.union(*_SIDE_NAMES.values()) - {""}
    return sum(cell in known or bool(_LANGUAGES.fullmatch(cell)) for cell in plain) >= min(2, width)


def _cells(name: str, rows: Iterator[Row], side: Side, column: str) -> Iterator[str]:
    rows = (row for row in rows if any(cell.strip() for cell in row[1]))
    head = list(itertools.islice(rows, _HEAD_ROWS))
    if not head:
        return
    widths = collections.Counter(len(cells) for _, cells in head)
    width = max(widths, key=lambda size: (widths[size], size))
    names = [f"column {number}" for number in range(1, width + 1)]
    for index, (_, cells) in enumerate(head):
        if _is_header(cells, column, width):
            names, head = cells, head[index + 1 :]
            break
        if width == 1 or sum(bool(cell.strip()) for cell in cells) > 1:  # Only a title may stand above a header.
            break
    chosen = _choose(name, names, side, column, ordered=True)
    logger.debug("%s: the %s is %r.", name, side, names[chosen])
    for number, cells in itertools.chain(head, rows):
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{name}, line {number}, has {len(cells)} columns where the table has {len(names)}.",
                "Mend or remove that line. If it is a title above a header, name the columns that you want.",
            )
        yield cells[chosen]


def _json_records(name: str, lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{name}, line {number}, is not valid JSON: {getattr(error, 'msg', error)}.",
                    "Put one whole object on each line. If the file is cut off, copy it again.",
                ) from None


def _parquet_records(name: str) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{name} is Parquet, and pyarrow is not installed.", "Install the `parquet` extra.") from None
    with to_path(name).open("rb") as stream:
        try:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=4096)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{name} is not a whole Parquet file: {error}", "Download or copy it again.") from None


def _field(name: str, records: Iterable[tuple[str, Any]], side: Side, column: str) -> Iterator[str]:
    key = None
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{name}, {place}, is not an object.", 'Write each line as {"source": ..., "target": ...}.')
        if isinstance(record.get("translation"), dict):
            record = record["translation"]
        fields = {_plain(field): value for field, value in record.items()}
        if key is None:
            key = list(fields)[_choose(name, list(fields), side, column, ordered=False)]
        if key not in fields or not isinstance(fields[key], str | None):
            raise UserError(f"{name}, {place}, has no text under {key!r}.", "Mend or remove that record.")
        if re.search("[\ud800-\udfff]", text := fields[key] or ""):
            raise UserError(f"{name}, {place}, has half a surrogate pair.", "Mend or remove that record.")
        yield text
