"""Grouping token sequences into batches, and laying a batch out so that shared beginnings appear once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne

import numpy as np

Ids = list[int]


@dataclass(frozen=True)
class Span:
    """A sequence, and the position from which its hidden states are wanted."""

    ids: Ids
    start: int

    def __len__(self) -> int:
        return len(self.ids) - self.start


@dataclass(frozen=True)
class Packed:
    """Sequences as one row of tokens: a prefix tree, flattened."""

    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens], each token's place in its own sequence
    slots: list[np.ndarray]  # for each sequence, where its tokens lie in the row
    shared: list[int]  # for each sequence, how many of its first tokens another sequence put there


def common_prefix(a: Sequence, b: Sequence) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


def pack(sequences: Sequence[Ids]) -> Packed:
    """In sorted order, a sequence shares the most with the one just before it."""
    ids: Ids = []
    positions: Ids = []
    slots = [np.empty(0, dtype=np.int64)] * len(sequences)
    shared = [0] * len(sequences)
    previous, previous_slots = [], np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        known = shared[index] = common_prefix(previous, sequence)
        fresh = np.arange(len(ids), len(ids) + len(sequence) - known)
        slots[index] = np.concatenate([previous_slots[:known], fresh])
        ids += sequence[known:]
        positions += range(known, len(sequence))
        previous, previous_slots = sequence, slots[index]
    return Packed(np.array(ids), np.array(positions), slots, shared)


def packed_batches(sequences: Sequence[Ids], budget: int) -> list[list[int]]:
    """Indices of batches that pack into at most `budget` tokens. A longer sequence goes alone.

    The largest is as small as their number allows, since it decides the memory.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [common_prefix(*pair) for pair in pairwise([[], *(sequences[index] for index in order)])]

    def filled(most: int) -> list[list[int]]:
        batches: list[list[int]] = []
        used = 0
        for index, known in zip(order, shared):
            used += len(sequences[index]) - known
            if not batches or used > most:
                batches.append([])
                used = len(sequences[index])
            batches[-1].append(index)
        return batches

    fewest = len(filled(budget))
    return filled(bisect_left(range(budget), True, key=lambda most: len(filled(most)) <= fewest))


def padded_batches(lengths: Sequence[int], budget: int, most_rows: int | None = None) -> list[list[int]]:
    """Indices of batches of like lengths that hold at most `budget` tokens once padded."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or len(batches[-1]) == most_rows or (len(batches[-1]) + 1) * lengths[index] > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def shuffled_steps(count: int, epochs: float, size: int, seed: int) -> list[list[int]]:
    """The examples of each optimiser step: shuffled passes, the last of them partial if `epochs` says so."""
    shuffle = np.random.default_rng(seed)
    passes = [shuffle.permutation(count) for _ in range(math.ceil(epochs))]
    order = np.concatenate(passes)[: max(1, round(epochs * count))].tolist()
    return [order[start : start + size] for start in range(0, len(order), size)]
