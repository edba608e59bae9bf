"""The `label` stage: collect votes on a round's pairs."""

from functools import cache

from ...data.errors import UserError
from ...reward_model.sources import load_reward, reward_fingerprint
from ...runtime.compute import Compute
from ..labelling.collect import Scorer, collect, describe, needs_scorer
from .context import Run


def scorer_for(judge: str, compute: Compute) -> Scorer | None:
    """For a judge that scores replies. Its model loads only if there is something to label."""
    if not needs_scorer(judge):
        return None
    load = cache(lambda: load_reward(judge, compute))
    return Scorer(
        f"{judge}@{reward_fingerprint(judge)[:12]}", lambda prompts, replies: load().score(prompts, replies)
    )


def label(run: Run, round: int) -> None:
    settings = run.config.labelling
    if settings.labeller is None:
        raise UserError(
            "set labelling.labeller: people, file, llm, a Hugging Face classifier or file.py:function"
        )
    scorer = scorer_for(settings.labeller, run.compute)
    run.store(lambda store: collect(store, round, settings, run.folder.round(round), scorer))
    run.result(f"round {round} label: {run.store(lambda store: describe(store, round))}")
