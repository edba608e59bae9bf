"""No command loses work: what makes way is kept, and is taken up again."""

import json
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny_runs import (
    DIRECT,
    JUDGE,
    LOOP,
    RUN,
    contents,
    ppo_rows,
    same_weights,
    stopped_before,
    vote_late,
    votes,
)

from prefloop.data.errors import UserError
from prefloop.data.store.votes import Store
from prefloop.pipeline import cli
from prefloop.pipeline.commands.attempts import prune_attempts
from prefloop.pipeline.commands.status import describe_run
from prefloop.pipeline.gvf.evaluator import Evaluator
from prefloop.pipeline.ppo.trainer import Trainer
from prefloop.pipeline.run.config_file import load_config
from prefloop.pipeline.run.history import History
from prefloop.pipeline.run.records import Fit, Training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("furnished")]
SIX = ["ppo.steps=6", "ppo.checkpoints=3", "ppo.save_every=1"]


@pytest.mark.parametrize(
    ("change", "named"),
    [("ppo.learning_rate=1e-5", "ppo.learning_rate (null → 1e-05)"), (None, "the reward")],
)
def test_an_interrupted_attempt_is_kept_whole_and_taken_up_again(steps, capsys, change, named):
    with stopped_before(6):
        tiny.stage("ppo", *DIRECT, *SIX)
    before, rows = contents("*.safetensors"), ppo_rows()
    Path("judge.py").write_text(JUDGE.format("" if change else "-"))
    tiny.stage("ppo", *DIRECT, *SIX, change or "seed=0")
    assert f"changed: {named}. Attempt 1 is kept in run/attempts/1" in capsys.readouterr().err
    assert sorted(contents("*.safetensors", "run/attempts/1").values()) == sorted(before.values())
    assert ppo_rows(RUN.attempt(1)) == rows and len(ppo_rows()) == 6

    Path("judge.py").write_text(JUDGE.format(""))
    steps.clear()
    tiny.stage("ppo", config="run/attempts/1")
    assert steps == [(1, 6)] and "attempt 1 is taken up again" in capsys.readouterr().err
    tiny.stage("ppo", *DIRECT, *SIX, "run_dir=whole")
    assert same_weights(RUN.policy, "whole/policy")


@pytest.mark.parametrize("refit", [False, True])
def test_a_late_vote_leaves_training_alone_and_joins_the_next_fit(steps, capsys, refit):
    with stopped_before(4):
        tiny.stage("run", *LOOP, *SIX)
    vote_late()
    if refit:
        tiny.stage("reward", *LOOP, *SIX)
    tiny.stage("run", *LOOP, *SIX)
    assert steps == [(1, step) for step in range(1, 7)] and "count from the next" in capsys.readouterr().err
    tiny.stage("run", *LOOP, *SIX, "labelling.rounds=2")
    assert [len(RUN.read_list(History(RUN).current(Fit, n).votes)) for n in (1, 2)] == [12, 25]
    assert len(steps) == 12


