"""A policy paid by a weighted sum of rewards, and an ensemble that sees a function."""

import shutil
from pathlib import Path

import pytest
import tiny
from tiny_runs import BASE, DIRECT, LOOP, RUN, ppo_rows

from prefloop.data.errors import UserError
from prefloop.pipeline.run.config_file import load_config
from prefloop.reward_model.sources import load_reward
from prefloop.runtime.hub import TRUST_VARIABLE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("furnished")]
BOTH = "ppo.reward_model={ensemble: 1, bonus.py:f: 0.5}"


@pytest.fixture(autouse=True)
def bonus(furnished):
    Path("bonus.py").write_text("def f(prompts, responses): return [text.count('a') for text in responses]")


def test_each_is_logged_apart_and_under_one_name_wherever_the_run_moves(steps, tmp_path_factory, monkeypatch):
    tiny.stage("run", *LOOP, BOTH)
    tiny.stage("run", *LOOP, "ppo.reward_model={bonus.py:f: 0.5, ensemble: 1}")
    home = Path.cwd()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    shutil.move(home, "project")
    tiny.stage("ppo", "ppo.steps=3", "ppo.max_gain_spread=null", config="project/run")
    monkeypatch.chdir("project")
    assert steps == [(1, 1), (1, 2), (1, 3)] and any(row["reward/bonus.py:f"] for row in ppo_rows())
    for row in ppo_rows():
        assert row["reward"] == pytest.approx(
            row["reward/ensemble"] + 0.5 * row["reward/bonus.py:f"], abs=1e-5
        )

    assert load_config("run", ["ppo.reward_model={ensemble: 2}"]).ppo.rewards == {"ensemble": 2}
    tiny.stage("ppo", "ppo.steps=1", "ppo.reward_model={ensemble: 1, bonus.py:f: 2}", config="run")
    assert steps[3:] == [(1, 1)] and len(ppo_rows(RUN.attempt(1))) == 3


def test_the_ensembles_guards_still_hold(steps, capsys):
    tiny.stage("run", *LOOP, BOTH, "ppo.steps=5", "ppo.learning_rate=0.01", "ppo.max_gain_spread=1e-4")
    assert len(steps) == 3 and "(ppo.max_gain_spread)" in capsys.readouterr().out
    assert all(row["disagreement"] > 0 for row in ppo_rows())

    ties = [row | {"response_a": "a", "response_b": "b", "winner": "tie"} for row in tiny.prompts()]
    with pytest.raises(UserError, match="are ties"):
        tiny.stage(
            "run", *BASE, BOTH, "run_dir=flat", f"data.preferences={tiny.write_lines(Path('t.jsonl'), ties)}"
        )


def test_evaluate_scores_by_their_sum():
    """No prompt comes twice here. If one does, each cumulant fits its own share owed to the prompt."""
    parts = "evaluate.cumulants={letters: judge.py:f, bonus: bonus.py:f}"
    tiny.stage("run", *DIRECT, "ppo.reward_model={judge.py:f: 1, bonus.py:f: -3}", parts, "data.holdout=0.6")
    assert RUN.read_evaluation()["prompts"] == RUN.read_evaluation()["samples"]
    for candidate in RUN.read_evaluation()["candidates"]:
        reward, letters, bonus = (
            candidate["values"][name]["estimate"] for name in ("reward", "letters", "bonus")
        )
        assert bonus > 0 and reward == pytest.approx(letters - 3 * bonus, abs=1e-5)


def test_a_function_is_a_view_of_the_runs_own_ensemble(steps, monkeypatch):
    """The view is the judge itself, so a few votes are enough to rank replies as it does."""
    settings = [*LOOP, "labelling.rounds=2", "labelling.pairs=20", "reward.views=[judge.py:f]"]
    tiny.stage("run", *settings)
    tiny.stage("run", config="run")
    assert len(steps) == 4
    with pytest.raises(UserError, match=f"calls the Python function .*judge.py:f; .* {TRUST_VARIABLE}"):
        load_reward("run")
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    scores = load_reward("run").score(["the"] * 3, ["123456789", "abcd56789", "abcdefghi"])
    assert scores == sorted(set(scores))
    with pytest.raises(UserError, match=r"reward\.views=run/reward_model is one of this run's own results"):
        tiny.stage("run", *LOOP, "reward.views=[run/reward_model]")
