"""The reward ensemble: features, fitting, choosing queries and metrics."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .sources import load_reward

__all__ = ["load_reward"]


def __getattr__(name: str) -> Any:
    """Imports torch only when it is needed, so that the config can be checked without it."""
    if name in __all__:
        from . import sources

        return getattr(sources, name)
    raise AttributeError(name)
