"""Running each side of a benchmark in a process of its own, and the machine's matrix-product ceiling."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

HERE = Path(__file__).resolve().parent
CHAT, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SETUP_HELP = "WEIGHTS,MICRO-BATCH[,autocast][,eager][,malloc], such as bfloat16,8 or float32,4,autocast"
MALLOC = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


@dataclass(frozen=True)
class Outcome:
    folder: Path
    steps: list[dict[str, float]]

    def warm(self, name: str) -> float:
        """The mean over all steps but the first, which allocates the optimiser and prepares kernels.

        A lone step stands for itself.
        """
        return fmean(step[name] for step in self.steps[1:] or self.steps)

    @property
    def peak_gb(self) -> float:
        return self.steps[-1]["peak_gb"]

    def __str__(self) -> str:
        work = f"{self.warm('tokens'):.0f} reply tokens and {self.warm('updates'):g} optimiser steps"
        return f"{self.warm('seconds'):.2f} s for {work}, {self.peak_gb:.1f} GB"

    def against(self, peer: "Outcome") -> str:
        ratio = peer.warm("seconds") / self.warm("seconds")
        by_token = ratio * self.warm("tokens") / peer.warm("tokens")
        memory = self.peak_gb / peer.peak_gb
        return f"prefloop is {ratio:.2f}× as fast ({by_token:.2f}× a token) in {memory:.0%} of the memory"


def _run(script: str, scratch: Path, job: dict[str, Any], **variables: str) -> Outcome:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "job.json").write_text(json.dumps(job, default=str))
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    command = [sys.executable, HERE / script, folder]
    done = subprocess.run(command, env=os.environ | quiet | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script} failed:\n{done.stderr[-4000:]}")
    return Outcome(folder, [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()])


def run_ours(scratch: Path, prompts: list[Any], job: dict[str, Any], **variables: str) -> Outcome:
    file = scratch / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return _run("ours.py", scratch, job | {"settings": {"data.prompts": file} | job["settings"]}, **variables)


def run_trl(script: str, scratch: Path, setup: str, job: dict[str, Any]) -> Outcome:
    """`setup` is as `SETUP_HELP` says. `malloc` gives trl the allocator settings of our command."""
    weights, micro_batch, *flags = setup.split(",")
    job = job | {"weights": weights, "micro_batch": int(micro_batch), "autocast": "autocast" in flags}
    job["attention"] = "eager" if "eager" in flags else "sdpa"
    variables = {"ACCELERATE_MIXED_PRECISION": "bf16" if job["autocast"] else "no"}
    if "malloc" in flags:
        variables |= MALLOC
    if script == "trl_ppo.py":
        paths = [str(_last_trl_with_ppo()), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return _run(script, scratch, job, **variables)


def _last_trl_with_ppo() -> Path:
    """Installed apart on first use. It runs on the same torch and transformers as we do."""
    folder = Path(os.environ.get("TRL_FOLDER", HERE.parent / ".venv-trl"), "trl-1.12.0")
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, "trl==1.12.0"], check=True)
    return folder


def fold_head_input(model: Any) -> None:
    """For a peer. Given a slice of the states, torch would copy a frozen head's weight once for each row."""
    model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(),))


def in_bf16() -> bool:
    import torch

    from prefloop.runtime.compute import Compute

    return Compute.detect().dtype == torch.bfloat16


def quickest(setup: str) -> str:
    """With the options that suit this machine. In bf16, a CPU's fused attention is the slower."""
    import torch

    return setup if torch.cuda.is_available() else setup + ",eager" * in_bf16() + ",malloc"


def ceiling() -> float:
    """The best GFLOP/s of a large square product, in the precision that prefloop picks here."""
    import torch

    from prefloop.runtime.compute import Compute

    compute = Compute.detect()
    size = 2048 if compute.device.type == "cpu" else 8192
    matrix, seconds = torch.randn(size, size, dtype=compute.dtype, device=compute.device), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds) / 1e9
