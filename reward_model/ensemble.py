"""The reward ensemble: many heads on one backbone, fitted to votes and stored as safetensors and JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..data.errors import UserError
from ..data.files import read_versioned, write_json
from ..data.records import Content, Prompt, Vote
from ..data.settings import ChatSettings
from ..data.tokens import Encoded
from ..runtime.compute import Compute
from ..runtime.hub import locate
from .base import RewardModel
from .features import Backbone
from .fitting import Comparisons, Heads
from .settings import RewardSettings

FORMAT = 1
MANIFEST, WEIGHTS = "ensemble.json", "heads.safetensors"


@dataclass
class RewardEnsemble(RewardModel):
    backbone: Backbone
    heads: Heads

    def members(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        texts = self.backbone.encode([*prompts, *prompts], [*replies, *[""] * len(prompts)])
        return self.heads(*self.backbone.features(texts, "scoring").chunk(2))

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
        files = locate(name)
        if files.revision not in (None, fingerprint):
            files = locate(name, revision=fingerprint)
        if files.fingerprint != fingerprint:
            raise UserError(f"{name} has changed since {folder} was fitted on it; run the reward stage again")
        settings, chat = RewardSettings(**manifest["settings"]), ChatSettings(**manifest["chat"])
        backbone = Backbone(files, settings, chat, compute or Compute.detect())
        return cls(backbone, Heads(**load_file(Path(folder) / WEIGHTS)))


def encode_votes(backbone: Backbone, votes: Sequence[Vote]) -> list[Encoded]:
    """Every vote's reply a, then every reply b, then every prompt with an empty reply."""
    pairs = [vote.pair for vote in votes]
    replies = [pair.response_a for pair in pairs] + [pair.response_b for pair in pairs] + [""] * len(pairs)
    return backbone.encode([pair.prompt for pair in pairs] * 3, replies)


def comparisons(votes: Sequence[Vote], features: Tensor) -> Comparisons:
    """`features` are those of `encode_votes`."""
    numbers: dict[str, int] = {}
    cluster = [numbers.setdefault(vote.pair.prompt.cluster, len(numbers)) for vote in votes]
    a, b, context = features.chunk(3)
    target, weight = torch.tensor([(vote.target, vote.strength) for vote in votes]).T
    return Comparisons(a, b, context, target, weight, torch.tensor(cluster))
