"""Attention over packed sequences, plugged into transformers' own models.

Every other layer sees one row of tokens without padding. Here alone are the tokens gathered back into
sequences, in blocks of like sizes, so that the cost follows each sequence's length and not the row's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedConfig

from ..data.packing import Packed

PACKED = "prefloop"
LONG = 1024  # keys, beyond which a block keeps neither its mask nor its scores, so that memory stays linear
MOST_SUMMED = 4  # queries for a key head, up to which weighted sums are quicker than products
# Not cuDNN's, which plans anew for every shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Decoders in which tokens meet only in attention. The tests hold each against its plain forward pass.
PACKABLE = (
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"),
    *("gemma", "gemma2", "gemma3_text", "granite", "olmo2", "smollm3"),
)


def can_pack(config: PreTrainedConfig) -> bool:
    """Not a model with its own code (`auto_map`), which may do anything."""
    unusual = (getattr(config, name, None) for name in ("use_bidirectional_attention", "auto_map"))
    return config.model_type in PACKABLE and not any(unusual)


def sums_to_decode(key: Tensor, heads: int) -> bool:
    """Whether to cache such keys, [tokens, key heads, size], with their tokens last in memory.

    A CPU's bf16 product rearranges the whole cache on every call. Weighted sums read it where it lies.
    """
    return key.device.type == "cpu" and key.dtype == torch.bfloat16 and heads <= MOST_SUMMED * key.shape[1]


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
    """Rows of queries and keys that attend together. A query sees the keys up to its own position."""

    positions: Tensor  # [rows, queries]
    keeps_masks: bool = True
    sums: bool = False  # see `sums_to_decode`
    _biases: dict[tuple[int | None, int, int], Tensor] = field(default_factory=dict)
    _bags: dict[tuple[int, ...], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query and the result: [rows × queries, heads, size]. key, value: [rows, key heads, keys, size]."""
        rows, key_heads, _, size = key.shape
        group, scale = query.shape[1] // key_heads, layer.scale or size**-0.5
        # Heads that share a key head become more queries for it, so keys are never repeated.
        folded = query.view(rows, -1, key_heads, group, size).transpose(1, 2).flatten(2, 3)
        if layer.softcap is not None:
            scores = torch.tanh((folded @ key.mT).float() * (scale / layer.softcap)) * layer.softcap
            result = (scores + self._bias(layer.window, key, 1, group)).softmax(-1).to(value.dtype) @ value
        elif self.sums:
            bias = self._bias(layer.window, key, key_heads, group)
            scores = torch.add(bias, self._summed(folded, key.mT), alpha=scale)
            result = self._summed(scores.softmax(-1), value)
        elif key.device.type == "cpu" and key.dtype == torch.bfloat16:
            # Plain products are three times as quick here as the fused kernel.
            bias = self._bias(layer.window, key, key_heads, group).flatten(0, 1)
            scores = torch.baddbmm(bias, folded.flatten(0, 1), key.flatten(0, 1).mT, alpha=scale)
            result = torch.bmm(scores.softmax(-1), value.flatten(0, 1)).unflatten(0, (rows, key_heads))
        else:
            with sdpa_kernel(KERNELS):
                bias = self._bias(layer.window, key, 1, group)
                result = F.scaled_dot_product_attention(folded, key, value, bias, scale=scale)
        return result.unflatten(2, (-1, group)).transpose(1, 2).reshape(*query.shape[:2], -1)

    def _summed(self, weights: Tensor, table: Tensor) -> Tensor:
        """weights @ table, each row of it as a weighted sum of the table's rows."""
        rows, heads, queries, terms = shape = tuple(weights.shape)
        if shape not in self._bags:
            places = torch.arange(rows * heads * terms, dtype=torch.int32).view(-1, 1, terms)
            starts = torch.arange(0, weights.numel(), terms, dtype=torch.int32)
            self._bags[shape] = places.expand(-1, queries, -1).flatten(), starts
        places, starts = self._bags[shape]
        sums = F.embedding_bag(
            places, table.flatten(0, 2), starts, mode="sum", per_sample_weights=weights.flatten()
        )
        return sums.view(rows, heads, queries, -1)

    def _bias(self, window: int | None, key: Tensor, heads: int, group: int) -> Tensor:
        """[rows, heads, queries × group, keys]"""
        if (bias := self._biases.get((window, heads, group))) is None:
            own, keys = self.positions[:, :, None], torch.arange(key.shape[2], device=key.device)
            hidden = keys > own if window is None else (keys > own) | (keys <= own - window)
            bias = torch.zeros_like(hidden, dtype=key.dtype).masked_fill_(hidden, -torch.inf)
            bias = bias[:, None, :, None].expand(-1, heads, -1, group, -1).flatten(2, 3).contiguous()
            if self.keeps_masks:
                self._biases[window, heads, group] = bias
        return bias


