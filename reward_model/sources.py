"""Rewards and judges by name: our ensemble, a Hugging Face classifier, or a Python function."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..data.errors import UserError
from ..data.files import content_hash
from ..data.packing import Ids, Span
from ..data.records import Content, Prompt, digest
from ..data.settings import ChatSettings
from ..runtime.compute import Compute
from ..runtime.forward import hidden_states, over_batches, padded
from ..runtime.hub import locate
from ..runtime.models import load_frozen, load_tokens, suited
from .base import RewardModel, once_each
from .ensemble import MANIFEST, RewardEnsemble, ensemble_fingerprint

FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def load_reward(name: str, compute: Compute | None = None) -> RewardModel:
    """`name` is a folder, a Hub model, `file.py:function` or `module:function`.

    For a classifier, `name#label` says which label is the good one.
    """
    if FUNCTION.fullmatch(name):
        return PythonReward(name)
    if folder := _ensemble_folder(name):
        return RewardEnsemble.load(folder, compute)
    return Classifier(name, compute or Compute.detect())


def reward_fingerprint(name: str) -> str:
    """Changes when what the name stands for changes. No weights are loaded."""
    if match := FUNCTION.fullmatch(name):
        return digest(match[2], content_hash([_source_file(match[1])]))
    if folder := _ensemble_folder(name):
        return ensemble_fingerprint(folder)
    model, _, label = name.partition("#")
    return digest(locate(model).fingerprint, label.lower())


def _ensemble_folder(name: str) -> Path | None:
    """A run folder stands for its reward model."""
    folder = Path(name).expanduser()
    return next((path for path in (folder, folder / "reward_model") if (path / MANIFEST).exists()), None)


class Classifier(RewardModel):
    """The single output of a reward model, or the log-odds of a classifier's good label."""

    def __init__(self, name: str, compute: Compute) -> None:
        model, _, label = name.partition("#")
        files = locate(model)
        self.compute, self.tokens = suited(compute, files), load_tokens(files, ChatSettings())
        self.model = load_frozen(AutoModelForSequenceClassification, files, self.compute)
        _answer_in_fp32([layer for layer in self.model.modules() if isinstance(layer, torch.nn.Linear)][-1])
        self.good = _good_label(model, label, self.model.config.id2label or {})

    def members(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        sequences = [self.tokens.whole(prompt, reply).ids for prompt, reply in zip(prompts, replies)]
        return once_each(self._rewards, sequences, [tuple(ids) for ids in sequences])

    def truncated(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> list[bool]:
        return [self.tokens.whole(prompt, reply).cut for prompt, reply in zip(prompts, replies)]

    def _rewards(self, sequences: list[Ids]) -> Tensor:
        def work(batch: list[int]) -> Tensor:
            return self._logits([sequences[index] for index in batch])

        rows = over_batches(self.model, sequences, self.compute, work, "scoring")
        logits = torch.stack(rows).float().cpu()
        good = torch.arange(logits.shape[1]) == self.good
        return logits if len(good) == 1 else logits[:, good] - logits[:, ~good].logsumexp(1, keepdim=True)

    def _logits(self, sequences: list[Ids]) -> Tensor:
        if isinstance(head := getattr(self.model, "score", None), torch.nn.Linear):
            # A decoder. Its own pooling takes the last token that is not padding, and may skip the end token.
            return head(
                hidden_states(self.model, [Span(ids, len(ids) - 1) for ids in sequences], self.compute)
            )
        with self.compute.autocast():
            return self.model(**padded(self.model, sequences, self.compute)).logits


def _answer_in_fp32(layer: torch.nn.Linear) -> None:
    """Scores rounded to bf16 would tie where a classifier is sure of both replies."""
    plain = layer.float().forward

    def forward(rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return plain(rows.float())

    vars(layer)["forward"] = forward


def _good_label(model: str, asked: str, labels: dict[Any, str]) -> int:
    by_name = {text.lower(): int(index) for index, text in labels.items()}
    if len(labels) == 1:
        return 0
    usual = ["positive", "pos", "good"] + (["label_1", "1"] if len(labels) == 2 else [])
    for name in [asked.lower()] if asked else usual:
        if name in by_name:
            return by_name[name]
    raise UserError(
        f"say which label of {model} is the good one, as {model}#LABEL: {', '.join(labels.values())}"
    )


class PythonReward(RewardModel):
    def __init__(self, name: str) -> None:
        self.name = name
        module, _, function = name.rpartition(":")
        self.function: Callable[..., Any] = getattr(_import(module), function, None)  # pyright: ignore
        if not callable(self.function):
            raise UserError(f"{module} has no function {function!r}")
        try:
            inspect.signature(self.function).bind([], [])
        except TypeError:
            raise UserError(f"{name} must take (prompts, responses)") from None

    def members(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> Tensor:
        answer = self.function([prompt.content for prompt in prompts], list(replies))
        try:
            scores = torch.tensor([float(value) for value in answer], dtype=torch.float64)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} must return a number for each response: {error}") from None
        if len(scores) != len(replies):
            raise UserError(f"{self.name} returned {len(scores)} numbers for {len(replies)} responses")
        if not scores.isfinite().all():
            raise UserError(f"{self.name} returned a number that is not finite")
        return scores[:, None]


def _source_file(module: str) -> Path:
    if module.endswith(".py"):
        file = Path(module).expanduser()
    else:
        if "" not in sys.path:
            sys.path.append("")  # the working folder, as under `python -m`
        try:
            file = Path(getattr(importlib.util.find_spec(module), "origin", None) or module)
        except ModuleNotFoundError:
            file = Path(module)
    if not file.is_file():
        raise UserError(f"there is no Python file or module {module}")
    return file.resolve()


def _import(module: str) -> Any:
    file = _source_file(module)
    return (
        _run_file(file, content_hash([file])) if module.endswith(".py") else importlib.import_module(module)
    )


@cache
def _run_file(file: Path, content: str) -> Any:
    """Run from its source, since cached bytecode misses an edit made within the same second."""
    module = sys.modules[f"prefloop_{content}"] = type(sys)(f"prefloop_{content}")
    module.__file__ = str(file)
    sys.path.append(str(file.parent))
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
