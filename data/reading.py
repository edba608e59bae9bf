"""Votes, pairs, prompts and demonstrations from any supported source. docs/data.md lists them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .columns import Columns, Fields
from .errors import UserError
from .hub import source_digest
from .layouts import EmptyRow, demonstration_of, no_column, prompt_of
from .progress import say
from .records import Demonstration, Pair, Prompt, Vote, digest, plain_text
from .rows import Row, RowError
from .tables import read_rows
from .verdicts import VERDICT_FIELDS, pairs_of, votes_of
from .winners import winner_codes
from .writing import pair_row

__all__ = ["read_demonstrations", "read_pairs", "read_prompts", "read_votes", "source_digest"]

T = TypeVar("T")
Table = list[tuple[Row, Fields]]


def read_votes(source: str, columns: Mapping[str, str] | None = None) -> list[Vote]:
    """Every vote, in order. `columns` maps our field names to the file's columns."""
    mapping = Columns(columns)
    table = _replies_together(_table(source, mapping))
    if table and not any(VERDICT_FIELDS.intersection(fields) for _, fields in table):
        _collect(source, table[:1], pairs_of, "pairs")  # missing replies are the first thing to mend
        raise table[0][0].error(no_column(table[0][0], "winner"))
    codes = winner_codes(
        (
            fields.get("winner", fields.get("chosen") if "rejected" not in fields else None)
            for _, fields in table
        ),
        mapping.codes,
    )
    return _collect(source, table, lambda row, fields: votes_of(row, fields, codes), "votes")


def read_pairs(source: str, columns: Mapping[str, str] | None = None) -> list[tuple[dict[str, Any], Pair]]:
    """Each row as the file has it, with its pair. A row of several pairs comes once for each."""

    def entries(row: Row, fields: Fields) -> list[tuple[dict[str, Any], Pair]]:
        pairs = list(pairs_of(row, fields).values())
        own_row = len(pairs) == 1 and "response" not in fields
        return [(row.cells if own_row else row.cells | pair_row(pair), pair) for pair in pairs]

    return _collect(source, _replies_together(_table(source, Columns(columns))), entries, "pairs")


def read_prompts(source: str, columns: Mapping[str, str] | None = None) -> list[Prompt]:
    """One prompt a row, in order, from a file of prompts, preferences or demonstrations."""

    def prompts(row: Row, fields: Fields) -> list[Prompt | str]:
        prompt = prompt_of(row, fields)
        return [prompt if plain_text(prompt.content).strip() else "no prompt"]

    return _collect(source, _table(source, Columns(columns)), prompts, "prompts")


def read_demonstrations(source: str, columns: Mapping[str, str] | None = None) -> list[Demonstration]:
    table = _table(source, Columns(columns))
    return _collect(source, table, lambda row, fields: [demonstration_of(row, fields)], "demonstrations")


def _table(source: str, columns: Columns) -> Table:
    table = []
    for row in read_rows(source, columns.mapped.values()):
        try:
            table.append((row, columns.fields(row)))
        except RowError as error:
            raise row.error(error) from None
    return table


def _replies_together(table: Table) -> Table:
    """A file with one scored reply a row becomes one row for each prompt and annotator."""
    first = table[0][1] if table else {}
    field = "score" if "score" in first else "rank"
    if "response" not in first or field not in first or {"rejected", "response_b"} & first.keys():
        return table
    joined: dict[str, tuple[Row, Fields]] = {}
    for row, fields in table:
        try:
            key = digest(prompt_of(row, fields).key, str(fields.get("annotator")))
        except RowError as error:
            raise row.error(error) from None
        _, together = joined.setdefault(key, (row, fields | {"responses": [], f"{field}s": []}))
        together.pop("winner", None)
        together["responses"].append(fields.get("response"))
        together[f"{field}s"].append(fields.get(field))
    return list(joined.values())


def _collect(
    source: str, table: Table, read: Callable[[Row, Fields], Iterable[T | str]], noun: str
) -> list[T]:
    """What `read` makes of each row. It gives a reason, as text, for whatever it leaves out."""
    found: list[T] = []
    skipped: dict[str, list[Row]] = {}
    for row, fields in table:
        try:
            results = list(read(row, fields))
        except EmptyRow as reason:
            results = [str(reason)]
        except RowError as error:
            raise row.error(error) from None
        for result in results:
            if isinstance(result, str):
                skipped.setdefault(result, []).append(row)
            else:
                found.append(result)
    reports = [_skip_report(reason, rows) for reason, rows in skipped.items()]
    if not found:
        raise UserError("; ".join([f"{source}: holds no {noun}", *reports]))
    for report in reports:
        say(f"{source}: {report}")
    return found


def _skip_report(reason: str, rows: list[Row]) -> str:
    """Names every row, with a run of them as a range."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and row.number - runs[-1][-1] in (0, 1):
            runs[-1][1:] = [row.number] if row.number != runs[-1][0] else []
        else:
            runs.append([row.number])
    numbers = ", ".join("-".join(map(str, run)) for run in runs)
    plural = "s" if len(runs) > 1 or len(runs[0]) > 1 else ""
    return f"skipped {len(rows):,} with {reason} ({rows[0].unit}{plural} {numbers})"
