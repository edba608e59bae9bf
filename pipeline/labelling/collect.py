"""Fill a round with votes, from whichever labeller the config names."""

from pathlib import Path

from ...data.store import Store
from ...data.store_file import FILE, PEOPLE
from .scorer import Scorer, label_by_score
from .settings import LabellingSettings

__all__ = ["Scorer", "collect", "needs_scorer"]


def needs_scorer(labeller: str) -> bool:
    return labeller not in (PEOPLE, FILE, "llm")


def collect(
    store: Store, round: int, settings: LabellingSettings, folder: Path, scorer: Scorer | None = None
) -> None:
    """Return once the round is full."""
    if scorer is None:
        raise ValueError(f"the labeller {settings.labeller} needs a scorer")
    label_by_score(store, round, scorer)
