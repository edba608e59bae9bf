"""What a round's PPO is made from, and which earlier training can serve for it."""

import math
from collections.abc import Set
from functools import partial
from statistics import fmean
from typing import Any

from ...data.errors import UserError
from ...reward_model.metrics.history import History as FitHistory
from ..ppo.kl_limit import SURELY_WITHIN
from ..ppo.resume import saved_progress
from ..ppo.settings import PPOSettings
from ..ppo.trainer import WATCHED_STEPS, Progress
from ..run.history import Decision, Offer
from ..run.records import Checkpoint, End, Evaluation, Fit, Inputs, Training
from .context import Run

LIMITS = ("ppo.max_kl", "ppo.max_gain_spread")  # they end a round early, and change no step before that
ROUNDING = 1.001  # metrics are in fp32
EXTENT = {"ppo.steps", *LIMITS}
PROMPTS, REWARD, PREVIOUS = "data.prompts", "the reward", "the earlier rounds' policy"
OTHER_REWARDS = "the rewards beside the ensemble"
FOR_A_CRITIC = {"ppo.gae_lambda", "ppo.critic_warmup", "ppo.value_coef", "ppo.value_clip"}


def wanted_training(run: Run, round: int) -> Training:
    fit, uses_fit = run.history.current(Fit, round), run.config.ppo.uses_own_ensemble
    previous = run.history.last_checkpoint(round)
    content = run.start_content | {
        PROMPTS: run.prompts_fingerprint,
        REWARD: (fit and fit.fingerprint) if uses_fit else run.given_reward_fingerprint,
        OTHER_REWARDS: run.given_reward_fingerprint if uses_fit else None,
        PREVIOUS: previous and str(previous),
    }
    inputs = run.inputs(["seed", "policy", "data.chat", "data.holdout", "ppo"], content)
    inputs = inputs.replace(settings=_in_effect(inputs.settings, run.config.ppo))
    return Training(round=round, inputs=inputs, previous=previous)


def _in_effect(values: dict[str, Any], settings: PPOSettings) -> dict[str, Any]:
    """Without the settings that others make idle."""
    idle = FOR_A_CRITIC if settings.critic == "none" else {"ppo.prefix_lambda", "ppo.word_credit"}
    if settings.prefix_lambda is None:
        idle = idle | {"ppo.word_credit"}
    if not settings.normalize_reward:
        idle = idle | {"ppo.reward_clip"}
    used = {key: value for key, value in values.items() if key not in idle}
    return used | {"ppo.group_size": settings.replies}


def decide_training(run: Run, round: int) -> Decision[Training]:
    wanted = wanted_training(run, round)
    origin = origin_of(run)
    if origin and round < origin.round:
        return run.decide(wanted, partial(_ancestor_offer, _lineage(run, origin), wanted))
    if origin and round == origin.round:
        wanted = wanted.replace(origin=origin, origin_as_typed=run.options.from_checkpoint)
    return run.decide(wanted, partial(_offer, run, wanted))


def _offer(run: Run, wanted: Training, record: Training, changed: Set[str]) -> Offer[Training] | None:
    """A result comes first, then whichever has got furthest. Above both is one that `--from` began."""
    settings, root = run.config.ppo, run.history.root(record)
    if wanted.origin and record.origin != wanted.origin:
        return None
    chosen_by_user = math.inf if record.origin and not record.kept else 0
    saved, end = root.checkpoint_steps(record.round), _past_result(run, wanted, record, changed)
    if not end:
        if not changed <= EXTENT:
            return None
        point = saved_progress(root.resume_point(record.round))
        reached = point.step if point else max(saved, default=0)
        lowest = next((each.lowest for each in record.ends if each.step == reached), {})
        so_far = End(step=settings.steps, limits=limits_of(record.inputs), lowest=lowest)
        if not _allows(wanted.inputs, so_far):
            return None
        if not (settings.steps in saved and settings.schedule == "constant"):
            return Offer(record, False, reached + chosen_by_user) if reached <= settings.steps else None
        end = so_far  # a longer training took the same steps
    return Offer(record.ended_at(end), True, settings.steps + 1 + chosen_by_user)


def _past_result(run: Run, wanted: Training, record: Training, changed: Set[str]) -> End | None:
    """One of the record's ends that is the wanted result.

    Other prompts and more steps are for the rounds to come, and leave an earlier round as it is.
    """
    steps, saved = run.config.ppo.steps, run.history.root(record).checkpoint_steps(record.round)
    ends = [end for end in record.ends if end.step in saved]
    is_past = record.round < run.config.labelling.rounds
    harmless = EXTENT | {PROMPTS} if is_past else EXTENT
    for end in ends if is_past else []:
        if end.adopted_for and end.adopted_for.changes(wanted.inputs).keys() <= harmless:
            return end
    if not changed <= harmless:
        return None
    ends = [end for end in ends if end.step <= steps and _allows(wanted.inputs, end)]
    begun_at = [later.previous for later in run.history.every(Training)] if is_past else []
    built_on = [end for end in ends if record.checkpoint(end.step) in begun_at]
    complete = [end for end in ends if end.step == steps or still_stopped(end, wanted.inputs)]
    return max(built_on or complete, key=lambda end: end.step, default=None)


def limits_of(inputs: Inputs) -> dict[str, float | None]:
    return {key: inputs.settings.get(key) for key in LIMITS}


def _allows(wanted: Inputs, end: End) -> bool:
    """Whether all that was trained up to this end is within the wanted limits."""
    return all(
        (limit or math.inf) >= min(end.limits.get(key) or math.inf, end.lowest.get(key, math.inf))
        for key, limit in limits_of(wanted).items()
    )


