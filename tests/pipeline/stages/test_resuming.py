"""Interrupted SFT and tuning end as unbroken ones do, and a limit that was never near redoes nothing."""

import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
from tiny_runs import DIRECT, LOOP, RUN, contents, ppo_rows

from prefloop.data.errors import UserError
from prefloop.pipeline.commands.attempts import prune_attempts
from prefloop.pipeline.ppo import trainer
from prefloop.pipeline.run.folder import RunFolder
from prefloop.pipeline.run.history import History
from prefloop.pipeline.run.records import Training
from prefloop.pipeline.stages import resuming, sft
from prefloop.pipeline.stages.context import Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("furnished")]
BASE = ["run_dir=run", "policy.model=model", "data.holdout=0"]
SFT = ["sft", *BASE, "sft.data=shown.jsonl", "sft.batch_size=4", "sft.learning_rate=0.01"]
TUNING = ["reward", *BASE, "data.preferences=votes.jsonl", "reward.members=4", "reward.tuning.batch_size=4"]
FULL_TUNING = [*TUNING, "reward.tuning.method=full"]
POINTS = "*.resume.safetensors"


@pytest.fixture
def taken(monkeypatch):
    """The steps of SFT and of tuning that were really taken."""
    rows = tiny.prompts(24)
    tiny.write_lines(Path("shown.jsonl"), [row | {"completion": " good"} for row in rows])
    write_votes(" good")
    found, log = [], Run.log

    def note(run, stage, round, metrics):
        found.extend([metrics["step"]] if stage != "reward" else [])
        log(run, stage, round, metrics)

    monkeypatch.setattr(Run, "log", note)
    return found


def write_votes(chosen):
    pair = {"chosen": chosen, "rejected": " bad film"}
    tiny.write_lines(Path("votes.jsonl"), [row | pair for row in tiny.prompts(30)])


@contextmanager
def ended_in(step, killed=False):
    """By SIGTERM, or by a kill that leaves no time to save."""
    log = Run.log

    def end(run, stage, round, metrics):
        log(run, stage, round, metrics)
        if metrics.get("step") == step:
            if killed:
                raise KeyboardInterrupt  # not by SIGINT, which a job in the background ignores
            signal.raise_signal(signal.SIGTERM)

    with patch.object(Run, "log", end), pytest.raises(KeyboardInterrupt if killed else SystemExit) as ending:
        yield
    assert killed or ending.value.code == 143


def outcome(name):
    weights = {path.relative_to(name): data for path, data in contents("*.safetensors", name).items()}
    return weights, [row | {"seconds": 0} for row in RunFolder(name).metrics()]


@pytest.mark.parametrize(
    "command",
    [
        SFT,
        [*SFT, "sft.lora={}", "compute.precision=bf16"],
        FULL_TUNING,
        [*TUNING, "reward.tuning.method=lora"],
    ],
    ids=["sft", "sft with lora", "tuning", "tuning with lora"],
)
def test_sigterms_and_a_kill_change_no_weight(command, taken, monkeypatch, capsys):
    tiny.stage(*command, "run_dir=whole")
    last, said = taken[-1], capsys.readouterr().out.replace("whole", "run")
    taken.clear()
    with ended_in(2):
        tiny.stage(*command)
    with monkeypatch.context() as often, ended_in(4, killed=True):
        often.setattr(resuming, "SAVE_SECONDS", 0)
        tiny.stage(*command)
    with ended_in(last):
        tiny.stage(*command)
    assert len(contents(POINTS)) == 1
    tiny.stage(*command)
    assert taken == [1, 2, 3, 4, *range(4, last + 1)]
    assert outcome("run") == outcome("whole") and capsys.readouterr().out == said


