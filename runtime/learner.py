"""The one optimiser loop: micro-batches in, one clipped AdamW step out, the same on any number of ranks."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .ranks import Ranks


class Learner:
    """Trains a module whose forward pass takes a micro-batch and returns its share of the batch's loss.

    `groups` are parameters with their learning rate. Each group's gradient is clipped on its own.
    """

    def __init__(
        self,
        module: nn.Module,
        groups: Sequence[tuple[list[nn.Parameter], float]],
        max_norm: float,
        ranks: Ranks,
    ) -> None:
        self.ranks, self.max_norm = ranks, max_norm
        self.parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self.rates = [rate for _, rate in groups]
        self.optimizer = torch.optim.AdamW(
            [{"params": parameters} for parameters, _ in groups],
            betas=(0.9, 0.99),
            weight_decay=0,
            fused=True,
        )
        self.module = ranks.accelerator.prepare_model(module, device_placement=False)
        ranks.accelerator.free_memory()  # or accelerate holds on to every round's models

    def backward(self, micro_batches: Sequence[Any]) -> None:
        """Leaves the whole batch's gradient on every rank. Each rank needs at least one micro-batch."""
        accelerator = self.ranks.accelerator
        # autocast keeps its bf16 copies of the weights until the outermost region ends, even a disabled one.
        with torch.autocast(accelerator.device.type, enabled=False):
            for index, batch in enumerate(micro_batches, start=1):
                with nullcontext() if index == len(micro_batches) else accelerator.no_sync(self.module):
                    (self.module(batch) * self.ranks.size).backward()  # ranks' gradients are averaged

    def step(self, rate_scale: float = 1.0) -> float:
        """Applies the gradient and frees it. Returns the first group's gradient norm before clipping."""
        norms = []
        for group, rate in zip(self.optimizer.param_groups, self.rates):
            group["lr"] = rate * rate_scale
            gradients = [parameter.grad for parameter in group["params"] if parameter.grad is not None]
            norm = (
                torch.stack([part.flatten() @ part.flatten() for part in gradients] or [torch.zeros(())])
                .sum()
                .sqrt()
            )
            if not norm.isfinite():
                raise FloatingPointError("the loss or its gradient is not finite")
            if norm > self.max_norm:
                nn.utils.clip_grads_with_norm_(group["params"], self.max_norm, norm)
            norms.append(float(norm))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norms[0]

    def state(self) -> dict[str, Tensor]:
        """The trained weights and the optimiser's moments, by name."""
        tensors = {}
        for index, parameter in enumerate(self.parameters):
            named = {"weight": parameter.detach(), **self.optimizer.state.get(parameter, {})}
            tensors |= {f"{index}.{name}": value.contiguous() for name, value in named.items()}
        return tensors

    @torch.no_grad()
    def restore(self, key: str, value: Tensor) -> None:
        """Takes back one entry of `state`."""
        index, name = key.split(".")
        parameter = self.parameters[int(index)]
        if name == "weight":
            parameter.copy_(value)
        else:
            self.optimizer.state[parameter][name] = value.to(parameter.device, copy=True)
