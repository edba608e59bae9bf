"""The reward ensemble: many heads on one backbone, fitted to votes and stored as safetensors and JSON."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..data.errors import UserError
from ..data.files import content_hash, read_versioned, write_json
from ..data.records import Content, Pair, Prompt, Vote, digest
from ..data.settings import ChatSettings
from ..data.tokens import Encoded
from ..runtime.compute import Compute
from ..runtime.hub import locate
from ..runtime.ranks import Ranks
from .base import RewardModel, once_each
from .features import Backbone, cached_features, text_key
from .fitting import Comparisons, Heads
from .settings import RewardSettings

FORMAT = 1
MANIFEST, WEIGHTS = "ensemble.json", "heads.safetensors"
SLICE = 8192  # pairs whose features are read at a time


@dataclass
class RewardEnsemble(RewardModel):
    backbone: Backbone
    heads: Heads

    def members(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        return self._rewards(self.heads, prompts, replies)

    def paid(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        heads = self.heads if self.backbone.settings.pay_for_length else self.heads.without_length
        return self._rewards(heads, prompts, replies)

    def _rewards(
        self, heads: Callable[[Tensor, Tensor], Tensor], prompts: Sequence[Prompt], replies: Sequence[Content]
    ) -> Tensor:
        def work(rows: list[tuple[Encoded, Encoded]]) -> Tensor:
            texts = [text for column in zip(*rows) for text in column]
            return heads(*self.backbone.features(texts, "scoring").chunk(2))

        texts, bare = (
            self.backbone.encode(prompts, replies),
            self.backbone.encode(prompts, [""] * len(prompts)),
        )
        return once_each(work, list(zip(texts, bare)), [text_key(text) for text in texts])

    def truncated(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> list[bool]:
        return [text.cut for text in self.backbone.encode(prompts, replies)]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: part.contiguous() for name, part in vars(self.heads).items()}, folder / WEIGHTS)
        files = self.backbone.files
        manifest = {
            "format": FORMAT,
            "backbone": {"name": files.name, "fingerprint": files.fingerprint},
            "settings": self.backbone.settings.model_dump(),
            "chat": self.backbone.tokens.chat.model_dump(),
        }
        write_json(folder / MANIFEST, manifest)

    @classmethod
    def load(cls, folder: str | Path, compute: Compute | None = None) -> "RewardEnsemble":
        manifest = read_versioned(Path(folder) / MANIFEST, FORMAT)
        name, fingerprint = manifest["backbone"]["name"], manifest["backbone"]["fingerprint"]
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise UserError(
                f"{folder} was fitted on {name}, which is gone; run the reward stage on its new path"
            )
        files = locate(name)
        if files.revision not in (None, fingerprint):
            files = locate(name, revision=fingerprint)
        if files.fingerprint != fingerprint:
            raise UserError(f"{name} has changed since {folder} was fitted on it; run the reward stage again")
        settings, chat = RewardSettings(**manifest["settings"]), ChatSettings(**manifest["chat"])
        backbone = Backbone(files, settings, chat, compute or Compute.detect())
        return cls(backbone, Heads(**load_file(Path(folder) / WEIGHTS)))


def ensemble_fingerprint(folder: Path) -> str:
    """Where the backbone lies is no part of it."""
    manifest = read_versioned(folder / MANIFEST, FORMAT)
    reading = manifest["backbone"]["fingerprint"], manifest["settings"] | {"backbone": None}, manifest["chat"]
    return digest(reading, content_hash([folder / WEIGHTS]))


def encode_votes(backbone: Backbone, votes: Sequence[Vote]) -> list[Encoded]:
    """Every vote's reply a, then every reply b, then every prompt with an empty reply."""
    pairs = [vote.pair for vote in votes]
    return _encode_pairs(backbone, pairs) + backbone.encode(
        [pair.prompt for pair in pairs], [""] * len(pairs)
    )


def comparisons(votes: Sequence[Vote], features: Tensor) -> Comparisons:
    """`features` are those of `encode_votes`."""
    a, b, context = features.chunk(3)
    return Comparisons(
        a,
        b,
        context,
        target=torch.tensor([vote.target for vote in votes]),
        weight=torch.tensor([float(vote.strength) for vote in votes]),
        cluster=_numbered(vote.pair.prompt.cluster for vote in votes),
        annotator=_numbered(vote.annotator for vote in votes),
        chosen=torch.tensor([vote.pair.chosen_by not in ("file", "random") for vote in votes]),
    )


def differences(backbone: Backbone, pairs: Sequence[Pair], cache: Path, ranks: Ranks) -> Tensor:
    """Reply a's features minus reply b's: [pairs, features]."""
    parts = []
    for start in range(0, len(pairs), SLICE):
        part = pairs[start : start + SLICE]
        a, b = cached_features(backbone, _encode_pairs(backbone, part), cache, ranks).chunk(2)
        parts.append(a - b)
    return torch.cat(parts)


def _encode_pairs(backbone: Backbone, pairs: Sequence[Pair]) -> list[Encoded]:
    replies = [pair.response_a for pair in pairs] + [pair.response_b for pair in pairs]
    return backbone.encode([pair.prompt for pair in pairs] * 2, replies)


def _numbered(names: Iterable[str | None]) -> Tensor:
    numbers: dict[str | None, int] = {}
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names])
