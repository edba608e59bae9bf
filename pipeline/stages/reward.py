"""The `reward` stage: fit the ensemble to all votes so far, and report on it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ...data.errors import UserError
from ...data.files import atomic
from ...data.progress import say
from ...data.reading import read_votes, source_digest
from ...data.records import Vote, digest
from ...reward_model.ensemble import RewardEnsemble, comparisons, encode_votes
from ...reward_model.features import Backbone, cached_features
from ...reward_model.fitting import fit_heads
from ...runtime.hub import locate
from .context import Run


def import_preferences(run: Run) -> None:
    source, columns = run.config.data.preferences, run.config.data.columns
    if source is None:
        return
    key = digest(source_digest(source), columns)
    if run.record("import").get("key") != key or not run.store(lambda store: store.round_progress(0)[1]):
        run.store(lambda store: store.import_votes(read_votes(source, columns), key))
        run.note("import", None, {"key": key})


def fitted_ensemble(run: Run, round: int) -> Path | None:
    """Where the round's ensemble is. Round 0's is fitted on the imported votes alone, to choose the first pairs."""
    if round == 0 and run.config.data.preferences:
        reward(run, 0)
    folder = run.folder.round(round) / "reward_model"
    return folder if run.record("reward", round) and folder.exists() else None


def reward(run: Run, round: int, every_vote: bool = False) -> None:
    """Votes that people give or take back late wait for the next fit, unless `every_vote` asks for them now."""
    config, folder = run.config, run.folder.round(round) / "reward_model"
    votes = run.store(
        lambda store: store.votes(None if every_vote and round == config.labelling.rounds else round)
    )
    if not votes:
        raise UserError("there are no votes to fit: set data.preferences, or run query and label first")
    backbone = locate(config.reward.backbone or config.policy.model)
    asked = [run.record("import"), *(run.record("query", earlier) for earlier in range(1, round + 1))]
    judged = _digest(run.store(lambda store: [vote for vote in store.votes(round) if vote.source == "model"]))
    settings = (
        config.reward.model_dump(exclude={"backbone"}),
        config.data.chat.model_dump(),
        config.data.holdout,
    )
    key, counted = digest(backbone.fingerprint, settings, config.seed, asked, judged), _digest(votes)

    record = run.record("reward", round)
    if record.get("key") == key and (record["votes"] == counted or not every_vote) and folder.exists():
        say(f"round {round} reward: already done")
    else:
        run.note("reward", round, None)
        ensemble = Backbone(backbone, config.reward, config.data.chat, run.compute)
        record = {"key": key, "votes": counted, "summary": _fit(run, round, ensemble, votes, folder)}
        run.note("reward", round, record)
    run.result(f"round {round} reward: {record['summary']}")


def publish(run: Run, round: int) -> None:
    """Makes this round's ensemble the run's `reward_model/`."""
    source, target = run.folder.round(round) / "reward_model", run.folder.reward_model

    def copy() -> None:
        with atomic(target) as draft:
            shutil.copytree(source, draft)

    published = {"key": digest(run.record("reward", round))}
    if run.record("reward_model") != published or not run.ranks.on_main(target.exists):
        run.ranks.on_main(copy)
        run.note("reward_model", None, published)


def _digest(votes: Sequence[Vote]) -> str:
    return digest([(vote.pair.key, vote.winner, vote.strength, vote.annotator) for vote in votes])


def _fit(run: Run, round: int, backbone: Backbone, votes: Sequence[Vote], folder: Path) -> str:
    """Returns a line on how good the ensemble is."""
    training = [vote for vote in votes if not run.is_held_out(vote.pair.prompt)]
    held_out = [v for v in votes if run.is_held_out(v.pair.prompt) and v.pair.chosen_by in ("file", "random")]
    if not training:
        raise UserError("every vote is on a held-out prompt: add votes, or lower data.holdout")
    texts = encode_votes(backbone, training + held_out)
    features = cached_features(backbone, texts, run.folder.cache / "features.db", run.ranks).unflatten(
        0, (3, -1)
    )

    def fit() -> str:
        heads = fit_heads(
            comparisons(training, features[:, : len(training)].flatten(0, 1)),
            backbone.settings.members,
            run.config.seed,
        )
        with atomic(folder) as draft:
            RewardEnsemble(backbone, heads).save(draft)
        a, b, context = features[:, len(training) :]
        margins = (heads(a, context) - heads(b, context)).mean(1).tolist()
        right = [
            (margin > 0) == (vote.winner == "a")
            for margin, vote in zip(margins, held_out)
            if vote.winner != "tie"
        ]
        return f"{sum(right)} of {len(right)} held-out votes right"

    return run.ranks.on_main(fit)
