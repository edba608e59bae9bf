"""Which candidate to ship, and why. All the evidence picks it, and the judge's labels alone verify it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .belief import Belief
from .fresh import EVEN, FreshVotes, against_start
from .readings import Readings
from .study import FEWEST_LABELS, Study

# Where there is no judge and `evaluate.max_kl` is not set. Divergence adds up along a reply.
LEAST_KL_LIMIT = 10
KL_LIMIT_A_TOKEN = 0.25
FURTHER = 2  # times that limit, where no candidate within it will do
MOST_DISAGREEMENT = 2.0  # times the starting model's
NEGLIGIBLE = 0.04  # of a study's unit: a point of win rate, not worth leaving the best measured candidate for


@dataclass(frozen=True)
class Decision:
    winner: int
    challenger: int  # the winner or, if that is the starting model, the best of the rest
    eligible: list[int]
    reason: str
    verified: bool = False  # whether the judge's labels show that it beats the start, or the start the rest
    separated: bool = False  # whether the winner is clearly ahead of all the eligible
    wants_pairs: bool = False  # whether the challenger should meet the start before the judge
    fresh: FreshVotes | None = None  # the challenger's
    belief: Belief | None = None  # of the values, where fresh pairs have added to the study's


def decide(study: Study, names: Sequence[str], fresh: FreshVotes | None = None) -> Decision:
    """`fresh` are the votes on the challenger of the decision that was made without them."""
    if study.unanswered and (study.judge is None or study.answered < FEWEST_LABELS):
        asked = study.answered + study.unanswered
        found = _without_judge(study, names)
        few = f"The judge answered {study.answered} of {asked} pairs, too few to go by."
        return replace(found, reason=f"{few} {found.reason}")
    if study.judge is None:
        return _without_judge(study, names)
    return _by_judge(study, study.judge, names, fresh)


def _by_judge(study: Study, judge: Readings, names: Sequence[str], asked: FreshVotes | None) -> Decision:
    eligible = study.within(study.max_kl)
    others = eligible[1:]
    contenders = judge.contenders(others or list(range(1, len(names))), study.planned)
    leader = study.belief.best(contenders)
    if not others:
        return Decision(0, leader, eligible, "No other candidate is within evaluate.max_kl of the start.")
    if _start_is_best(study, others):
        reason = "The judge clearly prefers it to every other eligible candidate."
        return Decision(0, leader, eligible, reason, verified=True, separated=True)

    fresh = asked if asked and asked.kept.any() else None
    belief = _with_fresh(study, leader, fresh)
    clear = _beats_start(study, leader, fresh)
    confirmed = asked is None or (asked.wins - EVEN).sum() > 0  # this can only take a claim away
    if clear and confirmed and _holds_at_worst(study, leader, fresh):
        rivals = [k for k in others if k != leader]
        ahead = judge.ahead([(leader, k) for k in rivals], study.planned)
        level = ", ".join(names[k] for k, beaten in zip(rivals, ahead) if not beaten)
        reason = "The judge clearly prefers it to every other eligible candidate."
        if level:
            reason = (
                f"The judge clearly prefers it to the start. The labels cannot separate it from {level}, "
                f"and among those it is the best bet by {_evidence(study)}."
            )
        return Decision(
            leader, leader, eligible, reason, True, not level, wants_pairs=True, fresh=fresh, belief=belief
        )

    refuted = fresh is not None and fresh.interval[1] < EVEN
    if refuted:
        contenders = judge.contenders([k for k in others if k != leader], study.planned)
    winner = belief.best([0, *contenders])
    good_enough = max(belief.mean[winner] - NEGLIGIBLE * study.unit, belief.mean[0])
    if winner and not refuted and belief.mean[leader] > good_enough:
        winner = leader
    reason = f"It is the best bet by {_evidence(study)}."
    if refuted:
        reason = (
            f"{names[leader]} led, but clearly lost to the start on fresh pairs. Of the rest, i{reason[1:]}"
        )
    elif not winner:
        reason += " The labels do not show that it is clearly the best."
    elif winner != leader:
        reason += f" {names[leader]} led until its fresh pairs, and none were left to check this one."
    elif clear and confirmed:
        reason += " It clearly beats the start only if the pairs without a vote are like the others."
    elif not confirmed:
        reason += " But it won no more of its fresh pairs against the start than it lost."
    elif against_start(judge, leader, fresh).mean.item() > EVEN * judge.votes:
        reason += " The labels alone favour it over the start, but not clearly."
    else:
        reason += " The labels alone do not favour it over the start."
    reason += " A larger evaluate.budget may settle it."
    if winner not in (0, leader):
        return Decision(winner, winner, eligible, reason, belief=belief)
    return Decision(winner, leader, eligible, reason, wants_pairs=True, fresh=fresh, belief=belief)


def _evidence(study: Study) -> str:
    *first, last = (
        ["the labels"] + ["the reward"] * study.has_reward + ["the order of training"] * study.ordered
    )
    return f"{', '.join(first)} and {last} together" if first else last


def _with_fresh(study: Study, leader: int, fresh: FreshVotes | None) -> Belief:
    if fresh is None or study.judge is None:
        return study.belief
    usual = max(study.judge.spread * study.judge.unaided, NEGLIGIBLE * study.unit)
    error = usual / np.sqrt(len(fresh.readings))
    return study.belief.given(np.eye(study.policies)[[leader, 0]] / error, fresh.readings.mean(0) / error)


def _beats_start(study: Study, policy: int, fresh: FreshVotes | None) -> bool:
    judge = study.judge
    return (
        judge is not None
        and against_start(judge, policy, fresh).bounds(study.risk)[0].item() > EVEN * judge.votes
    )


def _holds_at_worst(study: Study, policy: int, fresh: FreshVotes | None) -> bool:
    """Skips need not be random, so a claim must survive their all going against it."""
    return _beats_start(study.imputing(0.0), policy, fresh and fresh.at_worst())


def _start_is_best(study: Study, others: list[int]) -> bool:
    claims = [(0, k) for k in others]
    views = (study.judge, study.imputing(1.0).judge)
    return all(view is not None and all(view.ahead(claims, study.planned)) for view in views)


def _without_judge(study: Study, names: Sequence[str]) -> Decision:
    """Nothing would show a gamed reward, so it is believed only near the start."""
    if not study.has_reward:
        reason = "There is neither a judge's verdict nor a reward model to rank by, so the start is kept."
        return Decision(0, len(names) - 1, study.within(study.max_kl), reason)
    tokens = study.signal("length").values.mean[0]
    near = max(LEAST_KL_LIMIT, round(KL_LIMIT_A_TOKEN * tokens))
    limit = study.max_kl or FURTHER * near
    eligible = study.within(limit)
    terms = ""
    if "disagreement" in study.looks[0].signals:
        doubt = study.signal("disagreement").values.mean
        eligible = [k for k in eligible if k == 0 or doubt[k] <= MOST_DISAGREEMENT * doubt[0]]
        terms = f" with at most {MOST_DISAGREEMENT:g} times its disagreement"
    rises = study.signal("reward").ahead([(k, 0) for k in eligible[1:]])
    rising = [k for k, clear in zip(eligible[1:], rises) if clear]
    unchecked = "No judge checked the reward model."
    if not rising:
        reason = (
            f"{unchecked} No candidate within {limit:g} nats of the start{terms} clearly raises the reward."
        )
        return Decision(0, study.prior.best(list(range(1, len(names)))), eligible, reason)

    kl = study.kl.values.mean
    limit = study.max_kl or near
    if kl[rising].min() <= limit:
        winner = study.prior.best([k for k in eligible[1:] if kl[k] <= limit])
        by = "the reward and the order of training" if study.ordered else "the reward"
        reason = f"Of the candidates within {limit:g} nats of the start{terms}, it is the best bet by {by}."
    else:
        winner = min(rising, key=kl.__getitem__)
        reason = f"It is the nearest to the start, at {kl[winner]:.0f} nats, that clearly raises the reward."
    return Decision(winner, winner, eligible, f"{unchecked} {reason}")
