"""What the ensemble sees of a reply: several views side by side, each read once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ...data.records import Content, Prompt
from ...data.store.features import missing_vectors, read_vectors, write_vectors
from ...runtime.ranks import Ranks
from ..base import once_each

Text = tuple[Prompt, Content]
Kind = Literal["states", "ramps", "scalars", "scores", "words"]
"""Decides a block's prior: see `prior.py`."""


@dataclass(frozen=True)
class Block:
    """Neighbouring features of one view and one kind."""

    view: str
    kind: Kind
    start: int
    stop: int
    names: tuple[str, ...] = ()  # of scalars
    qualities: Tensor | None = field(default=None, compare=False, repr=False)  # see `quality_directions`

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Features:
    values: Tensor  # [texts or pairs, features]
    blocks: tuple[Block, ...]


class View(ABC):
    """A model's way of turning a reply into numbers: its states, and then its `scalars`."""

    name: str
    fingerprint: str
    scalars: tuple[str, ...] = ()
    scalar_kind: Kind = "scalars"

    @abstractmethod
    def keys(self, texts: Sequence[Text]) -> list[str]:
        """Equal where `read` gives equal rows."""

    @abstractmethod
    def read(self, texts: Sequence[Text]) -> Tensor:
        """[texts, width], in fp32 on the CPU."""


@dataclass(frozen=True)
class FeatureCache:
    path: Path

    def read(self, view: View, texts: Sequence[Text]) -> Tensor:
        keys = view.keys(texts)
        known = read_vectors(self.path, set(keys))
        if missing := {key: text for key, text in zip(keys, texts) if key not in known}:
            fresh = dict(zip(missing, _as_bytes(view, list(missing.values()))))
            write_vectors(self.path, fresh)
            known |= fresh
        return torch.from_numpy(np.stack([np.frombuffer(known[key], dtype=np.float32) for key in keys]))

    def fill(self, view: View, texts: Sequence[Text], ranks: Ranks) -> None:
        """All ranks together read the texts that it lacks."""
        by_key = dict(zip(view.keys(texts), texts))
        missing = ranks.on_main(lambda: missing_vectors(self.path, by_key))
        if missing:
            fresh = ranks.map(lambda keys: _as_bytes(view, [by_key[key] for key in keys]), missing)
            ranks.on_main(lambda: write_vectors(self.path, dict(zip(missing, fresh))))


def _as_bytes(view: View, texts: Sequence[Text]) -> list[bytes]:
    return [row.numpy().tobytes() for row in view.read(texts)]


def read_view(view: View, texts: Sequence[Text], cache: FeatureCache | None) -> Tensor:
    return cache.read(view, texts) if cache else once_each(view.read, texts, view.keys(texts))
