"""Which candidate to ship, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from .study import Readings, Study

# Where there is no judge and `evaluate.max_kl` is not set. Divergence adds up along a reply.
LEAST_KL_LIMIT, KL_LIMIT_A_TOKEN = 10, 0.25
MOST_DISAGREEMENT = 2.0  # times the starting model's


@dataclass(frozen=True)
class Decision:
    winner: int
    challenger: int  # the winner or, if that is the starting model, the best of the rest
    eligible: list[int]
    verified: bool  # whether a judge had a say
    separated: bool  # whether the winner is clearly ahead of all the eligible
    reason: str


def decide(study: Study, names: Sequence[str]) -> Decision:
    if study.judge is not None:
        return _by_judge(study, study.judge, names)
    if "reward" in study.looks[0].signals:
        return _by_caution(study, names)
    reason = "There is neither a judge's verdict nor a reward model to rank by, so the start is kept."
    return Decision(0, len(names) - 1, study.within(study.max_kl), False, False, reason)


def _by_judge(study: Study, judge: Readings, names: Sequence[str]) -> Decision:
    """The best estimate among those that clearly beat the start."""
    eligible, value = study.within(study.max_kl), judge.values.mean
    better = _above_start(judge, eligible, study.planned)
    winner = max(better, key=value.__getitem__, default=0)
    rivals = [k for k in eligible if k != winner]
    ahead = judge.ahead([(winner, k) for k in rivals], study.planned)
    level = ", ".join(names[k] for k, clear in zip(rivals, ahead) if not clear)
    if not rivals:
        reason = "No other candidate is within evaluate.max_kl of the start."
    elif not level:
        reason = "The judge clearly prefers it to every other eligible candidate."
    elif winner:
        reason = (
            "It has the best estimate among those that the judge clearly prefers to the start. "
            f"The data cannot separate it from {level}."
        )
    else:
        reason = (
            f"No candidate is clearly better than the start: the data cannot separate it from {level}. "
            "A larger evaluate.budget may."
        )
    challenger = winner or max(rivals or range(1, len(names)), key=value.__getitem__)
    return Decision(winner, challenger, eligible, True, bool(rivals) and not level, reason)


def _by_caution(study: Study, names: Sequence[str]) -> Decision:
    """The highest reward is the likeliest to be gamed, so settle for half its gain, near the start."""
    reward, kl, tokens = study.signal("reward"), study.kl.values.mean, study.signal("length").values.mean[0]
    limit = study.max_kl or max(LEAST_KL_LIMIT, round(KL_LIMIT_A_TOKEN * tokens))
    eligible, terms = study.within(limit), f"within {limit:g} nats of the start"
    if "disagreement" in study.looks[0].signals:
        doubt = study.signal("disagreement").values.mean
        eligible = [k for k in eligible if k == 0 or doubt[k] <= MOST_DISAGREEMENT * doubt[0]]
        terms += f" with at most {MOST_DISAGREEMENT:g} times its disagreement"
    gain, better = reward.values.mean - reward.values.mean[0], _above_start(reward, eligible)
    enough = [k for k in better if gain[k] >= gain[better].max() / 2]
    winner = min(enough, key=kl.__getitem__, default=0)
    reason = "No judge checked the reward model, so a cautious rule chose. " + (
        f"Of the candidates {terms} that clearly raise the reward, it is the nearest to the start "
        "that has half the best gain."
        if winner
        else f"No candidate {terms} clearly raises the reward."
    )
    challenger = winner or max(range(1, len(names)), key=gain.__getitem__)
    return Decision(winner, challenger, eligible, False, False, reason)


def _above_start(readings: Readings, eligible: list[int], looks: int = 1) -> list[int]:
    others = [k for k in eligible if k]
    return [k for k, clear in zip(others, readings.ahead([(k, 0) for k in others], looks)) if clear]
