"""The costly judge of `evaluate`. Its answers go to the vote store, so none is paid for twice.

Each of the store's evaluation rounds belongs to one judge for good. A pair is looked up in all the rounds of
its judge, whichever evaluation asked it, and only the rest go into a new round.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean

import numpy as np

from ...data.records import Content, Pair, Prompt, Vote, digest
from ...data.store.database import FILE, PEOPLE
from ...data.store.rounds import evaluation_round, is_evaluation
from ...data.store.votes import Store
from ...reward_model.base import PolicyTokens
from ...runtime.compute import Compute
from ...runtime.ranks import Ranks
from ..labelling.collect import collect
from ..labelling.judges import judge_identity, scorer_for
from ..labelling.scorer import remembered_scores, remembering
from ..labelling.settings import LLM, LabellingSettings
from .estimator import Array

Wins = dict[str, dict[str, float]]  # by a pair's key and a reply's digest: that reply's mean vote


class Judge:
    """A label is one vote on a pair or, from a judge that scores, one reply's score."""

    def __init__(
        self,
        name: str,
        settings: LabellingSettings,
        store: Path,
        exports: Path,
        compute: Compute,
        ranks: Ranks,
        policy_tokens: PolicyTokens | None = None,
    ) -> None:
        """`exports` is the folder for the files that the `file` judge hands out."""
        self.name = name
        self.key = judge_identity(name, settings)
        self.scorer = scorer_for(name, compute, policy_tokens)
        llm = settings.llm
        brief = (llm.url, llm.model, llm.options, settings.guidelines) if name == LLM else None
        self.first_format_key = self.scorer.name if self.scorer else digest(name, brief)
        self.pair_cost = 2 if self.scorer else 1
        # Second opinions and gold questions would be labels beyond the budget.
        self._settings = settings.model_copy(update={"labeller": name, "overlap": 0, "gold": None})
        self._owner = PEOPLE if name in (PEOPLE, FILE) else self.key
        self._store = store
        self._exports = exports
        self._ranks = ranks
        self._scored: set[tuple[str, Content]] = set()
        self._read: Wins = {}  # of each pair compared; empty where it had no vote

    @property
    def used(self) -> int:
        """The labels that were given, of those asked for since `start_over`."""
        return len(self._scored) + self.pair_cost * (len(self._read) - self.skipped)

    @property
    def skipped(self) -> int:
        return sum(not sides for sides in self._read.values())

    def start_over(self) -> None:
        self._scored.clear()
        self._read.clear()

    def adopt(self, rounds: Iterable[int]) -> None:
        """Takes on those of these rounds that are nobody's yet."""

        def claim() -> None:
            with Store(self._store) as store:
                for round in filter(store.batch, rounds):
                    store.remember(_owner_note(round), self._owner)

        self._ranks.on_main(claim)

    def score(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> Array:
        self._scored |= {(prompt.key, reply) for prompt, reply in zip(prompts, replies)}
        return self._scores(prompts, replies)

    def _scores(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Array:
        def ask() -> list[float]:
            assert self.scorer is not None
            with Store(self._store) as store:
                return remembered_scores(store, self.scorer, prompts, replies)

        return np.array(self._ranks.on_main(ask))

    def both_scores(self, pairs: Sequence[Pair]) -> Array:
        """Of pairs that were compared, and so are paid for: [pairs, 2]. Equal replies cost one label now."""
        self._scored |= {(pair.prompt.key, pair.response_a) for pair in pairs if is_free(pair)}
        prompts = [pair.prompt for pair in pairs for _ in "ab"]
        replies = [text for pair in pairs for text in (pair.response_a, pair.response_b)]
        return self._scores(prompts, replies).reshape(-1, 2)

    def compare(self, pairs: Sequence[Pair]) -> Array:
        """1 where a won, 0 where b won, 0.5 for a tie and NaN without a vote. Equal replies tie for free."""
        asked = {pair.key: pair for pair in pairs if not is_free(pair)}

        def ask() -> Wins:
            with Store(self._store) as store:
                self._ask(store, asked)
                return self._wins(store, asked)

        wins = self._ranks.on_main(ask)
        self._read = wins | self._read  # the first reading stays, so that a change since then shows
        return np.array(
            [0.5 if is_free(pair) else wins[pair.key].get(digest(pair.response_a), np.nan) for pair in pairs]
        )

    def standing_votes(self) -> str | None:
        """The store's `votes_key`, or None if a vote that was read since `start_over` has changed."""

        def check() -> str | None:
            with Store(self._store) as store:
                key = votes_key(store)
                return key if self._wins(store, self._read) == self._read else None

        return self._ranks.on_main(check)

    def _ask(self, store: Store, pairs: dict[str, Pair]) -> None:
        """Goes on with each unfinished round that waits only for wanted pairs. The rest get a new round."""
        wanted = self._unsettled(store, pairs)
        for round in self._rounds(store):
            waiting = {pair.key for pair in store.open_pairs(round).values()}
            if waiting and waiting <= wanted.keys():
                self._collect(store, round)
                wanted = {key: pair for key, pair in wanted.items() if key not in waiting}
        if wanted := self._unsettled(store, wanted):
            with store.writing():
                round = next(each for each in map(evaluation_round, count(1)) if not store.batch(each))
                store.remember(_owner_note(round), self._owner)
                store.open_round(round, digest(list(wanted)))
                store.add_pairs(round, list(wanted.values()))
            self._collect(store, round)

    def _collect(self, store: Store, round: int) -> None:
        scorer = self.scorer and remembering(store, self.scorer)
        collect(store, round, self._settings, self._exports, scorer)

    def _unsettled(self, store: Store, pairs: dict[str, Pair]) -> dict[str, Pair]:
        """Those that this judge has not answered, skipped, or left behind in a closed round."""
        settled: set[str] = set()
        for round in self._rounds(store):
            votes = store.round_votes(round)
            done = {pair.key for pair in store.pairs(round)}
            done -= {pair.key for pair in store.open_pairs(round).values()}
            settled |= done - {vote.pair.key for vote in votes}
            settled |= {vote.pair.key for vote in votes if self._is_own(vote)}
        return {key: pair for key, pair in pairs.items() if key not in settled}

    def _wins(self, store: Store, keys: Iterable[str]) -> Wins:
        targets: dict[str, dict[str, list[float]]] = {key: defaultdict(list) for key in keys}
        for round in self._rounds(store):
            for vote in filter(self._is_own, store.round_votes(round)):
                if (sides := targets.get(vote.pair.key)) is not None:
                    sides[digest(vote.pair.response_a)].append(vote.target)
                    sides[digest(vote.pair.response_b)].append(1 - vote.target)
        return {key: {side: fmean(votes) for side, votes in sides.items()} for key, sides in targets.items()}

    def _is_own(self, vote: Vote) -> bool:
        """The store counts people's votes in any round, but they are not an automatic judge's."""
        return self._owner == PEOPLE or vote.source == "model"

    def _rounds(self, store: Store) -> list[int]:
        return [round for round in store.asked_rounds() if store.recall(_owner_note(round)) == self._owner]


def is_free(pair: Pair) -> bool:
    return pair.response_a == pair.response_b


def votes_key(store: Store) -> str:
    """Changes when a vote of `evaluate` comes late, is taken back or stops counting, or a round reopens."""
    votes: list[tuple[str, str]] = []
    gaps: list[tuple[int, bool]] = []
    for round in filter(is_evaluation, store.asked_rounds()):
        given = store.round_votes(round)
        votes += [(vote.pair.key, vote.winner) for vote in given]
        if len({vote.pair.key for vote in given}) < len(store.pairs(round)):
            gaps.append((round, store.is_full(round)))
    return digest(votes, *gaps)


def _owner_note(round: int) -> str:
    return f"judge of round {round}"
