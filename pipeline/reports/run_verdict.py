"""A run in plain words, for someone who has seen nothing else of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...reward_model.metrics.statistics import Figures, surely_above
from ..gvf.digits import form_of
from .overview import CHECKPOINT, Overview
from .page import number, percent
from .reward_verdict import best_evidence, on_more_labels

WHO = {"people": "people", "file": "people, through exported files"}
FAR = (
    ". Nats measure how far its choice of words has moved. "
    "The limit is a guard: far from the start, the reward is less sure to hold"
)
CHANGES = {  # each cumulant's name, its format, and the words for more and for less of it
    "length": ("Length, in tokens", ".1f", "longer", "shorter"),
    "finished": ("Replies that end before the length limit", ".0%", "more finish", "fewer finish"),
    "repeated_runs": ("Repetition: words in a repeated run", ".1%", "more repetitive", "less repetitive"),
}


@dataclass(frozen=True)
class Answer:
    grade: str  # good, warn or bad
    headline: str
    reasons: list[str]


def facts(run: Overview) -> dict[str, str]:
    """Which model, and from what."""
    sft = "the preferred replies" if run.demonstrations == "preferred" else run.demonstrations
    paid_by = ["a reward model fitted to the labels"] * run.uses_own_reward + run.rewards
    rounds = f" in {run.rounds} rounds" if run.rounds > 1 else ""
    weights = "a LoRA adapter" if run.uses_lora else "all its weights"
    judge = run.evaluation["judge"] if run.evaluation else None
    steps, votes = _had_by_then(run)
    found = {
        "Starting model": run.model + (f", first trained to imitate {sft}" if sft else ""),
        "Training": run.steps
        and f"{len(run.steps):,} steps of reinforcement learning (PPO){rounds}, on {weights}{steps}",
        "Limits reached": _stops(run),
        "Prompts": ", ".join(run.prompts),
        "Labels": run.uses_own_reward and run.reward and f"{labels(run)}{votes}",
        "Reward": run.steps and " and ".join(paid_by),
        "Judged by": judge and _who(run, judge),
    }
    return {name: text for name, text in found.items() if text}


def _had_by_then(run: Overview) -> tuple[str, str]:
    """Of the run's steps and of its labels, where the recommended checkpoint came before the last of them."""
    if not (place := run.recommended_at):
        return "", ""
    steps, votes = sum((row["round"], row["step"]) <= place for row in run.steps), run.labels.get(place[0], 0)
    words = ". The recommended model had the first {:,}".format
    all_votes = run.reward["votes"]["all"] if run.reward else 0
    return words(steps) if steps < len(run.steps) else "", words(votes) if 0 < votes < all_votes else ""


def _who(run: Overview, judge: str) -> str:
    return f"the language model {run.llm}" if judge == "llm" else WHO.get(judge, judge)


def labels(run: Overview) -> str | None:
    """How many, and whether they are people's or a model's."""
    if not run.reward:
        return None
    votes = run.reward["votes"]
    people, models = votes.get("by_people", 0), votes.get("by_models", 0)
    counts = {"by people": people, "by a model": models, "of unstated origin": votes["all"] - people - models}
    parts = [f"{count:,} {words}" for words, count in counts.items() if count]
    made = parts[0].replace(f"{votes['all']:,}", "all", 1) if len(parts) == 1 else ", ".join(parts)
    judge = run.labeller not in WHO and run.labeller and _who(run, run.labeller)
    sources = [*run.preferences, *filter(None, [judge])]
    origin = f", from {' and '.join(sources)}" if sources else ""
    return f"{votes['all']:,} comparisons of two replies{f' ({made})' * ('by_people' in votes)}{origin}"


def _stops(run: Overview) -> str | None:
    if not run.stops:
        return None
    *earlier, (last, reason) = run.stops
    others = f". So did round{'s' * (len(earlier) > 1)} {', '.join(str(round) for round, _ in earlier)}"
    gloss = FAR if "max_kl" in reason else ""
    return f"Round {last} stopped at a limit, because {reason}{others if earlier else ''}{gloss}"


def outcome(run: Overview) -> Answer:
    """How much better, and how sure."""
    found, contender = run.evaluation, run.contender
    if not found or not contender:
        advice = "These curves are from training. To compare the checkpoints, run prefloop evaluate."
        return Answer("warn", "Not evaluated", [advice])
    name = "the model after " * bool(CHECKPOINT.fullmatch(contender["name"])) + contender["name"]
    if run.keeps_start:
        grade, headline = "warn", f"Keep the starting model, {run.model}"
    elif found["verified"] and found["judge"]:
        grade, headline = "good", f"Recommended: {name}, which is clearly better than {run.model}"
    else:
        grade, headline = "warn", f"Recommended: {name} (unverified). It is not shown to beat {run.model}"
    return Answer(grade, headline, [*_margins(run, found, contender), found["reason"]])


