"""The `evaluate` section of the config."""

from pydantic import Field

from ...data.settings import Settings


class EvaluateSettings(Settings):
    candidates: list[str] | None = None
    """Models or adapters to compare with the starting model. null takes the run's checkpoints."""
    judge: str | None = None
    """The trusted judge. null uses labelling.labeller."""
    budget: int = Field(128, ge=0)
    """The judge's labels, in all."""
    samples: int = Field(256, ge=8)
    """Replies drawn from the mixture of candidates."""
    max_kl: float | None = Field(None, gt=0)
    """No candidate further than this from the starting model, in nats a reply, is recommended."""
