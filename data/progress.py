"""Messages and progress bars. Both go to stderr, and only from the main process."""

import os
import sys

from tqdm import tqdm


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_main():
        tqdm.write(message, file=sys.stderr)


class _Lines:
    """Stands in for a terminal in a log file: each state of a bar becomes a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress(title: str | None, total: int, unit: str, done: int = 0) -> tqdm:
    """A bar with the time left. Quick or untitled jobs show none; a log file gets one every half minute."""
    live = sys.stderr.isatty()
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit}",
        disable=title is None or not _is_main(),
        file=sys.stderr if live else _Lines(),
        leave=False,
        delay=1 if live else 10,
        mininterval=0.2 if live else 30,
        maxinterval=60,
        smoothing=0.1,
        dynamic_ncols=live,
    )
