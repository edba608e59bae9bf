"""Attention over packed sequences, plugged into transformers' own models.

Every other layer sees one row of tokens without padding. Here alone are the tokens gathered back into
sequences, in blocks of like sizes, so that the cost follows each sequence's length and not the row's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ..data.packing import Packed

PACKED = "prefloop"
# Decoders in which tokens meet only in attention. The tests hold each against its plain forward pass.
PACKABLE = (
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"),
    *("gemma", "gemma2", "gemma3_text", "granite", "olmo2", "smollm3"),
)


def can_pack(config: PreTrainedConfig) -> bool:
    return config.model_type in PACKABLE and not getattr(config, "use_bidirectional_attention", False)


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scale: float | None
    window: int | None
    softcap: float | None


Recorder = Callable[[Layer, Tensor, Tensor], None]
"""Is shown each layer's keys and values."""


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each of them, and the result, is [tokens, heads, size]."""
        ...


@dataclass
class Block:
    """Rows of queries and keys that attend together."""

    distance: Tensor  # [rows, queries, keys], how far each key lies behind each query; hidden if negative
    _biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query and the result: [rows × queries, heads, size]. key, value: [rows, key heads, keys, size]."""
        rows, key_heads, _, size = key.shape
        group = query.shape[1] // key_heads
        # Heads that share a key head become more queries for it, so keys are never repeated.
        folded = query.view(rows, -1, key_heads, group, size).transpose(1, 2).flatten(2, 3)
        bias = self._bias(layer.window, group, value.dtype)
        if layer.softcap is None:
            result = F.scaled_dot_product_attention(folded, key, value, bias, scale=layer.scale)
        else:
            scores = (folded @ key.mT).float() * (layer.scale or size**-0.5)
            scores = torch.tanh(scores / layer.softcap) * layer.softcap + bias
            result = scores.softmax(-1).to(value.dtype) @ value
        return result.unflatten(2, (-1, group)).transpose(1, 2).reshape(query.shape)

    def _bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        if (window, group) not in self._biases:
            hidden = self.distance < 0 if window is None else (self.distance < 0) | (self.distance >= window)
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[window, group] = bias.repeat_interleave(group, dim=1)[:, None]
        return self._biases[window, group]


@dataclass(frozen=True)
class _Run:
    """Tokens `start` to `end` of one sequence. They attend to all of it up to `end`."""

    slots: np.ndarray
    start: int
    end: int


def _runs(packed: Packed) -> list[_Run]:
    """Long sequences go in up to four runs, which skips most of the masked half of their scores."""
    runs = []
    for slots, shared in zip(packed.slots, packed.shared):
        pieces = min(4, (len(slots) - shared + 127) // 128)
        edges = np.linspace(shared, len(slots), pieces + 1).astype(int)
        runs += [_Run(slots, start, end) for start, end in zip(edges, edges[1:])]  # noqa: RUF007
    return sorted(runs, key=lambda run: (run.end, run.end - run.start))


def _group(runs: list[_Run], slack: int) -> list[list[_Run]]:
    """Starts a new block where padding would waste more scores than another call costs (`slack`)."""
    groups: list[list[_Run]] = []
    needed = longest = 0
    for run in runs:
        queries = run.end - run.start
        needed, longest = needed + queries * run.end, max(longest, queries)
        if not groups or (len(groups[-1]) + 1) * longest * run.end > 1.2 * needed + slack:
            groups.append([])
            needed, longest = queries * run.end, queries
        groups[-1].append(run)
    return groups


class PackedLayout:
    def __init__(self, packed: Packed, device: torch.device, record: Recorder | None = None) -> None:
        self.record = record
        self.blocks: list[Block] = []
        queries, keys = [], []
        for runs in _group(_runs(packed), slack=2048 if device.type == "cpu" else 1 << 20):
            starts, ends = np.array([(run.start, run.end) for run in runs]).T
            # Padding repeats a run's last token: such queries are dropped, and such keys lie in the future.
            positions = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
            behind = np.arange(ends.max())
            queries += [run.slots[row] for run, row in zip(runs, positions)]
            keys += [run.slots[np.minimum(behind, run.end - 1)] for run in runs]
            distance = torch.as_tensor(positions[:, :, None] - behind, dtype=torch.int32, device=device)
            self.blocks.append(Block(distance))
        all_queries = np.concatenate(queries)
        self.queries = torch.as_tensor(all_queries, device=device)
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)
        self.restore = torch.as_tensor(np.unique(all_queries, return_index=True)[1], device=device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.record:
            self.record(layer, key, value)
        shapes = [block.distance.shape for block in self.blocks]
        queries = query.index_select(0, self.queries).split([rows * length for rows, length, _ in shapes])

        def by_block(states: Tensor) -> list[Tensor]:
            parts = states.index_select(0, self.keys).split([rows * length for rows, _, length in shapes])
            return [part.unflatten(0, (shape[0], -1)).transpose(1, 2) for part, shape in zip(parts, shapes)]

        parts = zip(self.blocks, queries, by_block(key), by_block(value))
        results = [block.attend(layer, *states) for block, *states in parts]
        return torch.cat(results).index_select(0, self.restore)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """What transformers calls, with states of [1, heads, tokens, size]."""
    index: Any = module.layer_idx
    layer = Layer(index, kwargs.get("scaling"), kwargs.get("sliding_window"), kwargs.get("softcap"))
    states = [part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value)]
    return layout.attend(layer, *states)[None], None


AttentionInterface.register(PACKED, _attention)