def test_a_late_vote_leaves_a_training_alone_until_it_has_been_evaluated(steps):
    with patch.object(Evaluator, "evaluate", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        tiny.stage("run", *LOOP)
    vote_late()
    tiny.stage("run", *LOOP)
    assert len(steps) == 2 and RUN.evaluation.exists()
    tiny.stage("run", *LOOP)
    assert len(steps) == 4 and len(RUN.read_list(History(RUN).current(Fit, 1).votes)) == 13


def test_prune_leaves_what_a_training_under_way_needs(steps):
    tiny.stage("label", *LOOP)
    settings = [*LOOP, "ppo.max_gain_spread=null", "ppo.steps=4", "ppo.checkpoints=2"]
    with stopped_before(3):
        tiny.stage("ppo", *settings)
    vote_late()
    tiny.stage("reward", *settings)
    with pytest.raises(UserError, match="ppo needs attempt 1 round 1 reward: finish it first"):
        prune_attempts(RUN.path, [], everything=True)

    tiny.stage("ppo", *settings)
    settings += ["ppo.kl_coef=0.3", "ppo.checkpoints=1"]
    with stopped_before(4):
        tiny.stage("ppo", *settings, from_checkpoint="run/rounds/1/step-2")
    with pytest.raises(UserError, match="ppo needs attempt 1 round 1 "):
        prune_attempts(RUN.path, [], everything=True)
    tiny.stage("ppo", *settings)
    prune_attempts(RUN.path, [], everything=True)
    steps.clear()
    tiny.stage("ppo", *settings, "ppo.steps=5")
    assert steps == [(1, 5)]


def test_a_finished_length_stays_the_result_after_a_longer_one_is_given_up(steps):
    settings = [*DIRECT, "ppo.schedule=cosine", "ppo.save_every=1"]
    tiny.stage("run", *settings)
    evaluation = RUN.evaluation.read_bytes()
    with stopped_before(6):
        tiny.stage("run", *settings, "ppo.steps=8")
    tiny.stage("run", *settings)
    assert len(steps) == 5 and RUN.evaluation.read_bytes() == evaluation
    assert "ppo: done, 2 steps" in describe_run(RUN.path)
    tiny.stage("ppo", *settings, "ppo.steps=8")
    assert steps[5:] == [(1, 6), (1, 7), (1, 8)] and not RUN.evaluation.exists()
    tiny.stage("ppo", *settings)
    assert len(steps) == 8 and RUN.evaluation.read_bytes() == evaluation


def test_every_attempt_keeps_its_results_until_it_is_pruned(steps):
    made = []
    for beta in (0.1, 0.2):
        tiny.stage("run", *DIRECT, f"ppo.kl_coef={beta}")
        made.append({name: Path("run", name).read_bytes() for name in ("report.html", "evaluation.json")})
        made[-1] |= {
            name: Path("run", name).read_bytes() for name in ("metrics.jsonl", "policy/model.safetensors")
        }
    tiny.stage("ppo", *DIRECT, "ppo.kl_coef=0.3")
    assert "Not evaluated" in RUN.report.read_text() and not RUN.evaluation.exists()
    for number, files in enumerate(made, 1):
        assert {name: (RUN.attempt(number).path / name).read_bytes() for name in files} == files
        assert load_config(f"run/attempts/{number}").ppo.kl_coef == number / 10
    size = sum(map(len, contents(folder="run/attempts/1").values())) / 1e6
    listed = describe_run(RUN.path).partition("attempt 1, kept in run/attempts/1, ")[2]
    assert float(listed.partition("MB")[0]) == pytest.approx(size, abs=0.02) and "(0.1 → 0.3)" in listed

    tiny.stage("evaluate", "evaluate.candidates=[run/attempts/1, run/attempts/3]", config="run")
    found = RUN.read_evaluation()
    assert [each["name"] for each in found["candidates"][1:]] == [
        f"attempt {n} round 1 step 2" for n in (1, 3)
    ]
    assert found["held_out"] is True

    for numbers, complaint in (([], "name the attempts"), ([3], "nothing but what is in use")):
        with pytest.raises(UserError, match=complaint):
            prune_attempts(RUN.path, numbers, everything=False)
    cli.app(["prune", "run", "1"], standalone_mode=False)
    assert not RUN.attempt(1).path.exists()
    tiny.stage("run", *DIRECT, "ppo.kl_coef=0.2")
    assert len(steps) == 6 and RUN.report.read_bytes() == made[1]["report.html"]


def test_a_raised_limit_goes_on_and_the_exported_policy_is_within_the_limit(steps):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings = [*DIRECT, "ppo.steps=7", "ppo.learning_rate=0.01", "ppo.kl_coef=0", "ppo.max_update_kl=null"]
    tiny.stage("ppo", *settings, "ppo.max_kl=0.5")
    stopped_at, limited = len(steps), (RUN.policy / "model.safetensors").read_bytes()
    assert stopped_at < 7 and ppo_rows()[-1]["kl"] > 1

    policy, start = (AutoModelForCausalLM.from_pretrained(folder) for folder in (RUN.policy, "model"))
    words, kls = AutoTokenizer.from_pretrained("model"), []
    torch.manual_seed(0)
    for row in tiny.prompts()[::3]:
        prompt = torch.tensor([words.encode(row["prompt"])] * 8)
        ids = policy.generate(prompt, attention_mask=torch.ones_like(prompt))
        with torch.no_grad():
            p, q = (each(ids).logits[:, prompt.shape[1] - 1 : -1].log_softmax(-1) for each in (policy, start))
        ended = (ids[:, prompt.shape[1] :] == 0).int()
        kls.append(((p.exp() * (p - q)).sum(-1) * (ended.cumsum(1) == ended)).sum(1).mean())
    assert 0.25 < torch.stack(kls).mean() <= 0.55

    tiny.stage("ppo", *settings, "ppo.max_kl=500")
    assert steps == [(1, step) for step in range(1, 8)]
    tiny.stage("ppo", *settings, "ppo.max_kl=0.5")
    assert len(steps) == 7 and (RUN.policy / "model.safetensors").read_bytes() == limited


def test_settings_that_cannot_change_a_result_redo_nothing(steps):
    tiny.stage("run", *LOOP)
    before = contents()
    idle = [
        "reward.max_pool=7",
        "ppo.save_every=3",
        "ppo.checkpoints=1",
        "ppo.value_coef=3",  # there is no critic
        "ppo.group_size=3",  # as it was in effect
        "labelling.port=1",
        "compute.threads=1",
    ]
    tiny.stage("run", *LOOP, *idle, "labelling.labeller=./judge.py:f")
    assert len(steps) == 2 and contents() | {RUN.config: None, RUN.labels: None} == before | {
        RUN.config: None,
        RUN.labels: None,
    }


def test_the_discount_counts_without_a_critic(steps):
    for gamma in (1, 0.9):
        tiny.stage("ppo", *DIRECT, "ppo.critic=none", "ppo.steps=1", f"ppo.gamma={gamma}")
    assert steps == [(1, 1), (1, 1)]


def test_new_prompts_and_another_rule_are_for_later_rounds(steps):
    tiny.stage("run", *LOOP, "labelling.rounds=2")
    before = votes()
    tiny.write_lines(Path("prompts.jsonl"), tiny.prompts() + [{"prompt": f"new {n}"} for n in range(3)])
    changed = [*LOOP, "labelling.rounds=3", "labelling.rule=random", "labelling.pairs=14"]
    for _ in range(2):
        tiny.stage("run", *changed)
    assert votes()[:24] == before and len(votes()) == 38 and steps[4:] == [(3, 1), (3, 2)]
    assert {vote.pair.chosen_by for vote in votes()[24:]} == {"random"} < {v.pair.chosen_by for v in before}

    tiny.stage("query", *changed, again=True)
    tiny.stage("label", *changed)
    assert len({vote.pair.key for vote in votes()}) == 52


def test_a_dry_run_changes_nothing_and_counts_the_labels(capsys):
    def rehearse(*overrides):
        before = contents()
        capsys.readouterr()
        tiny.stage("run", *LOOP, *overrides, dry_run=True)
        assert contents() == before
        return capsys.readouterr().out

    assert "up to 32 labels" in rehearse("labelling.rounds=2", "evaluate.budget=8") and not RUN.path.exists()
    tiny.stage("run", *LOOP)
    assert rehearse().count("already done") == 4
    said = rehearse("ppo.kl_coef=0.3")
    assert "reward: already done" in said and "ask for no labels" in said
    assert "ppo: would be done again, as attempt 2; changed: ppo.kl_coef (0.05 → 0.3)" in said
    assert "up to 3 labels" in rehearse("labelling.pairs=15")
    Path("judge.py").write_text(JUDGE.format("-"))
    assert "up to 12 labels" in (said := rehearse()) and "ppo: would be done again" in said


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_a_user_goes_on_from_any_checkpoint_under_new_settings(steps, lora):
    settings = [*DIRECT, "labelling.rounds=2", "ppo.steps=4", "ppo.save_every=1", f"ppo.lora={lora}"]
    settings += ["ppo.learning_rate=0.003"]
    tiny.stage("run", *settings)
    steps.clear()
    slower, name = [*settings, "ppo.learning_rate=1e-9"], "run/rounds/2/step-2"
    with stopped_before(4):
        tiny.stage("ppo", *slower, from_checkpoint=name)
    tiny.stage("ppo", *slower, from_checkpoint=name)
    tiny.stage("run", *slower)
    assert steps == [(2, 3), (2, 4)] and History(RUN).current(Training, 1).attempt == 1
    went_on, origin, other = (
        torch.cat([part.flatten() for part in load_file(next(folder.glob("*.safetensors"))).values()])
        for folder in (RUN.checkpoint(2, 4), RUN.attempt(1).checkpoint(2, 2), RUN.attempt(1).checkpoint(2, 4))
    )
    assert (went_on - origin).norm() < 1e-3 * (other - origin).norm()
    for checkpoint, override, complaint in [
        ("model", "seed=0", "none of this run's checkpoints"),
        ("run/rounds/1/step-4", "seed=0", "raise ppo.steps"),
        ("run/rounds/2/step-2", "ppo.lora.rank=2", "another ppo.lora"),
    ]:
        with pytest.raises(UserError, match=complaint):
            tiny.stage("ppo", *slower, override, from_checkpoint=checkpoint)


def test_a_copy_is_trained_and_a_saved_run_works_from_anywhere(steps, tmp_path_factory, monkeypatch):
    tiny.stage("run", *LOOP)
    original, home = contents(), Path.cwd()
    shutil.copytree("run", "copy")
    tiny.stage("ppo", "ppo.steps=3", config="copy/config.yaml")
    assert contents() == original and Path("copy/rounds/1/step-3").exists()

    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.move("copy", elsewhere / "alone")
    monkeypatch.chdir(elsewhere)
    tiny.stage("ppo", "ppo.steps=4", config="alone")
    shutil.move(home, "project")
    tiny.stage("run", config="project/run")
    assert steps == [(1, 1), (1, 2), (1, 3), (1, 4)] and not Path("project/run/attempts/2").exists()


def test_nothing_of_the_users_is_lost():
    tiny.stage("run", *LOOP)
    theirs = [
        Path("run", name)
        for name in ("policy/README.md", "reward_model/notes.json", "rounds/1/step-8-best/x")
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with pytest.raises(UserError, match=r"policy\.model=run/policy is one of this run's own results"):
        tiny.stage("run", *LOOP, "policy.model=run/policy")
    tiny.stage("run", *LOOP, "reward.members=8")
    tiny.stage("evaluate", "evaluate.candidates=run/policy", config="run")
    prune_attempts(RUN.path, [], everything=True)
    assert [path.read_text() for path in theirs] == ["mine"] * 3 and (RUN.policy / "config.json").exists()


def test_several_preference_files_are_pooled_and_a_replacement_is_announced(capsys):
    for name, rows in (("a", tiny.prompts()[:20]), ("b", tiny.prompts()[20:50])):
        tiny.write_lines(
            Path(f"{name}.jsonl"), [row | {"chosen": f" {name}", "rejected": " bad"} for row in rows]
        )
    for named, count in (("a.jsonl", 20), ("b.jsonl", 30), ("[a.jsonl, b.jsonl]", 50)):
        tiny.stage("reward", "run_dir=run", "policy.model=model", f"data.preferences={named}")
        assert len(votes()) == count
        assert ("20 of their votes stop counting" in capsys.readouterr().err) == (count == 30)


def test_another_projects_config_is_refused():
    common = "run_dir: run\npolicy: {model: model, max_new_tokens: 4}\n"
    tiny.write_lines(Path("other.jsonl"), [{"prompt": f"other {n}"} for n in range(20)])
    for name, prompts, guidelines in (
        ("a", "prompts", "Short"),
        ("b", "other", "Short"),
        ("c", "prompts", "Long"),
    ):
        labelling = {"labeller": "judge.py:f", "pairs": 4, "rule": "random", "guidelines": guidelines}
        Path(f"{name}.yaml").write_text(
            f"{common}data: {{prompts: {prompts}.jsonl}}\nlabelling: {json.dumps(labelling)}"
        )
    tiny.stage("label", config="a.yaml")
    before = contents()
    for command, name in (("run", "b"), ("label", "b"), ("reward", "c")):
        with pytest.raises(UserError, match="another project's votes"):
            tiny.stage(command, config=f"{name}.yaml")
    assert contents() == before
    Path("a.yaml").rename("renamed.yaml")
    tiny.stage("label", config="renamed.yaml")
    tiny.stage("label", "data.prompts=other.jsonl", config="run")
    assert len(votes()) == 4


def test_a_damaged_file_is_named_with_a_way_back_that_works(steps):
    tiny.stage("run", *LOOP)
    made = contents()
    for name, remedy in [
        ("policy/model.safetensors", "policy/model.safetensors"),
        ("policy/tokenizer.json", "policy/tokenizer.json"),
        ("reward_model/heads.safetensors", "reward_model"),
        ("rounds/1/reward_model/heads.safetensors", "rounds/1/reward_model"),
        ("rounds/1/step-2/model.safetensors", "rounds/1/step-2"),
        ("rounds/1/step-2/config.json", "rounds/1/step-2"),
        ("rounds/1/resume.safetensors", "rounds/1/resume.safetensors"),
    ]:
        path = RUN.path / name
        path.write_bytes(made[path][:-9])
        with pytest.raises(UserError, match=f"run/{name} is damaged: .* or delete run/{remedy} and"):
            tiny.stage("run", *LOOP)
        shutil.rmtree(RUN.path / remedy) if "." not in remedy else path.unlink()
        tiny.stage("run" if "policy" in name else "ppo", *LOOP)
        assert "resume" in name or path.read_bytes() == made[path]
        if "policy" not in name:
            vote_late(len(name))  # a lost fit is made again from the votes that it names
    tiny.stage("ppo", *LOOP, "ppo.steps=3")
    assert steps == [(1, 1), (1, 2), (1, 3)]

    RUN.features.write_bytes(b"not a database" * 99)
    tiny.stage("reward", *LOOP)
    metrics = RUN.path / "metrics.jsonl"
    lines = metrics.read_text()
    metrics.write_text('{"stage": "pp\n' + lines)
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 1 is damaged: delete that line"):
        tiny.stage("run", *LOOP)
    metrics.write_text(lines)
    RUN.labels.write_bytes(b"")
    with pytest.raises(UserError, match=r"labels\.db held this run's pairs"):
        tiny.stage("run", *LOOP)


def test_sigterm_in_a_step_saves_first(steps, monkeypatch):
    take, handler = Trainer.step, signal.getsignal(signal.SIGTERM)

    def terminated(trainer):
        if trainer.progress.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return take(trainer)

    settings = [*DIRECT, "ppo.steps=5", "ppo.checkpoints=1"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Trainer, "step", terminated)
        tiny.stage("ppo", *settings)
    assert signal.getsignal(signal.SIGTERM) == handler
    tiny.stage("ppo", *settings)
    assert steps == [(1, step) for step in range(1, 6)]


def test_a_round_whose_votes_stopped_counting_is_not_sampled_again():
    tiny.stage("run", *LOOP)
    with Store(RUN.labels) as store:
        pairs = store.pairs(1)
        store.assign(1, "another judge")  # none of the round's votes counts now
    tiny.stage("run", *LOOP, "policy.temperature=0.5")
    assert [vote.pair for vote in votes()] == pairs
