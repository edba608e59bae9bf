"""A sentiment classifier, as the judge of several benchmarks."""

from functools import cache
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@cache
def _judge() -> tuple[Any, Any]:
    model = AutoModelForSequenceClassification.from_pretrained(JUDGE)
    return AutoTokenizer.from_pretrained(JUDGE), model


@torch.no_grad()
def log_odds(prompts: list[str], responses: list[str]) -> torch.Tensor:
    tokenizer, model = _judge()
    texts = [prompt + response for prompt, response in zip(prompts, responses)]
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.diff()[:, 0]