@dataclass(frozen=True)
class _Run:
    """Tokens `start` to `end` of one sequence. They attend to all of it up to `end`."""

    sequence: int
    start: int
    end: int


def _runs(packed: Packed, longest: int) -> list[_Run]:
    """Long sequences go in several runs, which skips most of the masked half of their scores."""
    runs = []
    for sequence, (slots, shared) in enumerate(zip(packed.slots, packed.shared)):
        pieces = -(-(len(slots) - shared) // longest)
        edges = np.linspace(shared, len(slots), pieces + 1).astype(int)
        runs += [_Run(sequence, start, end) for start, end in pairwise(edges)]
    return sorted(runs, key=lambda run: (run.end, run.end - run.start))


def _group(runs: list[_Run], slack: int, most: int) -> list[list[_Run]]:
    """Starts a new block where padding would waste more scores than another call costs (`slack`).

    A block of several runs has at most `most` scores a head.
    """
    groups: list[list[_Run]] = []
    needed = longest = 0
    for run in runs:
        queries = run.end - run.start
        needed, longest = needed + queries * run.end, max(longest, queries)
        if not groups or (len(groups[-1]) + 1) * longest * run.end > min(1.2 * needed + slack, most):
            groups.append([])
            needed, longest = queries * run.end, queries
        groups[-1].append(run)
    return groups


def _rounded(keys: int) -> int:
    """Kernels want whole vectors, and each new shape costs them time and memory."""
    return keys + -keys % (16 if keys <= LONG else LONG // 4)


class PackedLayout:
    def __init__(self, packed: Packed, device: torch.device, record: Recorder | None = None) -> None:
        self.record = record
        self.blocks: list[tuple[Block, Tensor]] = []  # each with the slots of its keys, [rows, keys]
        # A CPU does best on scores that stay in its cache, and an accelerator on few calls.
        longest, slack, most = (128, 2048, 1 << 17) if device.type == "cpu" else (512, 1 << 20, 1 << 23)
        # The largest block comes first, so that the others fit into the memory that it frees.
        groups, queries, places = _group(_runs(packed, longest), slack, most)[::-1], [], []
        for runs in groups:
            starts, ends = np.array([(run.start, run.end) for run in runs]).T
            # Padding repeats a run's last token, and such queries are dropped.
            places.append(np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1))
            queries += [packed.slots[run.sequence][row] for run, row in zip(runs, places[-1])]
        all_queries = np.concatenate(queries)
        restore = np.unique(all_queries, return_index=True)[1]
        # A run's keys are a stretch of this table. Those past its end lie in the future, whichever they are.
        table = np.concatenate([*packed.slots, np.zeros(max(map(len, packed.slots)) + LONG, np.int64)])
        offsets = np.cumsum([0, *map(len, packed.slots)])
        firsts = [offsets[[run.sequence for run in runs]] for runs in groups]
        self.queries, self.restore, table, *tensors = _upload(
            [all_queries, restore, table, *places, *firsts], device
        )
        for runs, positions, first in zip(groups, tensors, tensors[len(groups) :]):
            stretches = table.unfold(0, _rounded(runs[-1].end), 1)
            slots = stretches[offsets[runs[0].sequence], None] if len(runs) == 1 else stretches[first]
            self.blocks.append((Block(positions, keeps_masks=slots.shape[1] <= LONG), slots))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.record:
            self.record(layer, key, value)
        key, value = key.contiguous(), value.contiguous()
        queries = query.index_select(0, self.queries).split(
            [block.positions.numel() for block, _ in self.blocks]
        )
        results = []
        for (block, slots), its_queries in zip(self.blocks, queries):
            inputs = (block, slots, layer, its_queries, key, value)
            recomputes = torch.is_grad_enabled() and not block.keeps_masks
            results.append(
                checkpoint(_gather_and_attend, *inputs, use_reentrant=False, preserve_rng_state=False)
                if recomputes
                else _gather_and_attend(*inputs)
            )
        return torch.cat(results).index_select(0, self.restore)


def _gather_and_attend(
    block: Block, slots: Tensor, layer: Layer, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    key, value = (
        states.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
        for states in (key, value)
    )
    return block.attend(layer, query, key, value)


def _upload(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """In one transfer."""
    joined = torch.as_tensor(np.concatenate([array.ravel() for array in arrays]), device=device)
    return [
        part.view(array.shape) for part, array in zip(joined.split([array.size for array in arrays]), arrays)
    ]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """What transformers calls, with states of [1, heads, tokens, size]."""
    index: Any = module.layer_idx
    layer = Layer(index, kwargs.get("scaling"), kwargs.get("sliding_window"), kwargs.get("softcap"))
    states = [part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value)]
    return layout.attend(layer, *states)[None], None


AttentionInterface.register(PACKED, _attention)
