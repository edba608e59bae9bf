"""A run's `report.html`: the verdict, the candidates, the training curves, and replies before and after."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.files import write_text
from ...reward_model.metrics.statistics import Figures
from ..gvf.digits import form_of
from .overview import Overview
from .page import GOOD, MUTED, SERIES, plot, render
from .run_verdict import changes, facts, outcome, trust

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVES = {"reward": "Reward", "kl": "Distance from the start, nats"}
HEADINGS = {
    "reward": "Reward",
    "disagreement": "Reward's doubt",
    "kl": CURVES["kl"],
    "length": "Tokens",
    "finished": "Finished",
    "repeated_runs": "Repeated",
}
FORMS = {
    "kl": ".1f",
    "length": ".1f",
    "finished": ".0%",
    "repeated_runs": ".1%",
}
TRADE_OFFS = {
    ("reward", "judge"): (
        "Each point is a candidate, by the judge's labels alone, and #0 is the start. "
        "A gamed reward rises while the judge falls."
    ),
    ("kl", "reward"): "What each candidate's reward cost in distance from the start.",
}
SIZE = (4.8, 2.7)


def write_report(page: Path, run: Overview) -> None:
    """Without an evaluation, it has the facts and the training curves alone."""
    found = run.evaluation
    measured = found["candidates"][0]["values"] if found else {}
    gives_wins = found and found["judge_gives"] == "win rate"
    headings = HEADINGS | {"judge": "Win rate against the start" if gives_wins else "Judge's score"}
    forms = {name: form_of(found, name) for name in measured if found} | FORMS
    if gives_wins:
        forms["judge"] = ".0%"
    measure = next((name for name in ("judge", "reward") if name in measured), None)
    by_labels = None
    if measure and run.by_labels:
        draw = partial(_by_labels, run, measure, headings[measure], forms[measure])
        by_labels = plot(f"{headings[measure]}, by labels", draw, SIZE)
    text = render(
        "run.html",
        run=run,
        shared=run.shared,
        outcome=outcome(run),
        facts=facts(run),
        changes=changes(run),
        trust=trust(run),
        headings=headings,
        forms=forms,
        measure=measure,
        by_labels=by_labels,
        trade_offs=[
            (plot(f"{headings[y]} by {headings[x]}", partial(_scatter, found, x, y, headings), SIZE), caption)
            for (x, y), caption in TRADE_OFFS.items()
            if found and x in measured and y in measured
        ],
        curves=[
            plot(label, partial(_curve, run.steps, key), SIZE) for key, label in CURVES.items() if run.steps
        ],
    )
    write_text(page, text)


def _by_labels(run: Overview, measure: str, heading: str, form: str, axes: "Axes") -> None:
    counts, values = zip(*((count, each["values"][measure]) for count, each in run.by_labels))
    axes.axhline(values[0]["estimate"], color=MUTED, linestyle="--", linewidth=1)
    axes.plot(counts, [value["estimate"] for value in values], "o-")
    lows, highs = ([value[end] for value in values] for end in ("low", "high"))
    axes.vlines(counts, lows, highs, color=SERIES[0], alpha=0.35)
    axes.yaxis.set_major_formatter(f"{{x:{form}}}")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Labels", ylabel=heading)


def _curve(steps: Sequence[Figures], key: str, axes: "Axes") -> None:
    """Each round has a line of its own, since each has its own reward model."""
    for round in sorted({row["round"] for row in steps}):
        x, y = zip(*((place, row[key]) for place, row in enumerate(steps, 1) if row["round"] == round))
        axes.plot(x, y, marker="o" if len(steps) <= 40 else "", markersize=2.5, color=SERIES[1 - round % 2])
    axes.set(xlabel="Training step", ylabel=CURVES[key])
    axes.locator_params(axis="x", integer=True)


def _scatter(found: Figures, x: str, y: str, headings: dict[str, str], axes: "Axes") -> None:
    for row, candidate in enumerate(found["candidates"]):
        values, colour = candidate["values"], _colour(found, candidate)
        if (alone := candidate.get("judge_by_labels")) is not None:  # the estimate would echo the reward
            values = values | {"judge": values["judge"] | {"estimate": alone}}
        if x in values:
            point = values[x]["estimate"], values[y]["estimate"]
            axes.errorbar(*point, _reach(values[y]), _reach(values[x]), color=colour, elinewidth=1, alpha=0.4)
            axes.plot(*point, "o", color=colour)
            axes.annotate(f"#{row}", point, xytext=(4, 4), textcoords="offset points")
    axes.set(xlabel=headings[x], ylabel=headings[y])
    if y == "judge" and found["judge_gives"] == "win rate":
        axes.yaxis.set_major_formatter("{x:.0%}")


def _reach(value: Figures) -> Any:
    return np.abs([[value["estimate"] - value["low"]], [value["high"] - value["estimate"]]])


def _colour(found: Figures, candidate: Figures) -> str:
    if candidate["name"] == found["recommended"]:
        return GOOD
    return SERIES[0] if candidate["eligible"] else MUTED
