"""An evaluation's results, as `evaluation.json` holds them."""

from itertools import pairwise
from typing import Any

import numpy as np

from ...data.records import Prompt, plain_text
from .decision import Decision
from .estimator import Array, effective_size
from .evaluator import EXAMPLES, Evaluator, Outcome
from .figures import JudgeFigures, table
from .fresh import FreshVotes
from .readings import Readings
from .study import FEWEST_LABELS, Study

Json = dict[str, Any]
ANY = (-np.inf, np.inf)
SHARE = (0, 1)
POSITIVE = (0, np.inf)
RANGES = {
    "kl": POSITIVE,
    "length": POSITIVE,
    "disagreement": POSITIVE,
    "finished": SHARE,
    "repeated_runs": SHARE,
}


def findings(evaluator: Evaluator, outcome: Outcome) -> Json:
    names = evaluator.names
    judge = evaluator.judge
    study = outcome.study
    decision = outcome.decision
    duel = outcome.duel
    cumulants = {"judge": study.judge} if study.judge else {}
    cumulants |= {name: study.signal(name) for name in study.looks[0].signals} | {"kl": study.kl}
    shown = zip(duel.after.prompts[:EXAMPLES], duel.before.texts, duel.after.texts)
    figures = study.judge and JudgeFigures(study, study.judge, decision)
    against = figures and _against_start(figures)
    return {
        "recommended": names[decision.winner],
        "verified": decision.verified,
        "separated": decision.separated,
        "reason": decision.reason,
        "notes": _prompt_notes(evaluator)
        + _notes(evaluator, study, decision, cumulants)
        + _precision_notes(evaluator, against),
        "judge": judge.name if judge and study.judge else None,
        "judge_gives": None if study.judge is None else "win rate" if study.votes else "score",
        "budget": evaluator.settings.budget,
        "labels_used": judge.used if judge else 0,
        "labels_skipped": judge.skipped if judge else 0,
        "forecast_saving": study.forecast(),
        "samples": len(study.weights),
        "prompts": len({place for batch in evaluator.ledger.batches for place in batch.replies.prompts}),
        "held_out": evaluator.held_out,
        "looks": len(study.looks),
        "stopped_early": len(study.looks) < study.planned,
        "candidates": _candidates(evaluator, outcome, cumulants, figures),
        "differences": _differences(outcome, cumulants, figures, names),
        "fresh": _fresh(decision.fresh, duel.candidate) if decision.fresh else None,
        "against_start": against and {"candidate": duel.candidate, **against},
        "examples_from": duel.candidate,
        "examples": [_example(evaluator.prompts[place], before, after) for place, before, after in shown],
    }


def _against_start(figures: JudgeFigures) -> Json:
    result = _interval(figures.against_start.tolist())
    if figures.judge.votes:
        return {"win_rate": result, "score_gain": None}
    fresh = figures.decision.fresh
    return {
        "win_rate": fresh and _interval([float(fresh.wins.mean()), *fresh.interval]),
        "score_gain": result,
    }


def _interval(figures: list[float]) -> Json:
    return dict(zip(("estimate", "low", "high"), figures))


def _precision_notes(evaluator: Evaluator, against: Json | None) -> list[str]:
    precision = evaluator.settings.precision
    rate = against and against["win_rate"]
    if not precision or (rate and rate["high"] - rate["low"] <= 2 * precision):
        return []
    return [
        f"There is no win rate within ±{precision:g} (evaluate.precision). That needs the judge's answers "
        "on the winner's fresh pairs, and about a held-out prompt for each."
    ]


def _example(prompt: Prompt, before: str, after: str) -> Json:
    chat = {} if isinstance(prompt.content, str) else {"messages": prompt.content}
    return {"prompt": plain_text(prompt.content), **chat, "before": before, "after": after}


def _range_of(readings: list[np.ndarray]) -> tuple[float, float]:
    """A measure of the user's that only ever gave shares, or nothing below zero, is taken to be such."""
    values = np.concatenate(readings)
    return ANY if (values < 0).any() else POSITIVE if (values > 1).any() else SHARE


def _intervals(rows: Array, limits: tuple[float, float] = ANY) -> list[Json]:
    return [_interval(row) for row in rows.clip(*limits).tolist()]


def _candidates(
    evaluator: Evaluator, outcome: Outcome, read: dict[str, Readings], figures: JudgeFigures | None
) -> list[Json]:
    study = outcome.study
    ranges = {
        name: _range_of([look.signals[name] for look in study.looks]) for name in study.looks[0].signals
    }
    ranges |= RANGES | {"judge": SHARE if study.votes else _range_of([look.labels for look in study.looks])}
    ranges["length"] = 0, evaluator.candidates[0].codec.settings.max_new_tokens
    tables = {
        name: figures.values if figures and name == "judge" else table(r.values) for name, r in read.items()
    }
    values = {name: _intervals(rows, ranges.get(name, ANY)) for name, rows in tables.items()}
    samples = effective_size(study.weights)
    labels = study.judge and effective_size(study.judge.weights, study.judge.propensities)
    return [
        {
            "name": candidate.name,
            "model": candidate.files.name,
            "temperature": candidate.codec.settings.temperature,
            "system_prompt": candidate.codec.tokens.chat.system_prompt,
            "eligible": k in outcome.decision.eligible,
            "values": {name: rows[k] for name, rows in values.items() if name != "kl" or study.comparable[k]},
            "judge_by_labels": figures and float(figures.unbiased[k].clip(*ranges["judge"])),
            "effective_samples": float(samples[k]),
            "effective_labels": None if labels is None else float(labels[k]),
        }
        for k, candidate in enumerate(evaluator.candidates)
    ]


