"""TSV and CSV, as programs write them and as spreadsheets save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from transformer_jax.config import DataConfig
from transformer_jax.data.readers.headers import has_known_names, is_header
from transformer_jax.data.readers.tables import Row, Table, require_narrow
from transformer_jax.data.readers.text import MAX_BLANK_LINES, MAX_LINE_CHARACTERS, MAX_WHOLE_CHARACTERS, flag
from transformer_jax.errors import UserError

_HEAD_ROWS, _QUOTE_LINES = 50, 10_000
_WRAPPED = re.compile(r'"(?:[^"]++|"")*+"')
_TSV_CELL = re.compile(rf"{_WRAPPED.pattern}(?=[\t\n])|[^\t\n]+")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _reach(cells: list[str]) -> int:
    """The row's width without the empty cells at its end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _ahead(lines: Iterator[str], count: int) -> list[str]:
    """The next `count` lines, or fewer if they are very long."""
    taken, size = [], 0
    for line in itertools.islice(lines, count):
        taken.append(line)
        size += len(line)
        if size > MAX_WHOLE_CHARACTERS:
            break
    return taken


def _parsed(name: str, lines: Iterable[str], first: int, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader, start = csv.reader((line.replace("\r", " ") + "\n" for line in lines), strict=True, **dialect), first
    try:
        for cells in reader:
            require_narrow(name, len(cells))
            yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {start}, has a quoted cell that is not valid CSV: {error}.",
            f"Close the quote and double each quote inside a cell. If quotes are text, give {flag('quotes', 'text')}.",
        ) from None


def _are_quoted(name: str, lines: list[str], first: int, text_version: int) -> bool:
    """Whether a spreadsheet wrapped cells of these TSV lines. It would have wrapped every cell that has a quote."""
    cells = _TSV_CELL.findall("\n".join(lines) + "\n")
    wrapped = [cell[1:-1] for cell in cells if _WRAPPED.fullmatch(cell)]
    others = [cell for cell in cells if not _WRAPPED.fullmatch(cell) and re.search(r"[^\d\s.]", cell)]
    if any('"' in cell for cell in others):
        return False
    spans_cells = any(re.search("[\t\n]", cell) for cell in wrapped)
    is_ragged = len({line.count("\t") for line in lines if line.strip()}) > 1
    if any('""' in cell for cell in wrapped) or (is_ragged if spans_cells else first == 1 and not others):
        return True
    if text_version < 3:  # It guessed by Excel, which wraps just the cells that have a comma.
        return not spans_cells and all("," in cell for cell in wrapped) and not any("," in cell for cell in others)
    raise UserError(
        f"{name}, line {first}, has quotes around a whole cell, which could be a spreadsheet's or part of the text.",
        f"Remove them with --quotes=csv, or keep them with {flag('quotes', 'text')}.",
    )


def tsv_rows(name: str, lines: Iterator[str], options: DataConfig) -> Iterator[Row]:
    quotes = options.quotes if options.text_version > 1 else "text"

    def cell(text: str) -> str:
        # Doubled quotes inside wrapping ones are no one's prose.
        return text[1:-1].replace('""', '"') if '""' in text[1:-1] and _WRAPPED.fullmatch(text) else text

    number = 0
    for number, line in enumerate(lines, 1):
        if '"' in line:
            ahead = [line, *_ahead(lines, _QUOTE_LINES)]
            break
        yield number, line.split("\t")
    else:
        return
    lines = itertools.chain(ahead, lines)
    if quotes == "csv" or (quotes == "auto" and _are_quoted(name, ahead, number, options.text_version)):
        yield from _parsed(name, lines, number, delimiter="\t")
    else:
        yield from ((at, [cell(text) for text in line.split("\t")]) for at, line in enumerate(lines, number))


