"""The `query` stage: sample replies from the current policy, and pick the pairs worth asking about."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...data.errors import UserError
from ...data.progress import say
from ...data.records import Pair, Prompt, digest
from ...reward_model.base import RewardModel, disagreement
from ...reward_model.ensemble import RewardEnsemble
from ...reward_model.queries import choose
from ..policy import load_policy
from ..sampler import Seed, sample
from .context import Run
from .reward import fitted_ensemble

QUERY = 100  # sets this stage's seeds apart
ATTEMPTS = 4  # at finding enough pairs, where a policy repeats itself


def query(run: Run, round: int) -> None:
    """A round is asked afresh when its question changes: the prompts, the starting model or the sampling.

    A change to training alone leaves its pairs as they are, so that it costs no new labels.
    """
    settings = run.config.labelling
    key = digest(run.sampling_key, settings.replies, settings.rule)
    record = run.record("query", round)
    run.store(lambda store: store.open_round(round, key))
    asked = run.store(lambda store: store.pairs(round))
    tried = record.get("wanted", 0) if record.get("key") == key and asked else 0
    if max(len(asked), tried) >= settings.pairs:
        say(f"round {round} query: already done")
    else:
        pairs = _new_pairs(run, round, asked)
        if not asked and not pairs:
            raise UserError(
                "the policy gives the same reply every time, so there is nothing to compare: raise policy.temperature"
            )
        run.store(lambda store: store.add_pairs(round, pairs))
        short = "; its replies were too alike for more" if len(asked) + len(pairs) < settings.pairs else ""
        run.result(f"round {round} query: {len(pairs)} pairs to label{short}")
    run.note("query", round, {"key": key, "wanted": max(tried, settings.pairs)})


def _new_pairs(run: Run, round: int, asked: Sequence[Pair]) -> list[Pair]:
    settings, latest = run.config.labelling, run.latest(round)
    folder = fitted_ensemble(run, round - 1) if settings.rule != "random" else None
    ensemble = RewardEnsemble.load(folder, run.compute) if folder else None
    policy = load_policy(latest, run.compute, run.start) if latest else load_policy(run.start, run.compute)
    known = run.store(lambda store: store.pair_keys())

    # Pairs on held-out prompts are left to chance, so that accuracy on them is not flattered.
    held_out = int(settings.pairs * run.config.data.holdout + 0.5) if run.held_out_prompts else 0
    held_out = max(0, held_out - sum(run.is_held_out(pair.prompt) for pair in asked))
    wanted, pairs = settings.pairs - len(asked), []
    sides = [(run.held_out_prompts, min(held_out, wanted), None), (run.training_prompts, wanted, ensemble)]
    for side, (prompts, total, chooser) in enumerate(sides):
        for attempt in range(ATTEMPTS):
            if len(pairs) < total:
                seed = (run.config.seed, QUERY, round, len(asked), side, attempt)
                found = _find(run, policy, chooser, prompts, total - len(pairs), known, seed)
                known |= {pair.key for pair in found}
                pairs += found
    return [
        pairs[index]
        for index in np.random.default_rng((run.config.seed, QUERY, round)).permutation(len(pairs))
    ]


def _find(
    run: Run,
    policy: PreTrainedModel,
    ensemble: RewardModel | None,
    prompts: Sequence[Prompt],
    count: int,
    known: set[str],
    seed: Seed,
) -> list[Pair]:
    """Up to `count` new pairs, from replies to as many prompts. Without an ensemble, chance picks."""
    chance, speech = np.random.default_rng(seed), run.speech
    each = run.config.labelling.replies if ensemble else 2
    asked = [prompts[index] for index in np.resize(chance.permutation(len(prompts)), count).repeat(each)]
    requests = [(ids, (*seed, 1, row)) for row, ids in enumerate(speech.encode(asked))]
    draw = partial(sample, policy, sampling=speech.sampling, compute=run.compute, title="sampling")
    samples = run.ranks.map(draw, requests)
    speech.say_if_cut_short(samples)
    replies = speech.texts(asked, samples)

    candidates: dict[str, tuple[Pair, int, int]] = {}
    for first in range(0, len(asked), each):
        for a, b in combinations(range(first, first + each), 2):
            pair = Pair(asked[a], replies[a], replies[b], "random")
            if replies[a].strip() != replies[b].strip() and pair.key not in known:
                candidates[pair.key] = pair, a, b
    if ensemble is None or not candidates:
        return [pair for pair, _, _ in candidates.values()]

    def score(rows: Sequence[int]) -> list[Tensor]:
        members = ensemble.members([asked[row] for row in rows], [replies[row] for row in rows])
        return [row.clone() for row in members]

    members = torch.stack(run.ranks.map(score, range(len(asked))))
    pairs, a, b = map(list, zip(*candidates.values()))
    margins, rule = members[a] - members[b], run.config.labelling.rule
    picks = choose(rule, margins, count, torch.Generator().manual_seed(int(chance.integers(1 << 31))))
    return [
        replace(pairs[pick], chosen_by=rule, disagreement=float(disagreement(margins[pick])))
        for pick in picks
    ]
