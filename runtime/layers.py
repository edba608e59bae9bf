"""A leaner forward pass for the decoder layers of Llama's family. The weights stay transformers' own.

It casts each input once and not once for each product, keeps less for the backward pass, and in decoding
takes four products where the plain layer with LoRA takes twenty-one.
"""

from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import PACKED, Layer, Layout
from .linear import Projection, as_linear, project

# The tests hold each against its plain forward pass. Any other layer runs as transformers wrote it.
FAMILY = tuple(f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3"))


class FusedLayer:
    """Mixed into a layer's own class."""

    self_attn: Any
    mlp: Any
    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module
    fixed: list[Projection] | None = None  # in decoding, one for each of `stages`

    def stages(self) -> list[list[nn.Module]]:
        """The linear layers, with those that read the same input together."""
        attention, mlp = self.self_attn, self.mlp
        return [
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.o_proj],
            [mlp.gate_proj, mlp.up_proj],
            [mlp.down_proj],
        ]

    @cached_property
    def _attention(self) -> tuple[Layer, list[int], bool]:
        """With the numbers of heads and key heads, and whether it rotates. A config is slow to read."""
        attention = self.self_attn
        config, own = attention.config, vars(attention)
        window = own.get("sliding_window", config.sliding_window if config.model_type == "mistral" else None)
        layer = Layer(attention.layer_idx, attention.scaling, window, None)
        return layer, [config.num_attention_heads, config.num_key_value_heads], own.get("use_rope", True)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: Layout, **_: Any
    ) -> Tensor:
        hidden, kind = hidden_states.squeeze(0).float(), hidden_states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        rows = rms_norm(hidden, self.input_layernorm, dtype)
        hidden = hidden + self._attend(rows, position_embeddings, layout)
        rows = rms_norm(hidden, self.post_attention_layernorm, dtype)
        gate, up = self.fixed[2](rows).chunk(2, 1) if self.fixed else project(rows, self.stages()[2])
        return hidden[None] + self._project(3, self.mlp.act_fn(gate) * up)

    def _attend(self, rows: Tensor, angles: tuple[Tensor, Tensor], layout: Layout) -> Tensor:
        attention = self.self_attn
        layer, heads, turns = self._attention
        joined = self.fixed[0](rows) if self.fixed else torch.cat(project(rows, self.stages()[0]), 1)
        turning, value = joined.unflatten(1, (-1, attention.head_dim)).split([sum(heads), heads[1]], 1)
        if "q_norm" in attention._modules:
            parts = zip(turning.split(heads, 1), (attention.q_norm, attention.k_norm))
            turning = torch.cat([rms_norm(part.float(), norm, torch.float32) for part, norm in parts], 1)
        if turns:
            turning = rotate(turning.float(), *angles)
        query, key = turning.to(value.dtype).split(heads, 1)
        return self._project(1, layout.attend(layer, query, key, value).flatten(1))

    def _project(self, stage: int, rows: Tensor) -> Tensor:
        return self.fixed[stage](rows) if self.fixed else project(rows, self.stages()[stage])[0]


class FusedLora:
    """Mixed into peft's linear layer in other architectures, whose own sum in bf16 drops a small update."""

    def forward(self, rows: Tensor) -> Tensor:
        module: Any = self
        if as_linear(module) is None:  # it has been merged since, say
            return super().forward(rows)  # pyright: ignore[reportAttributeAccessIssue]
        return project(rows.reshape(-1, rows.shape[-1]), [module])[0].view(*rows.shape[:-1], -1)


def fuse_layers(model: PreTrainedModel) -> None:
    """Puts a prepared model's layers on this path, or else its adapters, if they are not yet on it."""

    def fuse(module: nn.Module) -> None:
        kind = type(module)
        if isinstance(module, FusedLayer | FusedLora):
            return
        if any(map(_of_family, kind.__mro__)):
            module.__class__ = _mixed(FusedLayer, kind)
        elif (linear := as_linear(module)) and linear.lora:
            module.__class__ = _mixed(FusedLora, kind)
        else:
            for child in module.children():
                fuse(child)

    if model.config._attn_implementation == PACKED:
        fuse(model.base_model)


def _of_family(kind: type) -> bool:
    return kind.__name__ in FAMILY and kind.__module__.startswith("transformers.models.")


@cache
def _mixed(ours: type, kind: type) -> type:
    return type(kind.__name__, (ours, kind), {})


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding. states: [tokens, heads, size]. cos, sin: [1, tokens, size]."""
    cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)
    size = states.shape[-1]
    return torch.addcmul(states * cos, states.roll(size // 2, -1), sin * _signs(size, states.device))


@cache
def _signs(size: int, device: torch.device) -> Tensor:
    return torch.tensor([-1.0, 1.0]).repeat_interleave(size // 2).to(device)


def rms_norm(states: Tensor, norm: Any, dtype: torch.dtype) -> Tensor:
    """Of fp32 states, as `dtype`."""
    weight, epsilon = norm.weight.float(), norm.variance_epsilon
    if states.device.type != "cpu":
        return F.rms_norm(states, weight.shape, weight, epsilon).to(dtype)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(states, weight, epsilon, dtype)
    return (states * _inverse_rms(states, epsilon)).mul_(weight).to(dtype)


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / states.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """torch has no such kernel for a CPU, and autograd's version takes twice the passes and the memory."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        scale = _inverse_rms(states, epsilon)
        unit = states * scale
        ctx.save_for_backward(unit.to(dtype), scale, weight)
        return (unit * weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, weight = ctx.saved_tensors
        unit, slope = unit.float(), upstream[0].to(torch.float32, copy=True)
        products = (slope * unit).flatten(0, -2)
        along = (products @ weight).view_as(scale)
        by_states = slope.mul_(weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return by_states, products.sum(0) if ctx.needs_input_grad[1] else None, None, None
