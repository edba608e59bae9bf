"""The `reward` section of the config."""

from pydantic import Field

from ..data.settings import Settings


class RewardSettings(Settings):
    backbone: str | None = None
    """Any Hugging Face encoder or decoder. null uses policy.model."""
    members: int = Field(64, ge=2, le=4096)
    """Heads in the ensemble."""
    max_prompt_tokens: int = Field(256, ge=2)
    """A longer prompt loses its start."""
    max_reply_tokens: int = Field(768, ge=2)
    """A longer reply loses its middle."""