def _dialect(name: str, head: list[str], quoting: int, columns: Collection[str], text_version: int) -> dict[str, Any]:
    def split(delimiter: str) -> list[list[str]]:
        rows: list[list[str]] = []
        with contextlib.suppress(UserError):
            rows.extend(cells for _, cells in _parsed(name, head, 1, delimiter=delimiter, quoting=quoting))
        return [cells for cells in rows if _filled(cells)]

    def evenness(delimiter: str) -> int:
        return max(collections.Counter(len(cells) for cells in split(delimiter) if len(cells) > 1).values(), default=0)

    # On a tie the rarer mark wins: prose has a comma on every line more often than it has a semicolon.
    delimiter = max("\t;,", key=evenness) if any(map(evenness, "\t;,")) else ","
    rows = split(delimiter)
    wide = [cells for cells in rows if len(cells) > 1]
    if text_version == 1 or not wide:
        return {"delimiter": delimiter}
    # A spreadsheet quotes only its own separator, so in a single column the other marks stand bare, as in prose.
    joints = [(left[-1:], right[:1]) for cells in wide for left, right in itertools.pairwise(cells)]
    spaced = all(right == " " for _, right in joints)
    if not has_known_names(wide[0], 2, columns, text_version):
        is_prose = delimiter != "\t" and all(right == " " or (left + right).isdecimal() for left, right in joints)
        is_ragged = len({len(cells) for cells in rows}) > 1
        if (len(rows[0]) == 1 and has_known_names(rows[0], 1, columns, text_version)) or (is_prose and is_ragged):
            return {"delimiter": "\0"}  # No text has one.
        if spaced and not any(columns) and text_version >= 3:
            raise UserError(
                f"{name} has a space after each {delimiter!r}, which could part its columns or be punctuation.",
                f"To split there, name a column, as in --source_column=1. Otherwise give {flag('format', 'text')}.",
            )
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def csv_rows(name: str, lines: Iterator[str], options: DataConfig, columns: Collection[str]) -> Iterator[Row]:
    head = _ahead(lines, _HEAD_ROWS)
    quoting = csv.QUOTE_NONE if options.quotes == "text" else csv.QUOTE_MINIMAL
    if head and (hint := re.fullmatch(r'sep=([^"\r])', head[0])):  # Excel's way to name the separator.
        return _parsed(name, itertools.chain(head[1:], lines), 2, delimiter=hint[1], quoting=quoting)
    dialect = _dialect(name, head, quoting, columns, options.text_version)
    return _parsed(name, itertools.chain(head, lines), 1, quoting=quoting, **dialect)


def _find_header(
    name: str, head: list[Row], width: int, header: str, columns: Collection[str], text_version: int
) -> int:
    """The header's index among `head`, which has no empty rows, or -1."""
    guess = text_version > 1
    for index, (number, cells) in enumerate(head if header != "no" else []):
        if has_known_names(cells, width, columns, text_version):
            return index
        below = head[index + 1 :]
        stands_apart = guess and bool(below) and below[0][0] > number + 1
        stands_apart = stands_apart and has_known_names(below[0][1], 1, columns, text_version)
        if (_filled(cells) == 1 and (width > 1 or stands_apart)) or (guess and cells[0].startswith("# ")):
            continue  # A title, if a header follows.
        verdict = header == "yes" or (guess and is_header(cells[:width], [row[:width] for _, row in below]))
        if verdict is None:
            raise UserError(
                f"{name}, line {number}, could be a header or text: {' | '.join(cells[:width])}",
                f"Say whether it is a header with --header=yes or {flag('header', 'no')}.",
            )
        return index if verdict else -1
    return 0 if header == "yes" else -1


def _has_title(rows: list[Row]) -> bool:
    return [_filled(cells) for _, cells in rows[:2]] == [1, 0] and len(rows) > 2


def as_table(name: str, rows: Iterator[Row], header: str, columns: Collection[str], text_version: int) -> Table:
    """In the first `text_version`, only usual names and those in `columns` make a header."""
    ahead: list[Row] = []
    head: list[Row] = []
    for row in rows:
        ahead.append(row)
        require_narrow(name, len(row[1]))
        if len(ahead) - len(head) > MAX_BLANK_LINES:
            raise UserError(f"{name} has more than {MAX_BLANK_LINES:,} empty rows.", "Remove them.")
        if _filled(row[1]):
            head.append(row)
        if len(head) == _HEAD_ROWS:
            break
    if not head:
        return Table([], iter([]))
    sizes = collections.Counter(len(cells) for _, cells in head)
    most = max(sizes, key=lambda size: (sizes[size], size))
    width = min(most, max(_reach(cells) for _, cells in head))
    names, notes = [f"column {number}" for number in range(1, width + 1)], "No line is a header."
    if (index := _find_header(name, head, width, header, columns, text_version)) >= 0:
        start, cells = head[index]
        most, width = len(cells), min(len(cells), max(_reach(cells) for _, cells in head[index:]))
        names, notes = cells[:width], f"Line {start} is the header."
        ahead = [row for row in ahead if row[0] > start]
    elif text_version > 1 and header == "auto" and width > 1 and _has_title(ahead):
        ahead, notes = ahead[2:], "Line 1 is a title."

    def checked() -> Iterator[Row]:
        for number, cells in itertools.chain(ahead, rows):
            if not any(map(str.strip, cells)):
                if text_version > 1 and (width == 1 or len(cells) > 1):  # An empty row, and not just an empty line.
                    yield number, [""] * width
            elif len(cells) < width or any(map(str.strip, cells[most:])):
                remedy = "Mend or remove that line. If it is a title above a header, name the columns that you want."
                if any(cell.startswith('"') or cell.endswith('"') for cell in cells):
                    remedy += f" If a quoted cell has a tab or a line break in it, give {flag('quotes', 'csv')}."
                raise UserError(f"{name}, line {number}, has {len(cells)} columns where the table has {width}.", remedy)
            else:
                yield number, cells

    return Table(names, checked(), ordered=True, notes=notes)