def _differences(
    outcome: Outcome, read: dict[str, Readings], figures: JudgeFigures | None, names: list[str]
) -> list[Json]:
    """Each candidate less the start, less its predecessor, and the winner less each."""
    study = outcome.study
    decision = outcome.decision
    everyone = range(len(names))
    pairs = [(k, 0) for k in everyone[1:]] + [(later, earlier) for earlier, later in pairwise(everyone)]
    pairs += [(decision.winner, k) for k in everyone if decision.winner not in (0, k)]
    pairs = list(dict.fromkeys(pairs))
    rows = []
    for cumulant in [name for name in ("judge", "reward") if name in read]:
        limits = (-1, 1) if cumulant == "judge" and study.votes else ANY
        found = figures.gaps(pairs) if figures and cumulant == "judge" else table(read[cumulant].gaps(pairs))
        gaps = _intervals(found, limits)
        looks = study.planned if study.judge else 1
        above, below = (read[cumulant].ahead(way, looks) for way in (pairs, [(b, a) for a, b in pairs]))
        if figures and cumulant == "judge":  # the one result has the fresh pairs too
            row = pairs.index((decision.challenger, 0))
            above[row] = gaps[row]["low"] > 0
            below[row] &= gaps[row]["high"] < 0
        rows += [
            {"cumulant": cumulant, "candidate": names[a], "against": names[b], **gap, "separated": up or down}
            for (a, b), gap, up, down in zip(pairs, gaps, above, below)
        ]
    return rows


def _fresh(fresh: FreshVotes, candidate: str) -> Json:
    wins = fresh.wins
    low, high = fresh.interval
    return {
        "candidate": candidate,
        "pairs": len(wins),
        "win": float((wins > 0.5).mean()),
        "tie": float((wins == 0.5).mean()),
        "loss": float((wins < 0.5).mean()),
        "win_rate": {"estimate": float(wins.mean()), "low": low, "high": high},
    }


def _prompt_notes(evaluator: Evaluator) -> list[str]:
    notes = []
    if evaluator.held_out is False:
        notes.append(
            "These figures are from prompts that were trained on, and may flatter: "
            "add new prompts, or raise data.holdout before training."
        )
    if evaluator.held_out is None:
        notes.append(
            "It is not known whether a candidate was trained on these prompts. If so, they flatter it."
        )
    if evaluator.few_prompts:
        notes.append("There are so few prompts that the intervals hold for these alone.")
    return notes


def _notes(evaluator: Evaluator, study: Study, decision: Decision, read: dict[str, Readings]) -> list[str]:
    """What a reader must know before trusting the figures."""
    names = evaluator.names
    judge = evaluator.judge
    notes = []
    if not judge and evaluator.settings.budget:
        notes.append("To have this verified, evaluate again with evaluate.judge=people, or another judge.")
    if judge and evaluator.settings.budget < FEWEST_LABELS:
        notes.append(f"The judge was not asked: evaluate.budget must be at least {FEWEST_LABELS}.")
    if judge and judge.skipped:
        notes.append(
            f"{judge.skipped} pairs got no vote. The intervals take them to be like the others. "
            "If they were passed over for what they say, the figures are biased."
        )
    if study.judge and study.is_flat:
        same = "called every pair a tie" if study.votes else "gave every reply the same score"
        notes.append(f"The judge {same}, so it cannot tell the candidates apart. Check that it works.")
    reward = evaluator.proxies.sources.get("reward")
    if study.judge and judge and reward and reward.fingerprint.startswith(judge.key):
        notes.append("The judge is the reward model itself, so it cannot show that the reward was gamed.")
    elif "judge" in read and "reward" in read:
        best = int(read["judge"].values.mean.argmax())
        worse = read["judge"].ahead([(best, k) for k in range(len(names))], study.planned)
        richer = read["reward"].ahead([(k, best) for k in range(len(names))])
        if gamed := ", ".join(name for name, *both in zip(names, worse, richer) if all(both)):
            notes.append(
                f"The reward looks gamed by {gamed}: clearly more reward than {names[best]}, "
                "yet clearly worse by the judge."
            )
    if strangers := ", ".join(name for name, alike in zip(names, study.comparable) if not alike):
        notes.append(f"Another tokenizer or template, so no shared samples and no KL: {strangers}.")
    if study.judge and (far := [name for k, name in enumerate(names) if k not in decision.eligible]):
        notes.append(f"Not within evaluate.max_kl={study.max_kl:g}, so not eligible: {', '.join(far)}.")
    if evaluator.candidates[decision.winner].codec.tokens.chat != evaluator.candidates[0].codec.tokens.chat:
        notes.append("The exported model does not hold its system prompt: send that with every chat.")
    return notes
