"""An evaluation's findings as the terminal shows them."""

from io import StringIO

from rich.console import Console
from rich.table import Table

from .digits import form_of
from .findings import Json

HIDDEN = ("finished", "repeated_runs", "disagreement")  # cumulants that only the report shows
UNWRAPPED = 10_000  # columns: no cell is folded or cut


def summary(found: Json) -> str:
    verified = f"verified with {found['labels_used']} labels" if found["verified"] else "unverified"
    return f"recommends {found['recommended']} ({verified})"


def as_text(found: Json) -> str:
    """The candidates' table, and the verdict under it."""
    lines = [*_table(found), f"evaluate {summary(found)}. {found['reason']}"]
    if against := found.get("against_start"):
        lines.append(_against_start(against, found["fresh"], form_of(found, "judge")))
    elif fresh := found["fresh"]:  # an earlier release's
        name = fresh.get("candidate", found["recommended"])
        rates = f"wins {fresh['win']:.0%}, ties {fresh['tie']:.0%} and loses {fresh['loss']:.0%}"
        lines.append(f"On {fresh['pairs']} fresh pairs against the start, {name} {rates}.")
    return "\n".join([*lines, *found["notes"]])


def _against_start(against: Json, fresh: Json | None, form: str) -> str:
    parts = []
    if gain := against["score_gain"]:
        parts.append(f"scores {_cell(gain, '+' + form)}")
    if rate := against["win_rate"]:
        pairs = f" on {fresh['pairs']} fresh pairs" if fresh and against["score_gain"] else ""
        parts.append(f"has a win rate of {_cell(rate, '.0%')}{pairs}")
    return f"Against the start, {against['candidate']} {', and '.join(parts)}."


def _table(found: Json) -> list[str]:
    columns = {name: form_of(found, name) for name in found["candidates"][0]["values"] if name not in HIDDEN}
    headings = [f"judge ({found['judge_gives']})" if name == "judge" else name for name in columns]
    table = Table("candidate", *headings, box=None, pad_edge=False)
    for candidate in found["candidates"]:
        mark = " *" if candidate["name"] == found["recommended"] else ""
        cells = (_cell(candidate["values"].get(name), form) for name, form in columns.items())
        table.add_row(candidate["name"] + mark, *cells)
    text = StringIO()
    console = Console(
        file=text, width=UNWRAPPED, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    console.print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def _cell(value: Json | None, form: str) -> str:
    return "{estimate:{0}} [{low:{0}}, {high:{0}}]".format(form, **value) if value else "-"
