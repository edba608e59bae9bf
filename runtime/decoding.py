"""Running a model one token at a time over a key-value cache, from which finished rows are dropped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.packing import Ids, Span, pack
from .attention import Block, Layer, can_pack, sums_to_decode
from .compute import Compute
from .forward import batches, hidden_states, over_batches, padded, run_packed
from .kernels import Replayed, is_on, packed_layout
from .layers import FusedLayer, fuse_layers
from .linear import as_linear, fixed_projection

COLUMNS = 16  # the cache's width is a multiple of it
# These keep no cache, or one that goes wrong once rows are padded or dropped.
UNCACHED = (
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp", "pegasus"),
    *("plbart", "trocr", "falcon_mamba", "mamba", "recurrent_gemma", "rwkv", "xlstm", "git", "minimax"),
    *("moshi", "openai-gpt"),
)


@dataclass(frozen=True)
class Pace:
    """How closely the shapes of decoding follow the work that is left.

    A CPU pays for every idle row and column. An accelerator pays for every new shape, and for every look at
    which rows have finished (a host sync).
    """

    eager: bool

    @classmethod
    def on(cls, device: torch.device) -> "Pace":
        return cls(eager=device.type == "cpu")

    @property
    def tokens_between_syncs(self) -> int:
        return 1 if self.eager else 16

    def rows(self, going: int) -> int:
        """How many rows to go on with, of which the surplus have finished."""
        if self.eager:
            return going if going <= 8 else going + -going % 2
        return max(8, 1 << (going - 1).bit_length())

    def columns(self, needed: int, final: int) -> int:
        columns = needed if self.eager else final
        return columns + -columns % COLUMNS


class Decoder(Protocol):
    hidden: Tensor  # [rows, hidden], the state from which each row's next token is drawn

    def keep(self, rows: np.ndarray) -> None:
        """Goes on with these rows only, in this order."""

    def feed(self, tokens: Tensor) -> None:
        """Appends one token to each row."""


def start_decoding(
    model: PreTrainedModel, prompts: Sequence[Ids], new_tokens: int, compute: Compute
) -> Decoder:
    if can_pack(model.config):
        return _OwnCache(model, prompts, new_tokens, compute)
    kind = _NoCache if model.config.get_text_config().model_type in UNCACHED else _ModelCache
    return kind(model, prompts, compute)


class _OwnCache:
    """Each token's key and value lie in the column of its position. A step reads nothing from the host."""

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Ids], new_tokens: int, compute: Compute
    ) -> None:
        self.model, self.compute, self.pace = model, compute, Pace.on(compute.device)
        self.lengths = np.array([len(ids) for ids in prompts])
        self.positions = compute.tensor(self.lengths.copy())
        self.final = int(self.lengths.max()) + new_tokens - 1
        self.columns = self.pace.columns(int(self.lengths.max()), self.final)
        self.cache: dict[int, list[Tensor]] = {}  # keys and values by layer: [rows, key heads, columns, size]
        self.sums = False
        self.graph = Replayed() if _is_captured(model, compute) else None
        order = batches(model, prompts, compute)
        states = torch.cat([self._read([prompts[row] for row in batch], batch) for batch in order])
        self.hidden = states[compute.tensor(np.argsort(np.concatenate(order)))]

    def _read(self, prompts: list[Ids], rows: list[int]) -> Tensor:
        """Computes each distinct prompt once, and copies its keys and values to every row that has it."""
        packed, compute = pack(prompts), self.compute
        slots = compute.tensor(np.concatenate(packed.slots))
        to_rows = compute.tensor(np.repeat(rows, [len(ids) for ids in prompts]))
        ids, positions = compute.tensor(packed.ids), compute.tensor(packed.positions)
        to_columns = positions[slots]

        def record(layer: Layer, *states: Tensor) -> None:
            if layer.index not in self.cache:
                self.sums = sums_to_decode(states[0], self.model.config.num_attention_heads)
                count, width = len(self.lengths), self.pace.columns(self.final, self.final)
                rooms = [part.new_empty(count, part.shape[1], width, part.shape[2]) for part in states]
                self.cache[layer.index] = self._widened(*(room[:, :, :0] for room in rooms))
            for cached, part in zip(self.cache[layer.index], states):
                cached[to_rows, :, to_columns] = part.index_select(0, slots)

        output = run_packed(self.model, ids, positions, packed_layout(packed, compute, record))
        return output.last_hidden_state[0, compute.tensor([int(row[-1]) for row in packed.slots])]

    def _widened(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        more = self.columns - keys.shape[2]
        keys = _pad_in_place(keys.mT, (0, more)).mT if self.sums else _pad_in_place(keys, (0, 0, 0, more))
        return [keys, _pad_in_place(values, (0, 0, 0, more))]

    def keep(self, rows: np.ndarray) -> None:
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        gaps, movers = self.compute.tensor(np.stack([moved, rows[moved]]))

        def kept(part: Tensor) -> Tensor:
            return part.index_copy_(0, gaps, part.index_select(0, movers))[: len(rows)]

        self.cache = {index: [kept(part) for part in parts] for index, parts in self.cache.items()}
        self.positions, self.lengths = kept(self.positions), self.lengths[rows]
        self.graph = self.graph and Replayed()

    def feed(self, tokens: Tensor) -> None:
        self.lengths += 1
        if (columns := self.pace.columns(int(self.lengths.max()), self.final)) > self.columns:
            self.columns = columns
            for parts in self.cache.values():
                parts[:] = self._widened(*parts)
        # On a CPU, autograd's bookkeeping for views is a sixth of what a step spends outside its arithmetic.
        with torch.inference_mode() if self.pace.eager else nullcontext():
            self.hidden = self.graph.run(self._step, tokens) if self.graph else self._step(tokens)

    def _step(self, tokens: Tensor) -> Tensor:
        self.block = Block(self.positions[:, None], sums=self.sums)
        self.rows = torch.arange(len(tokens), device=tokens.device)
        hidden = run_packed(self.model, tokens, self.positions, self).last_hidden_state[0]
        self.positions += 1
        return hidden

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.cache[layer.index]
        keys[self.rows, :, self.positions] = key
        values[self.rows, :, self.positions] = value
        return self.block.attend(layer, query, keys, values)


def _pad_in_place(part: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Its storage must have the room. New tensors would each leave a hole too small for the next."""
    wider = F.pad(part, padding)
    return part.as_strided([wider.numel()], [1]).view_as(wider).copy_(wider)


def _is_captured(model: PreTrainedModel, compute: Compute) -> bool:
    """Only our own layers are known never to wait for the host. A rotary embedding that adapts does."""
    if not is_on("cuda_graphs", compute.device):
        return False
    trunk: Any = model.base_model
    is_fused = all(isinstance(layer, FusedLayer) for layer in getattr(trunk, "layers", [None]))
    return is_fused and trunk.rotary_emb.rope_type not in ("dynamic", "longrope")


class _ModelCache:
    """Prompts padded on the left, and whatever cache the architecture brings."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Ids], compute: Compute) -> None:
        self.model = model
        inputs = padded(model, prompts, compute, side="left")
        self.mask, self.cache = inputs["attention_mask"], None
        self._run(inputs["input_ids"])

    def _run(self, ids: Tensor) -> None:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self.model.base_model(
            input_ids=ids, attention_mask=self.mask, position_ids=positions, cache=self.cache, use_cache=True
        )
        self.hidden, self.cache = output.last_hidden_state[:, -1], output.get("cache")
        if self.cache is None:
            raise ValueError("it keeps no cache to sample from")

    def keep(self, rows: np.ndarray) -> None:
        assert self.cache is not None
        kept = torch.as_tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(kept)
        self.mask = self.mask[kept]

    def feed(self, tokens: Tensor) -> None:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        self._run(tokens[:, None])


class _NoCache:
    """Reads each whole row again for every token."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Ids], compute: Compute) -> None:
        self.model, self.rows, self.compute = model, list(prompts), compute
        self._run()

    def _run(self) -> None:
        def work(batch: list[int]) -> Tensor:
            spans = [Span(self.rows[row], len(self.rows[row]) - 1) for row in batch]
            return hidden_states(self.model, spans, self.compute)

        self.hidden = torch.stack(over_batches(self.model, self.rows, self.compute, work))

    def keep(self, rows: np.ndarray) -> None:
        self.rows = [self.rows[row] for row in rows]

    def feed(self, tokens: Tensor) -> None:
        self.rows = [[*row, token] for row, token in zip(self.rows, tokens.tolist())]
        self._run()


@contextmanager
def fixed_weights(model: PreTrainedModel, compute: Compute) -> Iterator[None]:
    """For decoding: inside, the trunk's linear layers run on weights that were made ready once."""
    changed: list[tuple[nn.Module, str]] = []

    def fix(module: nn.Module) -> None:
        if isinstance(module, FusedLayer):
            stages = [[as_linear(part) for part in stage] for stage in module.stages()]
            if all(map(all, stages)):
                vars(module)["fixed"] = [
                    fixed_projection(list(filter(None, stage)), compute) for stage in stages
                ]
                changed.append((module, "fixed"))
        elif linear := as_linear(module):
            vars(module)["forward"] = fixed_projection([linear], compute)
            changed.append((module, "forward"))
        else:
            for child in module.children():
                fix(child)

    try:
        fuse_layers(model)
        fix(model.base_model)
        with torch.no_grad(), compute.autocast():
            yield
    finally:
        for module, name in changed:
            vars(module).pop(name, None)
