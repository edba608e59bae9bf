"""The work of the models: drawing replies, scoring them under every candidate, and the cheap cumulants."""

import gc
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from transformers import PreTrainedModel

from ...data.progress import progress
from ...data.records import Prompt, digest
from ...reward_model.base import RewardModel, RewardSource, disagreement
from ...reward_model.ensemble.plain import SCALARS, scalars
from ...runtime.compute import Compute
from ...runtime.policy import load_policy, reply_log_probs
from ...runtime.ranks import Ranks
from ...runtime.sampler import Sample, Seed, sample
from .candidates import Candidate
from .ledger import Batch, Replies
from .steering import take_turns
from .study import prompt_slots


class CandidateSampler:
    """The candidates' models, of which only one is in memory at a time."""

    def __init__(self, candidates: Sequence[Candidate], compute: Compute, ranks: Ranks) -> None:
        self.candidates = candidates
        self._compute = compute
        self._ranks = ranks
        self._loaded: dict[str, PreTrainedModel] = {}

    def mixture(
        self, prompts: Sequence[Prompt], asked: list[int], size: int, opposed: bool, seed: Seed
    ) -> Batch:
        """`size` replies, by the candidates in turn. `asked` places each slot in `prompts`."""
        places = [asked[slot] for slot in prompt_slots(size)]
        count = len(self.candidates)
        authors = take_turns(count, size, np.random.default_rng(seed)).tolist()
        opponents = self.replies(0, prompts, asked, (*seed, 0)) if opposed else None
        replies, log_probs = self.shared(prompts, places, authors, seed)
        return Batch(replies=replies, opponents=opponents, shares=[1 / count] * count, log_probs=log_probs)

    def shared(
        self, prompts: Sequence[Prompt], places: list[int], authors: list[int], seed: Seed
    ) -> tuple[Replies, list[list[float | None]]]:
        """Each author's reply to the prompt at its place, and its log-probability under every candidate."""
        candidates = self.candidates
        drawn: dict[int, Sample] = {}
        log_probs: list[list[float | None]] = [[None] * len(candidates) for _ in places]
        with progress("evaluate: sampling and scoring", 2 * len(candidates), "passes") as bar:
            for k in range(len(candidates)):
                rows = [row for row, author in enumerate(authors) if author == k]
                own = self._sample(k, [prompts[places[row]] for row in rows], (*seed, 1 + k))
                for row, reply in zip(rows, own):
                    drawn[row] = reply
                    log_probs[row][k] = float(reply.log_probs.sum())
                bar.update()
            for k in reversed(range(len(candidates))):  # begins and ends with the model that is needed next
                kin = [other != k and c.family == candidates[k].family for other, c in enumerate(candidates)]
                rows = [row for row, author in enumerate(authors) if kin[author]]
                scored = self._score(k, [(prompts[places[row]], drawn[row]) for row in rows])
                for row, value in zip(rows, scored):
                    log_probs[row][k] = value
                bar.update()
        samples = [drawn[row] for row in range(len(places))]
        candidates[0].codec.say_if_cut_short(samples)
        return self._written(authors, prompts, places, samples), log_probs

    def replies(self, k: int, prompts: Sequence[Prompt], places: list[int], seed: Seed) -> Replies:
        samples = self._sample(k, [prompts[place] for place in places], seed)
        return self._written([k] * len(places), prompts, places, samples)

    def release(self) -> None:
        self._loaded.clear()

    def _sample(self, k: int, prompts: list[Prompt], seed: Seed) -> list[Sample]:
        codec = self.candidates[k].codec
        encoded = codec.encode(prompts)
        return self._ranks.map(
            lambda part: sample(self._model(k), part, codec.sampling, self._compute, title="sampling"),
            [(ids, (*seed, 1 + row)) for row, ids in enumerate(encoded)],
        )

    def _score(self, k: int, replies: list[tuple[Prompt, Sample]]) -> list[float]:
        """Behind the candidate's own view of the prompt, which may have another system prompt."""
        codec = self.candidates[k].codec
        encoded = codec.encode([prompt for prompt, _ in replies])
        return self._ranks.map(
            lambda part: reply_log_probs(self._model(k), part, codec.settings.temperature, self._compute),
            [replace(reply, prompt=ids) for (_, reply), ids in zip(replies, encoded)],
        )

    def _model(self, k: int) -> PreTrainedModel:
        candidate = self.candidates[k]
        if candidate.weights_key not in self._loaded:
            self.release()
            gc.collect(1)  # a merged adapter leaves cycles behind
            self._loaded[candidate.weights_key] = load_policy(candidate.files, self._compute, candidate.base)
        return self._loaded[candidate.weights_key]

    def _written(
        self, authors: list[int], prompts: Sequence[Prompt], places: list[int], samples: list[Sample]
    ) -> Replies:
        texts = [
            self.candidates[k].codec.tokens.text(prompts[place], drawn.reply)
            for k, place, drawn in zip(authors, places, samples)
        ]
        signals = {
            "length": [float(len(drawn.reply)) for drawn in samples],
            "finished": [float(drawn.finished) for drawn in samples],
        }
        return Replies(prompts=places, texts=texts, signals=signals)


class ProxyScorers:
    """The cheap cumulants that read a reply's text: the reward model and `evaluate.cumulants`."""

    def __init__(self, sources: Mapping[str, RewardSource], ranks: Ranks) -> None:
        self._ranks = ranks
        self.sources = sources
        self.key = digest({name: source.fingerprint for name, source in sources.items()})

    @cached_property
    def _models(self) -> dict[str, RewardModel]:
        return {name: source.load() for name, source in self.sources.items()}

    def measure(self, prompts: Sequence[Prompt], replies: Replies) -> None:
        """Fills in the signals, unless these same scorers already have."""
        if replies.measured_by != self.key:
            asked = [prompts[place] for place in replies.prompts]
            readings = self._ranks.map(self._read, list(zip(asked, replies.texts)))
            kept = {name: replies.signals[name] for name in ("length", "finished")}
            replies.signals = {name: [reading[name] for reading in readings] for name in readings[0]} | kept
            replies.measured_by = self.key

    def _read(self, replies: Sequence[tuple[Prompt, str]]) -> list[dict[str, float]]:
        prompts = [prompt for prompt, _ in replies]
        texts = [text for _, text in replies]
        columns: dict[str, list[float]] = {}
        for name, model in self._models.items():
            members = model.training_reward(prompts, texts)
            columns[name] = members.mean(1).tolist()
            if name == "reward" and members.shape[1] > 1:
                columns["disagreement"] = disagreement(members).tolist()
        columns["repeated_runs"] = [repeated_share(text) for text in texts]
        return [{name: column[row] for name, column in columns.items()} for row in range(len(replies))]


def repeated_share(reply: str) -> float:
    """Of its words, those in a run of four that it has had before."""
    return 1 - math.exp(-scalars("", reply)[SCALARS.index("padding")])