def end_of(run: Run, record: Training, progress: Progress) -> End:
    """With the lowest limits that would have stopped no step and drawn no checkpoint back, by its metrics.

    A checkpoint is measured against `ppo.max_kl` on fresh replies, unless its last steps were far below it.
    No metric tells what that would find, so the lowest is the one under which none would be measured.
    """
    end = End(step=progress.step, limits=limits_of(record.inputs), stopped=progress.stopped)
    own = filter(record.owns, run.folder.metrics())
    rows = [row for row in own if math.isfinite(row["kl"] + row.get("gain_spread", math.nan))]
    first = record.origin.step + 1 if record.origin else 1
    if [row["step"] for row in rows] != list(range(first, end.step + 1)):
        return end
    watched = rows[WATCHED_STEPS - 1 :]
    spread = max((row["gain_spread"] for row in watched), default=0) / progress.reference_deviation
    lowest = {"ppo.max_gain_spread": ROUNDING * spread}
    kls = [row["kl"] for row in rows]
    recent = {row["step"]: kls[at : at + WATCHED_STEPS] for at, row in enumerate(watched)}
    saved = [step for step in run.folder.checkpoint_steps(record.round) if step <= end.step]
    if set(saved) <= recent.keys():
        unmeasured = [(2 * max(recent[step]) - min(recent[step])) / SURELY_WITHIN for step in saved]
        lowest["ppo.max_kl"] = ROUNDING * max([*map(fmean, recent.values()), *unmeasured])
    return end.replace(lowest=lowest)


def still_stopped(end: End, wanted: Inputs) -> bool:
    """Whether it ended early, at a limit that has not been raised since. Its reason names that limit."""
    reason = end.stopped or ""
    return any(key in reason and end.limits.get(key) == limit for key, limit in limits_of(wanted).items())


def rewards_in_use(run: Run, round: int) -> set[str | None]:
    """The fingerprints of this round's fits that a late vote must not replace.

    Training under today's settings is under way on them or waits for its evaluation, or a later round has
    built on that training.
    """
    if not (run.config.ppo.steps and run.config.ppo.uses_own_ensemble and run.history.every(Training, round)):
        return set()
    wanted, history = wanted_training(run, round), run.history
    built_on = [later.previous for later in history.every(Training) if not later.kept]
    evaluated = [each.checkpoint for each in history.every(Evaluation) if each.finished]
    fit = history.current(Fit, round)

    def find() -> set[str | None]:
        found = set()
        for record in history.every(Training, round):
            reward = record.inputs.content.get(REWARD)
            if offer := _offer(run, wanted, record, record.inputs.changes(wanted.inputs).keys() - {REWARD}):
                is_over = offer.done and offer.record.checkpoint() in evaluated
                goes_on = not is_over and bool(fit and fit.fingerprint == reward)
                if not record.finished or goes_on or record.checkpoint() in built_on:
                    found.add(reward)
        return found

    return run.ranks.on_main(find)


def training_prompts_list(run: Run, record: Training) -> str | None:
    """The saved list of all the prompts that had a part in this training, its reward and its start."""
    settings = run.config.ppo
    given = filter(None, map(FitHistory.find, settings.given_rewards))
    begun_at = {(each.attempt, each.round) for each in (record.previous, record.origin) if each}
    # One that has been pruned since is in the record's own list already.
    earlier = [each for each in run.history.every(Training) if (each.attempt, each.round) in begun_at]
    fit = run.history.current(Fit, record.round) if settings.uses_own_ensemble else None
    basis = [record, run.supervised, fit, *earlier]
    marks = run.training_marks.union(*(each.prompts for each in given))
    return run.trained_on(marks, *(each.trained_on for each in basis if each))


# Going on from a checkpoint under new settings


def origin_of(run: Run) -> Checkpoint | None:
    """The checkpoint that `--from` names. The same command again means the same one, though it has moved."""
    typed, history = run.options.from_checkpoint, run.history
    if typed is None:
        return None
    for record in history.every(Training):
        if record.origin_as_typed == typed:
            changed = record.inputs.changes(wanted_training(run, record.round).inputs)
            if changed.keys() <= {REWARD, PREVIOUS, *EXTENT}:
                return record.origin
    origin = run.ranks.on_main(lambda: history.checkpoint_at(typed))
    if origin is None:
        raise UserError(
            f"--from {typed} is none of this run's checkpoints, which `prefloop status` lists. "
            "To begin from another model, set policy.model"
        )
    changes = history.training(origin).inputs.changes(wanted_training(run, origin.round).inputs)
    if fixed := [
        text for key, text in changes.items() if key.startswith(("policy.model", "sft", "ppo.lora"))
    ]:
        raise UserError(
            f"--from {typed} cannot go on under another {fixed[0]}: name it as policy.model of a new run_dir"
        )
    if origin.round > run.config.labelling.rounds:
        raise UserError(f"--from {typed} is of round {origin.round}: raise labelling.rounds")
    if origin.step >= run.config.ppo.steps:
        raise UserError(f"--from {typed} is at step {origin.step} already: raise ppo.steps")
    return origin


def _lineage(run: Run, checkpoint: Checkpoint | None) -> set[Checkpoint]:
    found = set()
    while checkpoint:
        found.add(checkpoint)
        checkpoint = run.history.training(checkpoint).previous
    return found


def _ancestor_offer(
    lineage: Set[Checkpoint], wanted: Training, record: Training, _: Set[str]
) -> Offer[Training] | None:
    """The rounds that led to the checkpoint stand under the new settings too, in later commands as well."""
    for end in record.ends:
        if record.checkpoint(end.step) in lineage:
            return Offer(record.ended_at(end.replace(adopted_for=wanted.inputs)), done=True)
    return None
