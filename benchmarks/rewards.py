"""The reward functions of the training benchmarks. Both sides are paid by the very same code."""

from statistics import fmean
from typing import Any

from prefloop.reward_model.sources import load_reward

last_batch: dict[str, float] = {}  # for the recorder


def _texts(completions: list[Any]) -> list[str]:
    return [each if isinstance(each, str) else each[-1]["content"] for each in completions]


def letters(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    """Costs nothing, so that the step itself is timed."""
    return [text.count("e") / (len(text) + 1) for text in _texts(completions)]


def classifier(name: str) -> Any:
    """For trl: the log-odds that prefloop pays when it is given this name."""
    model = load_reward(name)

    def positive(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        scores = model.score(prompts, _texts(completions))
        last_batch["positive"] = fmean(score > 0 for score in scores)
        return scores

    return positive
