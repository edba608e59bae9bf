"""The `reward` section of the config."""

from pydantic import Field

from ..data.settings import Settings


class RewardSettings(Settings):
    backbone: str | None = None
    """Any Hugging Face encoder or decoder. null uses policy.model."""
    members: int = Field(default=64, ge=2, le=4096)
    """Heads in the ensemble."""
    max_prompt_tokens: int = Field(default=256, ge=2)
    """A longer prompt loses its start."""
    max_reply_tokens: int = Field(default=768, ge=2)
    """A longer reply loses its middle."""
    pay_for_length: bool = False
    """false takes what length alone earns in the votes out of the policy's reward."""
    max_pool: int = Field(default=100_000, ge=1)
    """The most pairs of data.pairs that the backbone reads to choose from."""
