"""The one clock and counter that every side of a training benchmark reports to. It also ends the process."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

WINDOW = 96  # the last replies, over which a goal must be met


class Recorder:
    """Reads job.json in the folder that the command line names, and writes steps.jsonl there.

    A job ends after its `steps` or `seconds`, or at its `goal`: a share of positive replies within a KL.
    """

    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        self.job: dict[str, Any] = json.loads((self.folder / "job.json").read_text())
        self.rows: list[dict[str, float]] = []
        self.stepped: list[int] = []  # an optimiser's id for each step that it has really taken
        register_optimizer_step_post_hook(lambda optimizer, *_: self.stepped.append(id(optimizer)))
        self.started = self.last = time.perf_counter()

    def begin(self) -> None:
        """Call it once the models are loaded."""
        self.last = time.perf_counter()

    def step(self, replies: int, tokens: float, kl: float, **more: float) -> None:
        """`kl` is in nats a reply. A job with a goal also gives the share that is `positive`."""
        if on_gpu := torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        row = {
            "seconds": now - self.last,
            "elapsed": now - self.started,
            "tokens": tokens,
            "kl": kl,
            "updates": len(self.stepped) / max(1, len(set(self.stepped))),
            "peak_gb": (torch.cuda.max_memory_allocated() if on_gpu else host) / 1e9,
            **more,
        }
        self.rows.append(row)
        self.stepped, self.last = [], now
        reached, lost = self._verdict(-(-WINDOW // replies))
        with (self.folder / "steps.jsonl").open("a") as file:
            print(json.dumps(row | {"reached": reached}), file=file)
        seconds = sum(each["seconds"] for each in self.rows)
        if (
            reached
            or lost
            or len(self.rows) == self.job.get("steps")
            or seconds > self.job.get("seconds", 1e9)
        ):
            os._exit(0)  # so that neither side goes on to save a model

    def _verdict(self, steps: int) -> tuple[bool, bool]:
        """Whether the goal is met, and whether the policy is so far past the limit that it will not be."""
        if "goal" not in self.job or len(self.rows) < steps:
            return False, False
        positive, kl = (fmean(row[name] for row in self.rows[-steps:]) for name in ("positive", "kl"))
        wanted, most_kl = self.job["goal"]
        return positive >= wanted and kl <= most_kl, kl > 3 * most_kl
