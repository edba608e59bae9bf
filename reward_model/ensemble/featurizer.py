"""An ensemble's views as one row of features: the backbone's, the plain ones, then those it was given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...data.progress import progress
from ...data.records import Pair, plain_text
from ...runtime.ranks import Ranks
from . import plain
from .features import Block, FeatureCache, Features, Kind, Text, View, read_view
from .qualities import quality_directions
from .sentences import question_of
from .views import Backbone, ModelView, texts_of

PLAIN = "plain features"
TOKEN_SCALARS = ("repeated tokens", "tokens")
PLAIN_WIDTH = len(plain.SCALARS) + plain.RAMPS + plain.BUCKETS
SLICE = 1024  # pairs whose features are held at a time
STEP = 128  # pairs that a rank reads between writes to the cache


@dataclass(frozen=True)
class Featurizer:
    backbone: Backbone
    views: Sequence[View] = ()
    cache: FeatureCache | None = None

    def read_ahead(self, pairs: Sequence[Pair], ranks: Ranks, context: bool) -> None:
        """Fills the cache, with all ranks together. An interrupted pass keeps its work."""
        assert self.cache
        # In this order, pairs that share a prompt are read together.
        ordered = sorted(pairs, key=lambda pair: pair.prompt.cluster)
        step = STEP * ranks.size
        with progress("reading replies", len(pairs), "pairs") as bar:
            for start in range(0, len(pairs), step):
                part = ordered[start : start + step]
                self.cache.fill(self.backbone, texts_of(part, bare=context), ranks)
                for view in self.views:
                    self.cache.fill(view, texts_of(part), ranks)
                bar.update(len(part))

    def features(self, texts: Sequence[Text]) -> Features:
        return self._joined(texts, read_view(self.backbone, texts, self.cache))

    def with_context(self, texts: Sequence[Text]) -> tuple[Features, Tensor]:
        """Also the backbone's states for each prompt with an empty reply."""
        bare = [(prompt, "") for prompt, _ in texts]
        states, context = read_view(self.backbone, [*texts, *bare], self.cache).chunk(2)
        return self._joined(texts, states), context

    def differences(self, pairs: Sequence[Pair], qualities: bool = True) -> Features:
        """Reply a's features minus reply b's. There must be a pair. Only a prior needs the `qualities`."""
        found = None
        for start in range(0, len(pairs), SLICE):
            read = self.features(texts_of(pairs[start : start + SLICE]))
            found = found or Features(torch.empty(len(pairs), read.values.shape[1]), read.blocks)
            a, b = read.values.unflatten(0, (-1, 2)).unbind(1)
            found.values[start : start + SLICE] = a - b
        assert found
        return Features(found.values, self._with_qualities(found.blocks)) if qualities else found

    def _with_qualities(self, blocks: Sequence[Block]) -> tuple[Block, ...]:
        views = iter(self._qualities)
        return tuple(
            replace(block, qualities=next(views)[:, : block.stop - block.start])
            if block.kind == "states"
            else block
            for block in blocks
        )

    @cached_property
    def _qualities(self) -> list[Tensor]:
        views = (view for view in (self.backbone, *self.views) if isinstance(view, ModelView))
        return [quality_directions(view, self.cache) for view in views]

    def _joined(self, texts: Sequence[Text], states: Tensor) -> Features:
        parts: list[Tensor] = []
        blocks: list[Block] = []

        def add(view: str, kind: Kind, values: Tensor, names: tuple[str, ...] = ()) -> None:
            if values.shape[1]:
                start = blocks[-1].stop if blocks else 0
                blocks.append(Block(view, kind, start, start + values.shape[1], names))
                parts.append(values)

        replies = [plain_text(reply) for _, reply in texts]
        scalars = [plain.scalars(question_of(prompt), reply) for (prompt, _), reply in zip(texts, replies)]
        add(self.backbone.name, "states", states)
        add(PLAIN, "scalars", self._token_scalars(texts), TOKEN_SCALARS)
        add(PLAIN, "scalars", torch.tensor(scalars), plain.SCALARS)
        add(PLAIN, "ramps", torch.tensor([plain.length_ramps(reply) for reply in replies]))
        add(PLAIN, "words", _bag_of_words(replies))
        for view in self.views:
            values = read_view(view, texts, self.cache)
            wide = values.shape[1] - len(view.scalars)
            add(view.name, "states", values[:, :wide])
            add(view.name, view.scalar_kind, values[:, wide:], view.scalars)
        return Features(torch.cat(parts, 1), tuple(blocks))

    def _token_scalars(self, texts: Sequence[Text]) -> Tensor:
        """The share of the reply's tokens that repeat an earlier one, and the logarithm of their count."""
        replies = [text.reply for text in self.backbone.encode(texts)]
        lengths = torch.tensor([len(ids) for ids in replies]).clamp(min=1)
        different = torch.tensor([len(set(ids)) for ids in replies]).clamp(min=1)
        return torch.column_stack([1 - different / lengths, lengths.log()])


def _bag_of_words(replies: Sequence[str]) -> Tensor:
    buckets = [plain.word_buckets(reply) for reply in replies]
    rows = [row for row, found in enumerate(buckets) for _ in found]
    bag = torch.zeros(len(replies), plain.BUCKETS)
    bag[rows, [bucket for found in buckets for bucket in found]] = 1
    return bag
