"""A round builds on what the last one left in memory and on disk, and the result cannot tell which."""

from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
from tiny_runs import LOOP, RUN, contents, ppo_rows, stopped_before, votes
from transformers import PreTrainedModel

from prefloop.data.rollouts import read_rollouts, rollout_files
from prefloop.pipeline.commands.votes import load_votes
from prefloop.pipeline.run.folder import RunFolder
from prefloop.pipeline.stages import loop

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("furnished")]
ROUNDS = [*LOOP, "labelling.rounds=3", "labelling.pairs=5", "ppo.steps=3", "ppo.batch_size=8"]
ROUNDS += ["ppo.checkpoints=1", "ppo.save_every=2", "ppo.learning_rate=0.01", "ppo.max_gain_spread=null"]
ROUNDS += ["ppo.word_credit=1"]


def results(name):
    files = contents("*model.safetensors", name) | contents("step-*.jsonl", name)
    files = {path.relative_to(name): data for path, data in files.items()}
    return files, load_votes(name), ppo_rows(RunFolder(name))


@pytest.mark.parametrize(
    "extra", [["ppo.max_kl=0.5"], ["ppo.lora={}", "ppo.max_kl=0.5"], ["ppo.critic=shared"]], ids=str
)
def test_a_run_stopped_between_rounds_and_in_them_ends_as_an_unbroken_one(steps, extra):
    tiny.stage("run", *ROUNDS, *extra, "run_dir=whole")
    assert len(steps) == 9

    def ask_round_1(run, round, query=loop.query):
        if round == 2:
            raise KeyboardInterrupt
        query(run, round)

    with patch.object(loop, "query", ask_round_1), pytest.raises(KeyboardInterrupt):
        tiny.stage("run", *ROUNDS, *extra)
    for round, step in ((2, 2), (2, 3), (3, 1)):  # before a round's first save, after it, and at its start
        with stopped_before(step, round):
            tiny.stage("run", *ROUNDS, *extra)
    tiny.stage("run", *ROUNDS, *extra)
    assert results("run") == results("whole") and len(votes()) == 15
    assert not RUN.attempt(2).path.exists()


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_later_rounds_ask_about_the_rollouts_and_load_no_model(monkeypatch, lora):
    loads, by_round, load, ppo = [], [], PreTrainedModel.from_pretrained.__func__, loop.ppo

    def counted(kind, *arguments, **options):
        loads.append(kind)
        return load(kind, *arguments, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(counted))
    monkeypatch.setattr(loop, "ppo", lambda run, round: ppo(run, round) or by_round.append(len(loads)))
    tiny.stage("run", *ROUNDS, f"ppo.lora={lora}")
    assert by_round[0] > 0 and by_round == by_round[:1] * 3

    with RUN.open_store() as store:
        for round in (2, 3):
            played = {
                (rollout.prompt_key, rollout.response)
                for path in rollout_files(RUN.rollouts(round - 1)).values()
                for rollout in read_rollouts(path)
            }
            pairs = store.pairs(round)
            reused = [
                pair
                for pair in pairs
                if {(pair.prompt.key, pair.response_a), (pair.prompt.key, pair.response_b)} <= played
            ]
            assert reused == [pair for pair in pairs if pair.prompt.split_hash >= 0.2] and len(reused) == 4


def test_rollouts_go_with_their_attempt_and_a_round_is_asked_without_them():
    one_round = [*ROUNDS, "labelling.rounds=1"]
    tiny.stage("run", *one_round)
    saved = sorted(contents("step-*.jsonl").values())
    tiny.stage("ppo", *one_round, "ppo.steps=2", "ppo.kl_coef=0.3")
    assert sorted(contents("step-*.jsonl", "run/attempts/1").values()) == saved and len(saved) == 3
    for path in Path("run/rounds/1/rollouts").iterdir():
        path.unlink()
    tiny.stage("label", "labelling.rounds=2", config="run")
    assert len(votes()) == 10
