"""Any source as numbered rows: JSON Lines, JSON, CSV, TSV, plain text, Parquet, xlsx or a dataset."""

import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from . import hub
from .columns import Columns, is_blank, plain_name
from .errors import UserError
from .rows import TOO_DEEP, Row, RowError, check_limits, check_size, size_limit
from .sheets import csv_header, csv_rows, likeness, xlsx_rows

_VALUE_START = re.compile(r"[^\s\ufeff]")


def read_rows(source: str, expected: Collection[str] = ()) -> Iterator[Row]:
    """Every row that is not empty, in order.

    `expected` are column names, beside the usual ones, by which to tell a sheet's header from its title.
    """
    names = Columns().names | {plain_name(name) for name in expected}
    path = Path(source).expanduser()
    for row in _file_rows(source, path, names) if hub.is_file(path) else hub.dataset_rows(source):
        try:
            check_limits(row.cells)
        except RowError as error:
            raise row.error(error) from None
        if not all(map(is_blank, row.cells.values())):
            yield row


def _file_rows(file: str, path: Path, names: Collection[str]) -> Iterator[Row]:
    data = _unpacked(file, path)
    suffix = Path(file.lower().removesuffix(".gz")).suffix
    if data.startswith(b"PAR1") or suffix == ".parquet":
        yield from _parquet_rows(file, data)
    elif data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or suffix == ".xlsx":
        try:
            yield from xlsx_rows(file, data, names)
        except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError):
            raise UserError(f"{file}: not a readable xlsx workbook; save it as xlsx or CSV") from None
    else:
        text = _decoded(file, data)
        del data
        yield from _text_rows(file, suffix, text, names)


def _unpacked(file: str, path: Path) -> bytes:
    try:
        size = path.stat().st_size
        check_size(file, size, size)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            size = len(data)
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(size_limit(size) + 1)
            check_size(file, size, len(data))
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return data


def _decoded(file: str, data: bytes) -> str:
    match = charset_normalizer.from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], preemptive_behaviour=False
    ).best()
    if match is None:
        raise UserError(f"{file}: not text in an encoding that we read; save it as UTF-8")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _text_rows(file: str, suffix: str, text: str, names: Collection[str]) -> Iterator[Row]:
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_rows(file, text)
    header = csv_header(text, names)[1]
    if suffix in (".csv", ".tsv") or likeness(header, names)[0] > 1:  # Excel saves tabs as .txt
        return csv_rows(file, text, names)
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return (Row(file, number, {"prompt": line}, "text line") for number, line in lines if line)


def _json_rows(file: str, text: str) -> Iterator[Row]:
    """JSON values one after another, however they are laid out. A list holds rows, and an object is one."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise Row(file, line, {}, "line").error(TOO_DEEP) from None
        except ValueError as error:
            # A line that was cut short is noticed only on the next one.
            at = line if text.startswith('{"', start) else getattr(error, "lineno", line)
            raise Row(file, at, {}, "line").error(
                f"not valid JSON ({getattr(error, 'msg', error)})"
            ) from None
        if isinstance(value, list):
            yield from (_json_row(file, number, item, "item") for number, item in enumerate(value, 1))
        else:
            yield _json_row(file, line, value, "line")


def _json_row(file: str, number: int, value: Any, unit: str) -> Row:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise Row(file, number, {}, unit).error("should be a JSON object, with a name for each field")
    return Row(file, number, value, unit)


def _parquet_rows(file: str, data: bytes) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_size(file, len(data), sum(group.total_byte_size for group in groups))
        cells = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
        yield from (Row(file, number, row) for number, row in enumerate(cells, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file}: not a readable Parquet file ({str(error).splitlines()[0]})") from None
