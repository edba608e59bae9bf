"""What an evaluation has planned, drawn and asked so far, on disk, so that it can go on from there.

Everything is written here before the judge sees it. The answers themselves are in the vote store.
"""

from pathlib import Path

from pydantic import BaseModel

from ...data.files import read_versioned, write_json
from .study import plan_looks

FORMAT = 1
FRESH_SHARE = 0.25  # of the budget, kept for the winner
FEWEST_LABELS = 8  # a smaller budget could not tell anything apart, and is left unspent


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
    chances: list[float] = []
    picked: list[int] = []  # the replies that go to the judge
    round: int = 0  # in the vote store


class Duel(BaseModel):
    """New replies from one candidate and from the starting model, to the same prompts."""

    candidate: str
    after: Replies
    before: Replies
    judged: int  # how many of the pairs, from the first, go to the judge
    labels: int  # what those cost
    round: int


class Ledger(BaseModel):
    key: str  # of the candidates, prompts and judge
    budget: int = 0
    samples: int = 0
    plan: list[tuple[int, int]] = []  # the replies and labels of each look
    reserve: int = 0  # labels for duels
    batches: list[Batch] = []
    duels: list[Duel] = []

    @classmethod
    def open(cls, path: Path, key: str, samples: int, budget: int) -> "Ledger":
        """Goes on with the saved one, if it asked the same question."""
        ledger = cls(**read_versioned(path, FORMAT)) if path.exists() else cls(key=key)
        if ledger.key != key:
            ledger = cls(key=key)
        if budget < ledger.budget or samples < ledger.samples:
            ledger._cut_back(budget)
        ledger._extend(samples, budget)
        return ledger

    def _cut_back(self, budget: int) -> None:
        """Keeps the looks that were drawn and then the duels, as far as the budget covers them."""
        self.plan = self.plan[: len(self.batches)]
        while (spent := sum(labels for _, labels in self.plan)) > budget:
            del self.plan[-1], self.batches[-1]
        while (fresh := sum(duel.labels for duel in self.duels)) > budget - spent:
            del self.duels[-1]
        self.reserve = max(fresh, min(int(budget * FRESH_SHARE), budget - spent)) if spent else fresh
        self.budget = spent + self.reserve

    def _extend(self, samples: int, budget: int) -> None:
        extra = budget - self.budget if budget - self.budget >= FEWEST_LABELS else 0
        kept = min(max(int(budget * FRESH_SHARE) - self.reserve, 0), int(extra * FRESH_SHARE))
        labels, replies = extra - kept, samples - sum(replies for replies, _ in self.plan)
        if labels and (judged := [look for look in self.plan if look[1]]):
            # Looks count by their replies, so each should have as many labels to a reply.
            replies = max(replies, labels * judged[0][0] // judged[0][1])
        if labels or replies > 0:
            self.plan += plan_looks(replies, labels)
        self.budget, self.samples, self.reserve = self.budget + extra, samples, self.reserve + kept

    def next_round(self) -> int:
        return min([0, *(part.round for part in (*self.batches, *self.duels))]) - 1

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **self.model_dump()})
