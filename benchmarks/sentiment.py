"""The reward of time_to_reward.py, for both sides. It notes how positive each batch was, and ends the run."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GOAL, BATCH, WINDOW = 0.85, 32, 3
shares: list[float] = []


@cache
def _judge() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(JUDGE), AutoModelForSequenceClassification.from_pretrained(JUDGE)


@torch.no_grad()
def log_odds(prompts: list[str], responses: list[str]) -> torch.Tensor:
    tokenizer, model = _judge()
    texts = [prompt + response for prompt, response in zip(prompts, responses)]
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.diff()[:, 0]


def score(prompts: list[str], responses: list[str]) -> list[float]:
    """The goal is met when the last WINDOW batches are GOAL positive on average."""
    if len(shares) >= WINDOW and sum(shares[-WINDOW:]) / WINDOW >= GOAL:
        (Path(os.environ["BENCHMARK_FOLDER"]) / "reached").touch()
        raise SystemExit
    scores = log_odds(prompts, responses)
    if len(prompts) == BATCH:
        shares.append(float((scores > 0).float().mean()))
    return scores.tolist()
