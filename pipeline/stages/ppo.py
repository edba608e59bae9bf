"""The `ppo` stage: one round's training, with its checkpoints and its point of resumption."""

from collections.abc import Sequence
from functools import partial

import torch

from ...data.errors import UserError
from ...data.files import atomic, remove
from ...data.progress import progress, say
from ...data.rollouts import SavedRollout, save_rollouts
from ...runtime.linear import as_computed
from ..ppo.resume import save_point, saved_progress
from ..ppo.trainer import Trainer
from ..run.folder import Row
from ..run.records import Checkpoint, Evaluation, Fit, Query
from .context import Run
from .resuming import saving_on_sigterm
from .rewards import policy_reward
from .trainer_setup import trainer_for
from .trainings import decide_training, end_of, training_prompts_list

SHOWN = ("reward", "kl", "length")  # on the progress line


def ppo(run: Run, round: int) -> None:
    settings, history = run.config.ppo, run.history
    fit = history.finished(Fit, round) if settings.uses_own_ensemble else None
    if settings.steps == 0 or (fit and fit.useless and history.current(Query, round + 1)):
        run.change(lambda history: history.pass_untrained(round))
        return
    if settings.uses_own_ensemble and not fit:
        raise UserError(
            "there is no reward model: run the reward stage, or set ppo.reward_model or data.preferences"
        )
    decision = decide_training(run, round)
    if fit and fit.useless and not decision.done:
        raise UserError(
            f"round {round}: {fit.useless}, so PPO would learn noise. Check the votes and the guidelines in "
            f"{run.folder.reward_model / 'report.html'}; then add votes, or try another reward.backbone. "
            f"To train on it all the same, set ppo.reward_model={run.folder.reward_model}"
        )
    if run.settle(decision, step=settings.steps):
        return

    reward = policy_reward(run, fit)
    assert reward
    trainer = trainer_for(run, decision.record, reward.load())
    begun_at = trainer.progress.step
    record = run.begin(decision)
    if not decision.is_new:
        run.drop_metrics(lambda row: record.owns(row) and row["step"] > begun_at)
    if previous := record.previous:
        run.ranks.on_main(lambda: _drop_optimiser(run, previous))
    record = run.save(record.replace(trained_on=training_prompts_list(run, record)))

    try:
        rows = _train(run, round, trainer)
    except FloatingPointError as error:
        saved = history.checkpoints(record)
        way_on = f", from the start or with --from {history.lasting_path(saved[-1])}" if saved else ""
        raise UserError(
            f"round {round} ppo, step {trainer.progress.step}: {error}. This attempt stays as it is; "
            f"try a lower ppo.learning_rate{way_on}"
        ) from None

    end = run.ranks.on_main(lambda: end_of(run, record, trainer.progress))
    evaluation = history.finished(Evaluation)
    run.save(record.ended_at(end))
    # A critic starts afresh in each round, and a checkpoint in bf16 is not quite the weights in memory.
    if rows and settings.critic == "none" and (settings.lora or run.compute.dtype == torch.float32):
        run.trained = record.checkpoint(end.step), trainer.networks
    if evaluation and not history.current(Evaluation):
        say(f"The earlier evaluation and policy are kept in {run.folder.attempt(evaluation.attempt).path}")
    run.result(f"round {round} ppo: {_summary(end.step, rows)}")
    if end.stopped:
        run.result(f"round {round} ppo: stopped at a limit, because {end.stopped}")


def _drop_optimiser(run: Run, built_on: Checkpoint) -> None:
    """It is twice the model's size, and a round that another builds on is seldom extended."""
    point = run.folder.resume_point(built_on.round)
    if (saved := saved_progress(point)) and saved.step == built_on.step:
        remove(point)


def _train(run: Run, round: int, trainer: Trainer) -> list[Row]:
    """Returns each step's metrics. The point of resumption is saved first, so no checkpoint is beyond it."""
    settings, state, rows = run.config.ppo, trainer.progress, []
    count = settings.checkpoints if settings.lora or round == run.config.labelling.rounds else 1
    marks = {-(-settings.steps * part // count) for part in range(1, count + 1)}

    def is_over() -> bool:
        return state.step >= settings.steps or bool(state.stopped)

    def is_checkpoint() -> bool:
        return is_over() or (state.step in marks and state.step > settings.idle_steps)

    title, save = f"round {round} ppo", partial(save_point, trainer, run.folder.resume_point(round))
    with (
        progress(title, settings.steps, "steps", state.step) as bar,
        saving_on_sigterm(title, run.ranks) as after_step,
    ):
        while True:
            if is_checkpoint():
                _save_checkpoint(run, round, trainer, is_over())
            if is_over():
                return rows
            rows.append(trainer.step())
            run.log("ppo", round, rows[-1])
            run.ranks.on_main(lambda: _save_rollouts(run, round, trainer))
            bar.set_postfix({name: f"{rows[-1][name]:.2f}" for name in SHOWN}, refresh=False)
            bar.update()
            after_step(state.step, save, is_checkpoint() or state.step % settings.save_every == 0)


def _save_rollouts(run: Run, round: int, trainer: Trainer) -> None:
    rollouts = trainer.rollouts
    prompts = [run.training_prompts[rollout.prompt] for rollout in rollouts]
    texts = run.codec.texts(prompts, [rollout.sample for rollout in rollouts])
    saved = [
        SavedRollout(
            prompt=prompt.content,
            prompt_key=prompt.key,
            response=text,
            reward=float(rollout.members.mean()),
            kl=rollout.divergence.kl,
            tokens=len(rollout.sample.reply),
            finished=rollout.sample.finished,
        )
        for prompt, text, rollout in zip(prompts, texts, rollouts)
    ]
    save_rollouts(run.folder.rollouts(round), trainer.progress.step, saved)


def _save_checkpoint(run: Run, round: int, trainer: Trainer, is_last: bool) -> None:
    path = run.folder.checkpoint(round, trainer.progress.step)

    def write() -> None:
        with atomic(path) as draft, as_computed(trainer.networks.policy, run.compute.dtype):
            run.codec.save(trainer.networks.adapter or trainer.networks.policy, draft)

    if not run.ranks.on_main(path.exists):
        with trainer.within_kl_limit(for_good=is_last):
            run.ranks.on_main(write)


def _summary(step: int, rows: Sequence[Row]) -> str:
    if not rows:
        return f"{step} steps"
    first, last = rows[0], rows[-1]
    since = f" since step {first['step']}" if first["step"] > 1 else ""
    reward = f"batch reward {first['reward']:.2f} to {last['reward']:.2f}{since}"
    return f"{step} steps; {reward}; KL {last['kl']:.2f} nats; {last['length']:.0f} tokens a reply"