def _margins(run: Overview, found: Figures, contender: Figures) -> Iterator[str]:
    name = f"the best other candidate, {contender['name']}," if run.keeps_start else "it"
    gain, gives_scores = run.judged_gain, found["judge_gives"] == "score"
    if gain and gives_scores:
        form = form_of(found, "judge")
        start = number(found["candidates"][0]["values"]["judge"]["estimate"], form)
        gained = _range(gain, "+" + form)
        yield f"In the judge's score, {name} gains {gained} on the starting model's {start}."
    if run.win_rate:
        pairs = f", in {found['fresh']['pairs']} new comparisons" if gives_scores and found["fresh"] else ""
        yield (
            f"Against the starting model{pairs}, {name} has a win rate of {_range(run.win_rate, '.0%')}. "
            "A tie counts half, and 50% is no change."
        )
    if not gain and (gain := run.gain("reward")):
        form = form_of(found, "reward")
        yield f"In reward, {name} differs from the starting model by {_range(gain, '+' + form)}."


def changes(run: Overview) -> list[Figures]:
    """In the contender's replies. A change is clear where neither interval reaches the other."""
    if not run.evaluation or not run.contender:
        return []
    rows = []
    for cumulant, (name, form, more, less) in CHANGES.items():
        before, after = (
            each["values"].get(cumulant) for each in (run.evaluation["candidates"][0], run.contender)
        )
        if before and after:
            rose, fell = after["low"] > before["high"] + 1e-6, after["high"] < before["low"] - 1e-6
            words = more if rose else less if fell else "no clear change"
            rows.append({"name": name, "form": form, "before": before, "after": after, "words": words})
    return rows


def trust(run: Overview) -> Answer | None:
    """Whether the reward predicts votes, and whether the judge saw the gain that the reward did."""
    if not run.steps and not run.gain("reward"):
        return None
    own = run.reward if run.uses_own_reward else None
    reasons = (
        list(_on_votes(own)) if own else ["The reward was given, and this run did not hold it against votes."]
    )
    paid, judged = run.gain("reward"), None if run.judge_is_reward else run.judged_gain
    gamed = [note for note in (run.evaluation or {}).get("notes", []) if "looks gamed" in note]
    if gamed or (paid and judged and _sign(paid) > 0 > _sign(judged)):
        grade, headline = "bad", "No: the reward went on rising where the judge saw worse replies."
    elif own and own["verdict"]["grade"] == "bad":
        grade, headline = "bad", "No: it predicts the votes poorly."
    elif not judged:
        why = "the judge is the reward itself" if run.judge_is_reward else "no judge has checked the replies"
        grade, headline = "warn", f"Not known: {why}, so a flaw that training exploited would not show."
    elif paid and _sign(paid) > 0 and _sign(judged) > 0:
        grade, headline = (
            "good",
            "Yes, this far: the reward rose, and the judge confirms that the replies got better.",
        )
    else:
        grade, headline = "warn", "Not known: the reward and the judge do not both show a clear gain."
    return Answer(grade, headline, reasons)


def _on_votes(figures: Figures) -> Iterator[str]:
    report = best_evidence(figures)
    accuracy = report["accuracy"]
    if accuracy["low"] is None:
        yield "Too few votes were left over to measure how well it predicts them."
    else:
        longer = percent(report["baselines"]["longer"]["accuracy"]["value"], 0)
        doubt = "" if surely_above(accuracy, 0.5) else " That is not shown to beat a coin."
        yield (
            f"On {accuracy['count']:,} votes that it had not seen, the reward model picks the preferred "
            f"reply {_range(accuracy | {'estimate': accuracy['value']}, '.0%')} of the time. "
            f"A coin gets 50%, and picking the longer reply {longer}.{doubt}"
        )
    yield from figures["verdict"]["warnings"]
    if figures["more_labels"] and (more := on_more_labels(report)):
        yield more


def _sign(difference: Figures) -> int:
    """0 unless it is clear."""
    return (1 if difference["estimate"] > 0 else -1) if difference["separated"] else 0


def _range(value: Figures, form: str) -> str:
    estimate, low, high = (number(value[key], form) for key in ("estimate", "low", "high"))
    return f"{estimate} (95% interval {low} to {high})"