@pytest.mark.parametrize("command", [SFT, FULL_TUNING], ids=["sft", "tuning"])
def test_a_point_stays_with_its_attempt_until_that_is_taken_up_or_pruned(command, taken):
    for seed, step in ((0, 2), (1, 1), (0, 3)):
        with ended_in(step):
            tiny.stage(*command, f"seed={seed}")
    assert taken == [1, 2, 1, 3] and len(contents(POINTS)) == 2
    prune_attempts(RUN.path, [], everything=True)
    [(point, data)] = contents(POINTS).items()
    point.write_bytes(data[:-9])
    with pytest.raises(UserError, match=rf"{point.name} is damaged"):
        tiny.stage(*command)


@pytest.mark.parametrize("command", [SFT, FULL_TUNING], ids=["sft", "tuning"])
def test_a_point_of_other_inputs_is_not_used(command, taken):
    with ended_in(2):
        tiny.stage(*command, "run_dir=other")
    [point] = contents(POINTS, "other")
    write_votes(" great")
    tiny.write_lines(Path("shown.jsonl"), [row | {"completion": " great"} for row in tiny.prompts(24)])
    with ended_in(1):
        tiny.stage(*command)
    shutil.copy(point, RUN.path / point.relative_to("other"))
    with ended_in(3):
        tiny.stage(*command)
    assert taken == [1, 2, 1, 1, 2, 3] and [row["step"] for row in RUN.metrics()] == [1, 2, 3]


def test_sigterm_while_the_model_is_written_waits_for_it(taken, monkeypatch):
    save = sft._save
    monkeypatch.setattr(sft, "_save", lambda *given: signal.raise_signal(signal.SIGTERM) or save(*given))
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tiny.stage(*SFT)
    finally:
        signal.signal(signal.SIGTERM, before)
    tiny.stage(*SFT)
    assert taken == [1, 2, 3, 4, 5, 6] and (RUN.sft / "model.safetensors").exists()


# Lowering a limit

PPO = ["ppo.steps=6", "ppo.checkpoints=2", "ppo.learning_rate=0.003", "ppo.max_gain_spread=null"]


def checkpoints(name):
    return [data for _, data in sorted(contents("model.safetensors", Path(name, "rounds")).items())]


def test_limits_lowered_to_what_was_never_reached_redo_nothing(steps, capsys):
    tiny.stage("label", *LOOP)
    tiny.stage("reward", *LOOP)
    shutil.copytree("run", "fresh")
    tiny.stage("ppo", *LOOP, *PPO)
    lowest = History(RUN).current(Training, 1).ends[0].lowest
    lowered = [*LOOP, *PPO, *(f"{key}={value}" for key, value in lowest.items())]
    tiny.stage("ppo", *lowered)
    assert len(lowest) == 2 and len(steps) == 6

    with patch.object(trainer, "held_within", None):  # no checkpoint is so much as measured
        tiny.stage("ppo", *lowered, "run_dir=fresh")
    assert checkpoints("fresh") == checkpoints("run") and ppo_rows(RunFolder("fresh")) == ppo_rows()
    assert "stopped at a limit" not in capsys.readouterr().out

    steps.clear()
    tiny.stage("ppo", *lowered, "ppo.steps=3")
    tiny.stage("ppo", *lowered, "ppo.steps=7")
    assert steps == [(1, 7)]
    tiny.stage("ppo", *LOOP, *PPO, f"ppo.max_gain_spread={0.99 * lowest['ppo.max_gain_spread']}")
    assert steps[1] == (1, 1) and "(ppo.max_gain_spread)" in capsys.readouterr().out


@pytest.mark.parametrize(("checkpoints", "times"), [(2, 1.5), (6, 100)], ids=["near", "at steps 1 and 2"])
def test_a_checkpoint_that_would_be_measured_against_a_lower_limit_is_made_again(steps, checkpoints, times):
    settings = [*DIRECT, *PPO, f"ppo.checkpoints={checkpoints}"]
    tiny.stage("ppo", *settings)
    tiny.stage("ppo", *settings, "ppo.max_gain_spread=1e-6")  # one reward has no spread
    assert len(steps) == 6
    tiny.stage("ppo", *settings, f"ppo.max_kl={times * max(row['kl'] for row in ppo_rows())}")
    assert len(steps) == 12
