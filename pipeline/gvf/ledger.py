"""What an evaluation has planned, drawn and asked so far, on disk, so that it can go on from there.

Everything is written here before the judge sees it. The answers themselves are in the vote store.
Each question has a file for each size that it was asked at, so no ledger takes the place of another.
"""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ...data.errors import UserError
from ...data.files import read_versioned, write_json
from .study import FEWEST_LABELS, plan_looks

FORMAT = 2
FIRST_FORMAT_FILE = "ledger.json"  # format 1 kept one ledger, which is read and never written
FRESH_SHARE = 0.2  # of the budget, kept for the winner. The more it is, the wider the others' intervals


class Replies(BaseModel):
    prompts: list[int]  # places in the evaluation's list of prompts
    texts: list[str]
    signals: dict[str, list[float]]  # the cheap cumulants
    measured_by: str = ""  # a key of the models and functions that gave those


class Batch(BaseModel):
    """A look's replies."""

    replies: Replies
    opponents: Replies | None  # the starting model's, one for each slot, where the judge votes
    shares: list[float]
    log_probs: list[list[float | None]]  # None where a candidate has other tokens
    propensities: list[float] = []
    picked: list[int] = []  # the replies that go to the judge


class Duel(BaseModel):
    """New replies from one candidate and from the starting model, to the same prompts."""

    candidate: str
    after: Replies
    before: Replies
    judged: int  # how many of the pairs, from the first, go to the judge
    labels: int  # what those cost


class Ledger(BaseModel):
    key: str  # of the candidates, prompts and judge
    budget: int = 0
    samples: int = 0
    plan: list[tuple[int, int]] = []  # the replies and labels of each look
    reserve: int = 0  # labels for duels
    batches: list[Batch] = []
    duels: list[Duel] = []
    rounds: list[int] = []  # the store's rounds that it asked in format 1, which named no judge there
    size: tuple[int, int] = (0, 0)  # the budget and samples that were asked for

    @classmethod
    def open(
        cls, folder: Path, key: str, first_format_key: str, samples: int, budget: int, useful: float = 1
    ) -> "Ledger":
        """The one that was saved for this question and size. Failing that, the largest is made to fit.

        `useful` is the share of replies that are worth a label. New looks have enough of those.
        """
        paths = [*sorted(folder.glob(f"ledger-{key}-*.json")), *folder.glob(FIRST_FORMAT_FILE)]
        saved = [ledger for ledger in map(_read, paths) if ledger.key in (key, first_format_key)]
        for ledger in saved:
            if ledger.size == (budget, samples):
                return ledger
        ledger = max(saved, key=lambda ledger: (ledger.budget, ledger.samples), default=cls(key=key))
        ledger.key = key
        ledger.size = (budget, samples)
        if budget < ledger.budget or samples < ledger.samples:
            ledger._cut_back(budget)
        ledger._extend(samples, budget, useful)
        return ledger

    @classmethod
    def planned(cls, samples: int, budget: int) -> "Ledger":
        """A new one, of no question."""
        ledger = cls(key="")
        ledger._extend(samples, budget)
        return ledger

    def reserves(self, looks: int) -> list[int]:
        """The labels for duels after so many looks, and then, if the winner is still not verified, all.

        An early stop saves its part of the reserve too, unless that has been spent.
        """
        bought = sum(duel.labels for duel in self.duels)
        planned = [labels for _, labels in self.plan]
        due = self.reserve * sum(planned[:looks]) // max(sum(planned), 1)
        return sorted({min(max(due, bought), self.reserve), self.reserve})

    def _cut_back(self, budget: int) -> None:
        """Keeps the looks that were drawn and then the duels, as far as the budget covers them."""
        self.plan = self.plan[: len(self.batches)]
        while (spent := sum(labels for _, labels in self.plan)) > budget:
            del self.plan[-1], self.batches[-1]
        while (fresh := sum(duel.labels for duel in self.duels)) > budget - spent:
            del self.duels[-1]
        self.reserve = max(fresh, min(int(budget * FRESH_SHARE), budget - spent)) if spent else fresh
        self.budget = spent + self.reserve

    def _extend(self, samples: int, budget: int, useful: float = 1) -> None:
        extra = budget - self.budget if budget - self.budget >= FEWEST_LABELS else 0
        kept = min(max(int(budget * FRESH_SHARE) - self.reserve, 0), int(extra * FRESH_SHARE))
        labels = extra - kept
        replies = max(samples - sum(replies for replies, _ in self.plan), math.ceil(labels / useful))
        if labels and (judged := [look for look in self.plan if look[1]]):
            # Looks count by their replies, so each should have as many labels to a reply.
            replies = max(replies, labels * judged[0][0] // judged[0][1])
        if labels or replies > 0:
            self.plan += plan_looks(replies, labels)
        self.budget += extra
        self.samples = samples
        self.reserve += kept

    def save(self, folder: Path) -> None:
        budget, samples = self.size
        path = folder / f"ledger-{self.key}-{budget}-{samples}.json"
        write_json(path, {"format": FORMAT, **self.model_dump()})


def _read(path: Path) -> Ledger:
    try:
        if path.name == FIRST_FORMAT_FILE:
            return Ledger(**_upgraded(read_versioned(path, 1)))
        return Ledger(**read_versioned(path, FORMAT))
    except (ValidationError, KeyError, TypeError):
        raise UserError(f"{path} is damaged: restore it, or move it away to draw its replies again") from None


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {
        "batches": [{**batch, "propensities": batch["chances"]} for batch in saved["batches"]],
        "rounds": [part["round"] for part in saved["batches"] + saved["duels"] if part["round"]],
    }
