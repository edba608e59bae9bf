"""The `sft` stage."""

from .context import Run


def sft(run: Run) -> None:
    raise NotImplementedError
