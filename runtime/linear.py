"""Linear layers with or without LoRA: applied in training, and laid out once for decoding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from .compute import Compute

Projection = Callable[[Tensor], Tensor]
CACHED_ELEMENTS = 1 << 17  # a piece of a matrix that stays in a core's cache over several passes


@dataclass(frozen=True)
class Lora:
    """Adds `scale` × b @ a to a weight."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    lora: Lora | None = None


def as_linear(module: Any) -> Linear | None:
    """None for anything but a plain linear layer under at most one plain LoRA, such as DoRA."""
    base = getattr(module, "base_layer", module)
    if type(base) not in (nn.Linear, Conv1D):
        return None
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    if base is module:
        return Linear(weight, base.bias)
    if not hasattr(module, "lora_A") or module.lora_variant or module.merged or len(module.lora_A) != 1:
        return None
    (name,) = module.lora_A
    if module.disable_adapters:
        return Linear(weight, base.bias)
    a, b = module.lora_A[name], module.lora_B[name]
    return (
        Linear(weight, base.bias, Lora(a.weight, b.weight, module.scaling[name])) if b.bias is None else None
    )


def trained_linears(model: nn.Module) -> list[Any]:
    """The trained linear layers inside a model's layers, adapters aside. Products round their weights."""
    layers = (part for part in model.modules() if isinstance(part, GradientCheckpointingLayer))
    parts = (part for layer in layers for name, part in layer.named_modules() if "lora_" not in name)
    linears = (part for part in parts if type(part) in (nn.Linear, Conv1D))
    return [part for part in linears if part.get_parameter("weight").requires_grad]


@contextmanager
def as_computed(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For saving: inside, the layers' weights are what products in `dtype` see, in bf16 half the size.

    The parameters are set aside whole. One whose type was changed in place would lose DDP's hook.
    """
    exact = {part: part.weight for part in trained_linears(model)}
    rounded = {weight: nn.Parameter(weight.detach().to(dtype)) for weight in exact.values()}
    try:
        for part, weight in exact.items():
            part.weight = rounded[weight]
        yield
    finally:
        for part, weight in exact.items():
            part.weight = weight


def project(rows: Tensor, modules: Sequence[nn.Module]) -> list[Tensor]:
    """Each module's output for the same rows, under autocast. The adapters' first halves are one product."""
    linears = [as_linear(module) for module in modules]
    firsts = [linear.lora.a for linear in linears if linear and linear.lora]
    narrow = iter(F.linear(rows, torch.cat(firsts)).split([len(a) for a in firsts], 1) if firsts else ())
    results = []
    for module, linear in zip(modules, linears):
        if linear and linear.lora:
            results.append(_adapted(rows, linear, F.linear(next(narrow) * linear.lora.scale, linear.lora.b)))
        else:
            results.append(F.linear(rows, linear.weight, linear.bias) if linear else module(rows))
    return results


def _adapted(rows: Tensor, linear: Linear, update: Tensor) -> Tensor:
    """The update joins the product before that is rounded. Added afterwards in bf16, a small one is lost."""
    result = update.addmm_(rows.to(update.dtype), linear.weight.to(update.dtype).T)
    return result if linear.bias is None else result + linear.bias.to(result.dtype)


@torch.no_grad()
def fixed_projection(linears: Sequence[Linear], compute: Compute) -> Projection:
    """The layers' outputs side by side, for many calls on few rows while the weights stay as they are.

    A CPU gets a merged copy in oneDNN's layout, since a product of few rows would spend much of its time
    rearranging the weight. On an accelerator memory is dearer, so weights are copied only to be cast.
    """
    dtype, on_cpu = compute.dtype, compute.device.type == "cpu"
    if not on_cpu and all(linear.weight.dtype == dtype for linear in linears):
        parts = [_unmerged(linear, dtype) for linear in linears]
        return parts[0] if len(parts) == 1 else lambda rows: torch.cat([part(rows) for part in parts], -1)
    weight, bias = _merged(linears, dtype), None
    if any(linear.bias is not None for linear in linears):
        biases = [
            each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in linears
        ]
        bias = torch.cat(biases).to(dtype)
    ops = torch.ops.mkldnn
    if (
        on_cpu
        and torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or ops._is_mkldnn_bf16_supported())
    ):
        weight, product = ops._reorder_linear_weight(weight, 32), ops._linear_pointwise.default
        return lambda rows: product(rows.to(dtype), weight, bias, "none", [], "")
    return lambda rows: F.linear(rows.to(dtype), weight, bias)


def _unmerged(linear: Linear, dtype: torch.dtype) -> Projection:
    weight, bias, lora = linear.weight, linear.bias, linear.lora
    bias = None if bias is None else bias.to(dtype)
    if lora is None:
        return lambda rows: F.linear(rows.to(dtype), weight, bias)
    a, b = lora.a.to(dtype), (lora.b * lora.scale).to(dtype)

    def apply(rows: Tensor) -> Tensor:
        flat = rows.to(dtype).flatten(0, -2)
        return _adapted(flat, linear, F.linear(F.linear(flat, a), b)).unflatten(0, rows.shape[:-1])

    return apply


def _merged(linears: Sequence[Linear], dtype: torch.dtype) -> Tensor:
    """The weights one below the other, each with its adapter added."""
    first, sizes = linears[0].weight, [len(linear.weight) for linear in linears]
    if len(linears) == 1 and linears[0].lora is None:
        return first.detach().to(dtype).contiguous()
    merged = first.new_empty(sum(sizes), first.shape[1], dtype=dtype)
    step = max(1, CACHED_ELEMENTS // first.shape[1])
    for linear, target in zip(linears, merged.split(sizes)):
        if linear.lora is None:
            target.copy_(linear.weight)
            continue
        a, b, scale = linear.lora.a.float(), linear.lora.b.float(), linear.lora.scale
        for into, weight, its_b in zip(target.split(step), linear.weight.split(step), b.split(step)):
            exact = torch.empty_like(into, dtype=torch.float32).copy_(weight).addmm_(its_b, a, alpha=scale)
            into.copy_(exact if dtype == torch.float32 else round_stochastically(exact))
    return merged


def round_stochastically(values: Tensor) -> Tensor:
    """Rounds fp32 to bf16's digits in place, without bias and the same way every time.

    An adapter's update is often below half a step of bf16, so rounding to the nearest would drop it.
    """
    dither = _dither(max(CACHED_ELEMENTS, values.numel()), values.device)[: values.numel()]
    values.view(torch.int32).add_(dither.view_as(values)).bitwise_and_(-1 << 16)
    return values


@cache
def _dither(size: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, (size,), generator=generator, dtype=torch.int32).to(device)
