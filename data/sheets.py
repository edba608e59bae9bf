"""CSV, TSV and xlsx: find the header under whatever stands above it, and keep every cell as text."""

import csv
import io
import zipfile
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from .columns import plain_name
from .errors import UserError
from .rows import MAX_RECORD, TOO_LONG, Row, check_size

HEADER_WITHIN = 30  # rows from the top
_NO_SEPARATOR = "\x1f"

csv.field_size_limit(MAX_RECORD)


def csv_rows(file: str, text: str, names: Collection[str]) -> Iterator[Row]:
    """The separator is the one under which a row reads most like a header."""
    separator, header = csv_header(text, names)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)

    def lines() -> Iterator[list[str]]:
        number = 0
        try:
            for number, line in enumerate(reader, 1):  # noqa: B007
                yield line
        except csv.Error as error:
            cause = TOO_LONG if "field limit" in str(error) else f"its quotes do not pair up ({error})"
            raise Row(file, number + 1, {}).error(cause) from None

    return _under_header(file, lines(), names)


def csv_header(text: str, names: Collection[str]) -> tuple[str, list[str]]:
    """The separator, and the header's cells."""
    headers = {}
    for separator in ",;\t|":
        top = list(islice(csv.reader(io.StringIO(text[:200_000]), delimiter=separator), HEADER_WITHIN))
        headers[separator] = max(top, key=lambda line: likeness(line, names), default=[])
    separator = max(headers, key=lambda separator: likeness(headers[separator], names))
    header = headers[separator]
    return separator if len(header) > 1 else _NO_SEPARATOR, header  # one column's commas are its text


def likeness(line: list[str], names: Collection[str]) -> tuple[int, int]:
    """How much a row looks like the header: by the names that we know, or with none by its width."""
    known = len({plain_name(cell) for cell in line if len(cell) < 200}.intersection(names))
    return known, sum(bool(cell.strip()) for cell in line) if known != 1 else 0


def xlsx_rows(file: str, data: bytes, names: Collection[str]) -> Iterator[Row]:
    """Rows of the visible sheets with the best header, so that a sheet of notes is passed over."""
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(file, len(data), sum(member.file_size for member in archive.infolist()))
    typed, computed = (
        openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (False, True)
    )
    known = {}
    for sheet in typed.worksheets:
        if sheet.sheet_state == "visible":
            top = islice(_sheet_lines(sheet, computed[sheet.title]), HEADER_WITHIN)
            known[sheet.title] = max((likeness(line, names)[0] for line in top), default=0)
    for title, count in known.items():
        if count >= min(3, max(known.values())):
            name = file if len(known) == 1 else f"{file} [{title}]"
            yield from _under_header(name, _sheet_lines(typed[title], computed[title]), names)


def _sheet_lines(typed: Any, computed: Any) -> Iterator[list[str]]:
    """A formula gives its result if that is text. Any other was a reply that began with `=`."""
    typed.reset_dimensions()  # some writers record a wrong size, which would hide rows
    computed.reset_dimensions()
    results = enumerate(computed.iter_rows())  # read only as far as the last formula
    for index, line in enumerate(typed.iter_rows()):
        values = [cell.value for cell in line]
        if any(cell.data_type == "f" for cell in line):
            result = next(cells for at, cells in results if at == index)
            values = [
                cell.value if cell.data_type in ("s", "str") and cell.value is not None else value
                for value, cell in zip(values, result)
            ]
        yield [_cell_text(value) for value in values]


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    text = "" if value is None else str(value)
    return text.replace("_x000D_\n", "\n").replace("\r\n", "\n")


def _under_header(file: str, lines: Iterable[list[str]], names: Collection[str]) -> Iterator[Row]:
    numbered = enumerate(lines, 1)
    top = list(islice(numbered, HEADER_WITHIN))
    if not top:
        return
    start, header = max(top, key=lambda entry: likeness(entry[1], names))
    header = [name.strip() for name in header]
    for name in header:
        if name and header.count(name) > 1:
            raise UserError(f"{file}, row {start}: two columns are named {name!r}; rename one")
    keys = [name or f"column {place}" for place, name in enumerate(header, 1)]
    for number, line in chain(top[start:], numbered):
        if not "".join(line).strip() or [cell.strip() for cell in line] == header:  # files joined end to end
            continue
        cells = {key: cell for key, name, cell in zip(keys, header, line + [""] * len(keys)) if name or cell}
        row = Row(file, number, cells, from_sheet=True)
        if "".join(line[len(header) :]).strip():
            raise row.error(
                f"{len(line)} cells under {len(header)} headings; quote text that holds a separator"
            )
        yield row
