"""The `evaluate` stage."""

from .context import Run
from .export import export_policy


def evaluate(run: Run) -> None:
    export_policy(run, run.latest(run.config.labelling.rounds + 1) or run.start, run.start)
