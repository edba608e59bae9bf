"""Which kinds of reward are saturated, and which are asked about the beginnings of replies."""

import math
from pathlib import Path

import pytest
import tiny
import torch
from tiny_runs import BASE
from transformers import AutoModelForSequenceClassification

from prefloop.pipeline.ppo.credit import cuts_before
from prefloop.pipeline.ppo.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("furnished")]
ONE_STEP = [*BASE, "ppo.steps=1", "ppo.caution=0", "policy.max_new_tokens=10", "data.preferences=votes.jsonl"]
ONE_STEP += ["ppo.word_credit=1"]


@pytest.mark.parametrize(
    ("settings", "is_saturated", "is_by_prefix"),
    [
        ([], True, True),
        (["ppo.saturate=false", "ppo.prefix_lambda=null"], False, False),
        (["reward.views=[judge.py:f]"], True, False),
        (["ppo.reward_model=judge.py:f"], False, False),
        (["ppo.reward_model=[ensemble, judge.py:f]"], False, False),
        (["ppo.reward_model=classifier"], False, True),
    ],
    ids=str,
)
def test_what_a_step_is_paid(monkeypatch, settings, is_saturated, is_by_prefix):
    tiny.save("classifier", kind=AutoModelForSequenceClassification, num_labels=1)
    votes = [row | {"chosen": " good film", "rejected": " 1 2"} for row in tiny.prompts(12)]
    tiny.write_lines(Path("votes.jsonl"), votes)
    taken, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: taken.append((self, step(self))) or taken[-1][1])
    tiny.stage("reward", *ONE_STEP, *settings)
    tiny.stage("ppo", *ONE_STEP, "ppo.unfinished_penalty=0.5", *settings)

    ((trainer, metrics),) = taken
    rollouts, progress = trainer.rollouts, trainer.progress
    lead = torch.stack([rollout.members.mean() for rollout in rollouts]) - progress.reward_mean
    paid = 2 * (lead.sigmoid().log() + math.log(2)) if is_saturated else lead
    wanted = float(paid.mean()) / progress.reward_scale - 0.5 * (1 - metrics["finished"])
    assert metrics["score"] == pytest.approx(wanted, abs=1e-4) and metrics["finished"] < 1
    for rollout in rollouts:
        cuts = cuts_before(len(rollout.sample.reply)) if is_by_prefix else []
        assert len(rollout.prefix_scores) == len(cuts)
        assert (
            rollout.words.shape == (len(rollout.sample.reply), 2) if is_by_prefix else rollout.words is None
        )
    assert bool(progress.moments) == is_by_prefix
