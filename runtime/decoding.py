"""Running a model one token at a time over a key-value cache, from which finished rows are dropped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..data.errors import UserError
from ..data.packing import Ids, pack
from .attention import Block, Layer, PackedLayout, can_pack
from .compute import Compute
from .forward import batches, padded, run_packed


class Decoder(Protocol):
    hidden: Tensor  # [rows, hidden], the state from which each row's next token is drawn

    def keep(self, rows: Tensor) -> None:
        """Goes on with these rows only, in this order."""

    def feed(self, tokens: Tensor) -> None:
        """Appends one token to each row."""


def start_decoding(
    model: PreTrainedModel, prompts: Sequence[Ids], new_tokens: int, compute: Compute
) -> Decoder:
    if can_pack(model.config):
        return _OwnCache(model, prompts, new_tokens, compute)
    return _ModelCache(model, prompts, compute)


class _OwnCache:
    """One buffer for all layers, in which every prompt ends at the same column."""

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Ids], new_tokens: int, compute: Compute
    ) -> None:
        self.model = model
        self.lengths = compute.tensor([len(ids) for ids in prompts])
        self.column = max(map(len, prompts))
        self.shape = (model.config.num_hidden_layers, len(prompts), self.column + new_tokens)
        self.cache = torch.empty(0)  # [layers, keys and values, rows, columns, key heads, size]
        states: dict[int, Tensor] = {}
        for batch in batches(model, prompts, compute):
            states.update(zip(batch, self._read([prompts[row] for row in batch], batch, compute)))
        self.hidden = torch.stack([states[row] for row in range(len(prompts))])

    def _read(self, prompts: list[Ids], rows: list[int], compute: Compute) -> Tensor:
        """Computes each distinct prompt once, and copies its keys and values to every row that has it."""
        packed = pack(prompts)
        slots = compute.tensor(np.concatenate(packed.slots))
        to_rows = compute.tensor(np.repeat(rows, [len(ids) for ids in prompts]))
        to_columns = compute.tensor(
            np.concatenate([self.column + np.arange(-len(ids), 0) for ids in prompts])
        )

        def record(layer: Layer, key: Tensor, value: Tensor) -> None:
            if not self.cache.numel():
                layers, count, columns = self.shape
                _, heads, size = key.shape
                self.cache = key.new_zeros(layers, 2, count, heads, columns, size).transpose(3, 4)
            self.cache[layer.index, :, to_rows, to_columns] = torch.stack([key[slots], value[slots]])

        ids, positions = compute.tensor(packed.ids), compute.tensor(packed.positions)
        output = run_packed(self.model, ids, positions, PackedLayout(packed, compute.device, record))
        return output.last_hidden_state[0, [int(row[-1]) for row in packed.slots]]

    def keep(self, rows: Tensor) -> None:
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        self.cache[:, :, moved, : self.column] = self.cache[:, :, rows[moved], : self.column]
        self.cache, self.lengths = self.cache[:, :, : len(rows)], self.lengths[rows]

    def feed(self, tokens: Tensor) -> None:
        behind = torch.arange(int(self.lengths.max()), -1, -1, device=tokens.device)
        self.block = Block(torch.where(behind <= self.lengths[:, None], behind, -1)[:, None])
        self.hidden = run_packed(self.model, tokens, self.lengths, self).last_hidden_state[0]
        self.lengths, self.column = self.lengths + 1, self.column + 1

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        end = self.column + 1
        keys, values = self.cache[layer.index, :, :, end - self.block.distance.shape[-1] : end]
        keys[:, -1], values[:, -1] = key, value
        return self.block.attend(layer, query, keys.transpose(1, 2), values.transpose(1, 2))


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
            raise UserError(f"{self.model.config.model_type} models keep no cache that we can sample from")

    def keep(self, rows: Tensor) -> None:
        assert self.cache is not None
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def feed(self, tokens: Tensor) -> None:
        self.mask = F.pad(self.mask, (0, 1), value=1)
        self._run(tokens[:, None])


def fixed_linear(weight: Tensor, bias: Tensor | None, compute: Compute) -> Callable[[Tensor], Tensor]:
    """A linear layer for many calls on few rows, with its weight cast and laid out once."""
    weight, bias = (
        weight.detach().to(compute.dtype),
        None if bias is None else bias.detach().to(compute.dtype),
    )
    ops = torch.ops.mkldnn
    laid_out = compute.device.type == "cpu" and torch.backends.mkldnn.is_available()
    if laid_out and (compute.dtype == torch.float32 or ops._is_mkldnn_bf16_supported()):
        weight = ops._reorder_linear_weight(weight, 32)
        return lambda rows: ops._linear_pointwise(rows.to(compute.dtype), weight, bias, "none", [], "")
    return lambda rows: F.linear(rows.to(compute.dtype), weight, bias)


@contextmanager
def fixed_weights(model: PreTrainedModel, compute: Compute) -> Iterator[None]:
    """For decoding. With few rows, a product spends most of its time rearranging the weight."""
    layers = [layer for layer in model.base_model.modules() if type(layer) in (nn.Linear, Conv1D)]
    try:
        for layer in layers:
            weight = layer.get_parameter("weight")
            bias = dict(layer.named_parameters()).get("bias")
            vars(layer)["forward"] = fixed_linear(
                weight.T if isinstance(layer, Conv1D) else weight, bias, compute
            )
        with torch.no_grad(), compute.autocast():
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
