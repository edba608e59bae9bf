"""The `labelling` section of the config."""

from typing import Literal

from pydantic import Field

from ...data.settings import Settings


class LabellingSettings(Settings):
    labeller: str | None = None
    """Who compares replies: a Hugging Face classifier, or `file.py:function`. null asks for no labels."""
    rounds: int = Field(1, ge=1)
    """Rounds of query, label, reward and ppo."""
    pairs: int = Field(200, ge=1)
    """Pairs to label in each round."""
    replies: int = Field(4, ge=2)
    """Replies sampled for each prompt, to choose pairs from."""
    rule: Literal["spread", "variance", "random"] = "spread"
    """How pairs are chosen: by disagreement without redundancy, by plain disagreement, or by chance."""
