"""`prefloop status`: where a run stands, from its folder alone."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from ...data.store.votes import Store
from ..labelling.quality import describe
from ..run.config import Config
from ..run.config_file import load_config
from ..run.folder import RunFolder
from ..run.history import History
from ..run.records import Evaluation, Fit, Query, Training
from .attempts import describe_attempts


def describe_run(path: Path) -> str:
    folder = RunFolder.existing(path)
    config, history = load_config(str(folder.config)), History(folder)
    last = config.labelling.rounds
    history.check([record for record in history.state.records if not record.kept])
    reached = {row["round"]: row["step"] for row in folder.metrics() if row["stage"] == "ppo"}
    with folder.open_store() as store:
        lines = [f"{path}: {config.policy.model}, {len(store.votes())} votes"]
        for round in range(1, last + 1):
            stages = _stages(history, config, store, round, reached.get(round))
            lines += [f"round {round} {stage}: {state}" for stage, state in stages]
        round = history.current_round(last)
        waiting = not store.is_full(round)
    evaluated = history.finished(Evaluation)
    lines.append(f"evaluate: {evaluated.summary if evaluated else 'not done'}")
    lines += describe_attempts(history)

    again = f"prefloop run {shlex.quote(str(path))}"
    if folder.is_locked():
        advice = "a command is working on this run" + (", and waits for labels" if waiting else "")
    elif waiting:
        advice = f"label round {round}, then go on: {again}"
    elif evaluated and (config.evaluate.candidates or history.finished(Training, last)):
        advice = f"read {folder.report}; the policy is in {folder.policy}"
    else:
        advice = again
    return "\n".join([*lines, f"next: {advice}"])


def _stages(
    history: History, config: Config, store: Store, round: int, reached: int | None
) -> Iterator[tuple[str, str]]:
    asked, fit = history.finished(Query, round), history.finished(Fit, round)
    if config.labelling.labeller or asked:
        yield "label", describe(store, round) if asked else "no pairs yet"
    if config.names_votes or fit:
        yield "reward", fit.summary if fit else "not done"
    if training := history.finished(Training, round):
        reasons = [end.stopped for end in training.ends if end.step == training.step and end.stopped]
        yield (
            "ppo",
            f"done, {training.step} steps"
            + (f"; stopped at a limit, because {reasons[0]}" if reasons else ""),
        )
    elif reached:
        yield "ppo", f"at step {reached} of {config.ppo.steps}"
    elif not config.evaluate.candidates:  # or the models come from elsewhere
        yield "ppo", "passed over" if round in history.state.untrained else "not done"
