"""The vocabulary head, applied to a few tokens at a time so that logits never fill memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from .compute import Compute
from .linear import Linear, Projection, fixed_projection

PIECE = 1 << 19  # numbers that stay in a CPU's cache over several passes
CENTRE_ROWS = 1024  # of a head, enough to find what its rows have in common
SMALLEST = torch.finfo(torch.float32).tiny  # the loss counts no token as less likely than this, 87 nats
# The settings with which architectures scale and cap their logits.
FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
DIVISORS = ("logits_scaling", "logits_mup_width_multiplier")
CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
TokenLoss = Callable[[Tensor, slice], Tensor]
"""The summed loss of some tokens, given their log-probabilities and their place in the batch."""


@dataclass
class _Weights:
    """A head's weight in the precision of the products."""

    source: tuple[Any, ...]  # changes when the head's own weight does
    plain: Tensor
    laid_out: Projection | None = None


_FROZEN: WeakKeyDictionary[nn.Module, _Weights] = WeakKeyDictionary()


def _rows_at_once(weight: Tensor) -> int:
    """For work that needs an fp32 temporary, which should not be as large as the head."""
    return max(1, PIECE // weight.shape[1]) if weight.device.type == "cpu" else 8192


def _weights(head: Any, centred: bool, compute: Compute) -> _Weights:
    """A frozen head's are kept. A trained head's are not: a fused optimiser step leaves no mark to go by."""
    weight = head.weight.detach()
    source = (weight.data_ptr(), weight._version, weight.device, compute.dtype)
    frozen = not any(part.requires_grad for part in head.parameters())
    known = _FROZEN.pop(head, None)
    if not (frozen and known and known.source == source):
        if centred and compute.dtype != torch.float32:
            # An offset common to all logits changes no probability, but would use up bf16's few digits.
            centre = weight[:: max(1, len(weight) // CENTRE_ROWS)].float().mean(0)
            rows = _rows_at_once(weight)
            parts, weight = weight.split(rows), torch.empty_like(weight, dtype=compute.dtype)
            for into, part in zip(weight.split(rows), parts):
                into.copy_(part - centre)
        known = _Weights(source, weight.to(compute.dtype))
    if frozen:
        _FROZEN[head] = known
    return known


def logit_cap(config: Any) -> float | None:
    return next(filter(None, (getattr(config, name, None) for name in CAPS)), None)


def _logit_scale(config: Any) -> float:
    factor, divisor = (
        math.prod(getattr(config, name, None) or 1 for name in names) for names in (FACTORS, DIVISORS)
    )
    return factor * divisor if config.model_type == "hyperclovax" else factor / divisor


class ChunkedLMHead:
    """A model's next-token distribution at a temperature, for its weights as they are now."""

    def __init__(self, model: PreTrainedModel, temperature: float, compute: Compute) -> None:
        config = model.config.get_text_config()
        head: Any = model.get_output_embeddings()
        self.compute, self.temperature = compute, temperature
        self.scale = _logit_scale(config)
        self.cap = logit_cap(config)
        self._weights = _weights(head, not self.cap, compute)
        self.weight = self._weights.plain
        self.bias: Tensor | None = None if head.bias is None else head.bias.detach().to(compute.dtype)
        self.project = self._weights.laid_out or partial(F.linear, weight=self.weight, bias=self.bias)

    def for_decoding(self) -> "ChunkedLMHead":
        if self._weights.laid_out is None:
            self._weights.laid_out = fixed_projection([Linear(self.weight, self.bias)], self.compute)
        self.project = self._weights.laid_out
        return self

    def chunks(self, tokens: int) -> list[slice]:
        most = max(16, self.compute.batch_tokens * 16384 // len(self.weight))
        count = -(-tokens // most)
        return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]

    def pieces(self, tokens: int) -> list[slice]:
        """Parts of a chunk whose logits stay in a CPU's cache over several passes."""
        step = max(1, PIECE // len(self.weight)) if self.compute.device.type == "cpu" else tokens
        return [slice(start, min(start + step, tokens)) for start in range(0, tokens, step)]

    def products(self, hidden: Tensor) -> Tensor:
        """The head's output, in the precision of products. `logits` finishes any rows of it."""
        factor = self.scale / self.temperature if self.cap is None and self.bias is None else 1
        return self.project((hidden * factor).to(self.compute.dtype))

    def logits(self, products: Tensor) -> Tensor:
        """In fp32, and in place if the products are."""
        logits = products.float()
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        return logits if self.bias is None else logits.mul_(self.scale / self.temperature)

    def distribution(self, hidden: Tensor) -> Tensor:
        """Log-probabilities of every token: [rows, vocabulary]. For one chunk at a time."""
        logits = self.logits(self.products(hidden))
        return torch.log_softmax(logits, -1, out=logits)

    def probabilities(self, hidden: Tensor) -> Tensor:
        """The same as probabilities, which is quicker than their logarithms' `exp`."""
        logits = self.logits(self.products(hidden))
        return torch.softmax(logits, -1, out=logits)

    def distributions(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """`distribution` for any number of tokens, a few at a time, each with its place among them."""
        for chunk in self.chunks(len(hidden)):
            products = self.products(hidden[chunk])
            for piece in self.pieces(len(products)):
                logits = self.logits(products[piece])
                place = slice(chunk.start + piece.start, chunk.start + piece.stop)
                yield place, torch.log_softmax(logits, -1, out=logits)

    def log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat(
            [rows.gather(1, tokens[part, None])[:, 0] for part, rows in self.distributions(hidden)]
        )

    def errors(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For one chunk: each token's log-probability, and p − one_hot(token), through the cap's slope."""
        errors, chosen = self.products(hidden), []
        for piece in self.pieces(len(errors)):
            logits, picked = self.logits(errors[piece]), tokens[piece, None]
            cap_slope = 1 - (logits * (self.temperature / self.cap)) ** 2 if self.cap else None
            probs = torch.softmax(logits, -1, out=logits)
            chosen.append(probs.gather(1, picked))
            probs.scatter_(1, picked, chosen[-1] - 1)
            errors[piece] = probs if cap_slope is None else probs.mul_(cap_slope)
        return torch.cat(chosen)[:, 0].clamp_(min=SMALLEST).log_(), errors

    def loss(self, hidden: Tensor, head: Any, tokens: Tensor, token_loss: TokenLoss) -> Tensor:
        """A differentiable sum over tokens. Gradients are taken chunk by chunk, while the logits exist.

        `head` is the layer that receives them: the model's own, or that of its sharded twin.
        """
        return _Loss.apply(hidden, head.weight, head.bias, self, tokens, token_loss)


class _WeightGradient:
    """The sum over chunks of errorsᵀ @ hidden, in fp32."""

    def __init__(self, weight: Tensor) -> None:
        self.total, self.started = torch.empty_like(weight), False

    def add(self, errors: Tensor, hidden: Tensor) -> None:
        if errors.dtype == self.total.dtype:
            self.total.addmm_(errors.T, hidden, beta=int(self.started))
        else:  # a bf16 product cannot add to an fp32 sum in place
            rows = _rows_at_once(self.total)
            for into, part in zip(self.total.split(rows), (errors.T @ hidden).split(rows)):
                (into.add_ if self.started else into.copy_)(part)
        self.started = True


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lm_head: ChunkedLMHead,
        tokens: Tensor,
        token_loss: TokenLoss,
    ) -> Tensor:
        dtype, total = lm_head.compute.dtype, hidden.new_zeros(())
        by_hidden = torch.empty_like(hidden)
        by_weight = _WeightGradient(weight) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for part in lm_head.chunks(len(tokens)):
            picked, errors = lm_head.errors(hidden[part], tokens[part])
            with torch.enable_grad():
                picked.requires_grad_()
                loss = token_loss(picked, part)
                slope = torch.autograd.grad(loss, picked)[0][:, None] * (lm_head.scale / lm_head.temperature)
            total += loss.detach()
            # d log p(token) / d logits = −errors. The sign and the slope go on the narrow side.
            by_hidden[part] = (errors @ lm_head.weight) * -slope
            if by_weight is not None:
                by_weight.add(errors, (hidden[part] * -slope).to(dtype))
            if by_bias is not None:
                by_bias -= slope[:, 0] @ errors.float()
        ctx.gradients = (by_hidden, by_weight and by_weight.total, by_bias)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if part is None else part.mul_(upstream[0]) for part in gradients), None, None, None)
