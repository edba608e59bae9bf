"""One evaluation under way: look after look until the winner is clear, then the winner's fresh labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...data.progress import say
from ...data.records import Pair, Prompt, digest
from ...runtime.ranks import Ranks
from .decision import Decision, decide
from .estimator import Indices
from .fresh import FreshVotes, pairs_for
from .judge import Judge, is_free
from .ledger import Batch, Duel, Ledger, Replies
from .prompts import EvalPrompts
from .readings import RISK, claim_risk
from .sampling import CandidateSampler, ProxyScorers
from .settings import EvaluateSettings
from .study import REPLIES_A_PROMPT, EvalBatch, Study, prompt_slots

EVALUATE = 200  # sets this stage's seeds apart
ORDER, REPLIES, LABELS, BEFORE, AFTER = range(1, 6)  # the streams of random numbers
EXAMPLES = 6
FIRST_FORMAT_SETTINGS = {"candidates", "judge", "budget", "samples", "max_kl", "cumulants"}
FEWEST_CLUSTERS = 8  # fewer prompts say nothing of other prompts, so the intervals are then for these alone


@dataclass(frozen=True)
class Outcome:
    study: Study
    decision: Decision
    duel: Duel  # of the decision's challenger
    votes_key: str | None = None  # of the store as the decision saw it, where there is a judge


class Evaluator:
    def __init__(
        self,
        *,
        sampler: CandidateSampler,
        prompts: EvalPrompts,
        proxies: ProxyScorers,
        judge: Judge | None,
        settings: EvaluateSettings,
        seed: int,
        sampling_key: str,
        ledgers: Path,
        ranks: Ranks,
        ordered: bool = False,
        first_format_sampling_key: str | None = None,
    ) -> None:
        """`sampling_key` changes with the policy's and the chat's settings, which decide what a reply may be.

        `ordered` says that the candidates are the steps of one training, in order.
        `ledgers` is a folder, which evaluations of any candidates by any judge may share.
        A ledger of format 1 is taken up if `first_format_sampling_key` is what it was made with. Give that
        only with the same prompts in the same order.
        """
        self.candidates = sampler.candidates
        self.names = [candidate.name for candidate in self.candidates]
        self.proxies = proxies
        self.judge = judge
        self.settings = settings
        self._sampler = sampler
        self._seed = (seed, EVALUATE)
        self._pool = prompts
        self._ledgers = ledgers
        self._ranks = ranks
        self._ordered = ordered

        order = np.random.default_rng((*self._seed, ORDER)).permutation(len(prompts.prompts))
        self.prompts: list[Prompt] = [prompts.prompts[place] for place in order]
        _, self._cluster_of = np.unique([digest(p.cluster) for p in self.prompts], return_inverse=True)
        self.few_prompts = bool(self._cluster_of.max() + 1 < FEWEST_CLUSTERS)
        self._votes = judge is not None and judge.scorer is None

        keys = [candidate.key for candidate in self.candidates]
        asked = [prompt.key for prompt in self.prompts]
        question = digest(sampling_key, seed, asked, keys, judge and judge.key)
        first_question = digest(first_format_sampling_key, keys, judge and judge.first_format_key)
        self.first_format_key = digest(
            first_question, proxies.key, settings.model_dump(include=FIRST_FORMAT_SETTINGS)
        )
        samples = max(settings.samples, REPLIES_A_PROMPT * len(self.candidates))
        budget = settings.budget if judge else 0
        useful = 1 - 1 / len(self.candidates) if self._votes else 1  # the start's own win rate is known
        self.ledger = ranks.on_main(
            lambda: Ledger.open(ledgers, question, first_question, samples, budget, useful)
        )

    @property
    def held_out(self) -> bool | None:
        return self._pool.held_out(self.prompts[: self._prompts_used])

    @property
    def most_labels(self) -> int:
        """The budget, and what the precision needs beyond its reserve."""
        cost = self.judge.pair_cost if self.judge else 0
        return self.settings.budget + max(self._precise_pairs * cost - self.ledger.reserve, 0)

    @property
    def _precise_pairs(self) -> int:
        if not (precision := self.settings.precision) or not self.ledger.budget:
            return 0
        # A judge that scores gives its win rate on fresh pairs alone, which need no allowance for the pick.
        risk = claim_risk(len(self.names), len(self.ledger.plan)) if self._votes else RISK / 2
        return pairs_for(precision, risk)

    def evaluate(self) -> Outcome:
        """Labelling takes time, in which earlier votes may stop counting. Then all is decided again."""
        judge = self.judge
        if judge is None:
            return self._decide()
        judge.adopt(self.ledger.rounds)
        if self._precise_pairs:
            say(
                f"evaluate: a win rate within ±{self.settings.precision:g} takes {self._precise_pairs:,} "
                f"fresh pairs, so up to {self.most_labels:,} labels in all"
            )
        while True:
            judge.start_over()
            outcome = self._decide()
            if key := judge.standing_votes():
                return replace(outcome, votes_key=key)
            say("evaluate: some votes have changed since they were read, so it is deciding again")

    def _decide(self) -> Outcome:
        study = self._study()
        leading = decision = decide(study, self.names)
        for reserve in self.ledger.reserves(len(study.looks)):
            self._duel(leading, reserve)
            decision = decide(study, self.names, self._fresh_votes(leading, reserve))
            if decision.verified:
                break
        self._duel(decision, 0)
        name = self.names[decision.challenger]
        return Outcome(study, decision, next(duel for duel in self.ledger.duels if duel.candidate == name))

    def _study(self) -> Study:
        """Replays the saved looks, at no cost, and goes on from there."""
        ledger = self.ledger
        study = Study([], self._votes, len(ledger.plan), self.settings.max_kl, self._ordered)
        for number, (size, labels) in enumerate(ledger.plan):
            if number == len(ledger.batches):
                if number and labels and study.settled:
                    break
                ledger.batches.append(self._draw(study, size))
                self._save()
            batch = ledger.batches[number]
            look = self._eval_batch(batch, sum(len(earlier.clusters) for earlier in study.looks))
            if self.judge and labels:
                if not batch.picked:
                    self._pick(study.including(look), batch, labels)
                self._save()
                look = self._labelled(self.judge, batch, look)
            study = study.including(look)
        self._save()
        return study

    def _duel(self, decision: Decision, reserve: int) -> None:
        """New replies by the start and the challenger: for what is left of the reserve, or as examples."""
        ledger = self.ledger
        name = self.names[decision.challenger]
        cost = self.judge.pair_cost if self.judge else 1
        own = [duel for duel in ledger.duels if duel.candidate == name]
        pairs = (
            self._fresh_pairs(name, reserve) - sum(duel.judged for duel in own) if decision.wants_pairs else 0
        )
        pairs = max(pairs, 0)
        if pairs or not own:
            number = len(ledger.duels)
            places = self._next_prompts(max(pairs, EXAMPLES))
            before = self._sampler.replies(0, self.prompts, places, (*self._seed, BEFORE, number))
            seed = (*self._seed, AFTER, number)
            after = self._sampler.replies(decision.challenger, self.prompts, places, seed)
            duel = Duel(candidate=name, after=after, before=before, judged=pairs, labels=pairs * cost)
            ledger.duels.append(duel)
            self._save()
        self._sampler.release()

    def _fresh_pairs(self, name: str, reserve: int) -> int:
        """What earlier challengers have left of the reserve, or more if the precision needs it."""
        left = reserve
        own = 0
        for duel in self.ledger.duels:
            spent = min(duel.labels, left)
            left -= spent
            own += spent * (duel.candidate == name)
        return max((own + left) // (self.judge.pair_cost if self.judge else 1), self._precise_pairs)

    def _fresh_votes(self, decision: Decision, reserve: int) -> FreshVotes | None:
        """On the challenger's duels. Those of an earlier challenger are not asked further."""
        if self.judge is None or not decision.wants_pairs:
            return None
        name = self.names[decision.challenger]
        pairs: list[Pair] = []
        places: list[int] = []
        for duel in self.ledger.duels:
            if duel.candidate == name:
                rows = range(min(duel.judged, self._fresh_pairs(name, reserve) - len(pairs)))
                pairs += self._pairs(duel.after, rows, duel.before, rows)
                places += duel.after.prompts[: len(rows)]
        if not pairs:
            return None
        clusters = -1 - np.arange(len(pairs)) if self.few_prompts else self._cluster_of[places]
        answers = self.judge.compare(pairs)
        scores = None if self._votes else self.judge.both_scores(pairs)
        return FreshVotes(answers, clusters, np.array(list(map(is_free, pairs))), scores)

    def _draw(self, study: Study, size: int) -> Batch:
        asked = self._next_prompts(int(prompt_slots(size)[-1]) + 1)
        seed = (*self._seed, REPLIES, len(study.looks))
        return self._sampler.mixture(self.prompts, asked, size, self._votes, seed)

    @property
    def _prompts_used(self) -> int:
        in_looks = sum(int(prompt_slots(len(batch.log_probs))[-1]) + 1 for batch in self.ledger.batches)
        return in_looks + sum(len(duel.after.texts) for duel in self.ledger.duels)

    def _next_prompts(self, count: int) -> list[int]:
        """No prompt comes again until all have been used."""
        done = self._prompts_used
        return [place % len(self.prompts) for place in range(done, done + count)]

    def _eval_batch(self, batch: Batch, earlier: int) -> EvalBatch:
        slots = prompt_slots(len(batch.log_probs))
        self.proxies.measure(self.prompts, batch.replies)
        opposing = {}
        if batch.opponents:
            self.proxies.measure(self.prompts, batch.opponents)
            opposing = {name: np.array(values)[slots] for name, values in batch.opponents.signals.items()}
        clusters: Indices = earlier + slots if self.few_prompts else self._cluster_of[batch.replies.prompts]
        log_probs = np.nan_to_num(np.array(batch.log_probs, float), nan=-np.inf)
        signals = {name: np.array(values) for name, values in batch.replies.signals.items()}
        return EvalBatch(log_probs, np.array(batch.shares), clusters, signals, opposing)

    def _pick(self, study: Study, batch: Batch, labels: int) -> None:
        rng = np.random.default_rng((*self._seed, LABELS, len(study.looks)))
        propensities, picked = study.choose(labels, rng)
        batch.propensities = propensities.tolist()
        batch.picked = picked.tolist()
        worth = f"each is forecast to be worth {study.forecast():.1f} labels on one candidate alone"
        say(f"evaluate, look {len(study.looks)} of {study.planned}: asking for {labels} labels; {worth}")

    def _labelled(self, judge: Judge, batch: Batch, look: EvalBatch) -> EvalBatch:
        replies = batch.replies
        rows = batch.picked
        slots = prompt_slots(len(replies.texts)).tolist()
        free = None
        if batch.opponents:
            pairs = self._pairs(replies, range(len(slots)), batch.opponents, slots)
            answers = judge.compare([pairs[row] for row in rows])
            free = np.array(list(map(is_free, pairs)))
        else:
            prompts = [self.prompts[replies.prompts[row]] for row in rows]
            answers = judge.score(prompts, [replies.texts[row] for row in rows])
        return look.labelled(np.array(batch.propensities), np.array(rows), answers, free)

    def _pairs(self, ours: Replies, rows: Sequence[int], theirs: Replies, slots: Sequence[int]) -> list[Pair]:
        return [
            Pair(self.prompts[ours.prompts[row]], ours.texts[row], theirs.texts[slot], "evaluate")
            for row, slot in zip(rows, slots)
        ]

    def _save(self) -> None:
        self._ranks.on_main(lambda: self.ledger.save(self._ledgers))
