"""JSON Lines, JSON arrays and Parquet: tables whose rows name their own columns."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from transformer_jax.data.readers.tables import Row, Table, plain
from transformer_jax.data.readers.text import split_lines
from transformer_jax.errors import UserError
from transformer_jax.files import to_path

_ABSENT = object()


class Records(NamedTuple):
    """Each with its number. `unit` is what those count."""

    numbered: Iterator[tuple[int, dict[str, Any]]]
    unit: str

    def as_table(self) -> Table:
        """The first record says which columns there are."""
        head = list(itertools.islice(self.numbered, 1))
        names, records = list(head[0][1]) if head else [], itertools.chain(head, self.numbered)
        rows: Iterator[Row] = ((number, [record.get(key, _ABSENT) for key in names]) for number, record in records)
        return Table(names, rows, unit=self.unit)


def _records(name: str, records: Iterable[tuple[int, Any]], unit: str) -> Records:
    def fields(number: int, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise UserError(
                f"{name}, {unit} {number}, is not an object.", 'Write it as {"source": ..., "target": ...}.'
            )
        if isinstance(record.get("translation"), dict):
            record = record["translation"]
        return {plain(field): value for field, value in record.items()}

    return Records(((number, fields(number, record)) for number, record in records), unit)


def _loaded(name: str, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{name}, line {line}, is not valid JSON: {getattr(error, 'msg', error)}.",
            "Put one whole object on each line, or all of them in one array. If the file is cut off, copy it again.",
        ) from None


def json_records(name: str, start: str, blocks: Iterable[str]) -> Records:
    """`start` is how the text in `blocks` begins. An array is read into memory whole."""
    if start.lstrip().startswith("["):
        return _records(name, enumerate(_loaded(name, "".join(blocks), 1), 1), "record")
    lines = enumerate(split_lines(name, blocks), 1)
    return _records(name, ((number, _loaded(name, line, number)) for number, line in lines if line.strip()), "line")


def parquet_records(name: str) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{name} is Parquet, and pyarrow is not installed.", "Install the `parquet` extra.") from None

    def records() -> Iterator[Any]:
        with to_path(name).open("rb") as stream:
            try:
                for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=4096):
                    yield from batch.to_pylist()
            except (pyarrow.ArrowException, OSError) as error:
                raise UserError(f"{name} is not a whole Parquet file: {error}", "Download or copy it again.") from None

    return _records(name, enumerate(records(), 1), "row")
