"""`prefloop score`: a reward model's view of each pair in a file."""

import json
from collections.abc import Mapping
from typing import TextIO

import torch

from ..data.reading import read_pairs
from ..reward_model.base import disagreement
from ..reward_model.sources import load_reward


def score_file(model: str, file: str, columns: Mapping[str, str], out: TextIO) -> None:
    rows = read_pairs(file, columns)
    pairs = [pair for _, pair in rows]
    replies = [pair.response_a for pair in pairs] + [pair.response_b for pair in pairs]
    a, b = load_reward(model).members([pair.prompt for pair in pairs] * 2, replies).chunk(2)
    table = torch.stack([a.mean(1), b.mean(1), (a - b).mean(1).sigmoid(), disagreement(a - b)], 1)
    for (row, _), figures in zip(rows, table.tolist()):
        added = dict(zip(("score_a", "score_b", "p_a", "disagreement"), figures))
        out.write(json.dumps(row | added, ensure_ascii=False, default=str) + "\n")
