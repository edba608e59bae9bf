"""Where qualities such as warmth or formality lie among a model's states, as concept activation vectors.

A direction that few votes could single out among a thousand is easily picked among twenty (Kim et al. 2018).
Whether a quality is liked, disliked or ignored is left to the votes.
"""

from functools import cache
from pathlib import Path

import torch
import yaml
from torch import Tensor

from ...data.records import Prompt
from .features import FeatureCache, Text, View, read_view


@cache
def contrasts() -> dict[str, list[Text]]:
    """For each quality, replies that have it and replies that lack it, in turn."""
    rows = yaml.safe_load(Path(__file__).with_name("qualities.yaml").read_text("utf-8"))
    return {
        quality: [
            (Prompt([{"role": "user", "content": question}]), reply)
            for question, *replies in examples
            for reply in replies
        ]
        for quality, examples in rows.items()
    }


def quality_directions(view: View, cache: FeatureCache | None) -> Tensor:
    """The mean difference that each quality makes to the view: [qualities, width]."""
    each = contrasts().values()
    values = read_view(view, [text for texts in each for text in texts], cache)
    parts = values.split([len(texts) for texts in each])
    return torch.stack([(part[0::2] - part[1::2]).mean(0) for part in parts])
