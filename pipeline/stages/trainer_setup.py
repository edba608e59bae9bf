"""A round's trainer, at its point of resumption or else at the latest checkpoint that it can begin from."""

import string
from collections.abc import Sequence
from itertools import chain

from torch import Tensor

from ...data.errors import UserError
from ...data.packing import Ids
from ...data.progress import say
from ...data.records import Prompt
from ...reward_model.base import RewardModel, RolloutInfo
from ...reward_model.ensemble.model import RewardEnsemble
from ...reward_model.ensemble.plain import ENDINGS
from ...reward_model.ensemble.sentences import question_of
from ...reward_model.sources import calls_a_function
from ...runtime.hub import locate
from ...runtime.sampler import Sample
from ..ppo.networks import Networks, load_networks
from ..ppo.resume import restore_point, saved_progress
from ..ppo.rollout import Rewards, Task
from ..ppo.trainer import Trainer
from ..ppo.words import word_features
from ..run.records import Checkpoint, Training
from .context import Run
from .trainings import still_stopped

NO_WORD = (
    string.whitespace + string.punctuation + ENDINGS + "，、：\ufffd"
)  # the last is a character that was cut in two
ANY_PROMPT = Prompt([{"role": "user", "content": "?"}])  # short, since every word is read after it


def trainer_for(run: Run, record: Training, reward: RewardModel) -> Trainer:
    settings, history, round = run.config.ppo, run.history, record.round
    point = history.root(record).resume_point(round)
    is_known = record.name in {each.name for each in history.every(Training, round)}
    saved = run.ranks.on_main(lambda: saved_progress(point) if is_known else None)
    steps = run.ranks.on_main(lambda: history.root(record).checkpoint_steps(round) if is_known else [])
    own = record.checkpoint(steps[-1]) if steps else record.origin
    networks = _networks(run, own or record.previous)
    trainer = Trainer(
        networks, _task(run, reward), settings, (run.config.seed, round), run.compute, run.ranks
    )

    if saved:
        restore_point(trainer, point, saved)
        ends = [end for end in record.ends if end.step == saved.step]
        if ends and not any(still_stopped(end, record.inputs) for end in ends):
            trainer.progress.stopped = None
    else:
        trainer.progress.step = own.step if own else 0
    if not trainer.progress.reference_members:
        _measure_baseline(run, trainer)
    if step := trainer.progress.step:
        say(f"round {round} ppo: going on from step {step}" + ("" if saved else ", with a new optimiser"))
    return trainer


def kept_networks(run: Run, checkpoint: Checkpoint | None) -> Networks | None:
    """Those that the last round left, where they are what loading the checkpoint would give."""
    left_at, networks = run.trained or (None, None)
    return networks if left_at == checkpoint else None


def _networks(run: Run, begin: Checkpoint | None) -> Networks:
    kept = kept_networks(run, begin)
    run.trained = None  # to make room
    if kept:
        return kept
    files = begin and locate(run.history.path(begin))
    return load_networks(run.reference, files, run.config.ppo, run.compute, run.config.seed)


def _measure_baseline(run: Run, trainer: Trainer) -> None:
    if not run.reference_replies:
        run.reference_replies = trainer.reference_replies()
        run.sampling_codec.say_if_cut_short([drawn for _, drawn in run.reference_replies])
    values = trainer.measure_baseline(run.reference_replies).unique()
    if len(values) == 1:
        name = " + ".join(run.config.ppo.given_rewards) or "the reward model"
        raise UserError(
            f"{name} gives {float(values):g} to every reply of the starting model, so PPO has nothing to "
            "learn from: make the reward tell replies apart, or start from a model that sometimes earns it "
            "(sft.data)"
        )


def _task(run: Run, reward: RewardModel) -> Task:
    settings, prompts, codec = run.config.ppo, run.training_prompts, run.sampling_codec
    if settings.uses_own_ensemble and not run.reference_replies:
        run.featurizer.backbone.say_if_prompts_cut(run.prompts)

    def score(numbers: Sequence[int], samples: Sequence[Sample], step: int) -> Rewards:
        asked = [prompts[number] for number in numbers]
        info = RolloutInfo([drawn.reply for drawn in samples], step, settings.steps)
        members = reward.rollout_reward(asked, codec.texts(asked, samples), info)
        parts = {f"reward/{name}": values for name, values in info.parts.items()}
        logged = {
            f"logged/{name}": [sum(values) / len(values)] * len(samples)
            for name, values in info.metrics.items()
        }
        return Rewards(members.nan_to_num(0), parts | logged)

    def score_prefixes(numbers: Sequence[int], prefixes: Sequence[Ids]) -> Tensor:
        """None ends as a sentence does, which would be its luck in where the cut fell."""
        asked = [prompts[number] for number in numbers]
        texts = [codec.tokens.text(prompt, ids).rstrip(NO_WORD) for prompt, ids in zip(asked, prefixes)]
        return reward.training_reward(asked, texts).mean(1)

    def features_of_words(numbers: Sequence[int], replies: Sequence[Ids]) -> list[Tensor]:
        tokenizer = codec.tokens.tokenizer
        questions = [tokenizer.encode(question_of(prompts[number]), verbose=False) for number in numbers]
        texts = {token: tokenizer.decode([token]) for token in set(chain(*replies, *questions))}
        return word_features(
            replies=[[texts[token] for token in ids] for ids in replies],
            prompts=[[texts[token] for token in ids] for ids in questions],
            score=lambda words: reward.training_reward([ANY_PROMPT] * len(words), words).mean(1),
        )

    # A user's function may be costly, or expect whole replies.
    by_prefix = (
        settings.critic == "none" and settings.prefix_lambda is not None and not calls_a_function(reward)
    )
    return Task(
        prompts=len(prompts),
        encode=lambda numbers: codec.encode([prompts[number] for number in numbers]),
        score=score,
        sampling=codec.sampling,
        score_prefixes=score_prefixes if by_prefix else None,
        word_features=features_of_words if by_prefix and settings.word_credit else None,
        in_log_odds=isinstance(reward, RewardEnsemble),
    )
