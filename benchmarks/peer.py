"""Running our command and trl's PPO in processes of their own, and the machine's matrix-product ceiling."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Outcome:
    steps: list[dict[str, float]]
    peak_gb: float


def trl_python() -> Path:
    """trl 1.12.0, its last release with PPO, installed apart from the product on first use."""
    folder = Path(os.environ.get("TRL_VENV", HERE.parent / ".venv-trl"))
    if not list(folder.glob("lib/*/site-packages/trl-1.12.0.dist-info")):
        import torch
        import transformers

        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        same = [f"torch=={torch.__version__.partition('+')[0]}", f"transformers=={transformers.__version__}"]
        subprocess.run([folder / "bin/pip", "install", "--quiet", "trl==1.12.0", *same], check=True)
    return folder / "bin/python"


def _run(command: list[Any], log: Path, **variables: str) -> Outcome:
    process = subprocess.Popen(
        command, stdout=sys.stderr, env=os.environ | {"BENCHMARK_FOLDER": str(log.parent), **variables}
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[:4]} failed")
    return Outcome([json.loads(line) for line in log.read_text().splitlines()], usage.ru_maxrss / 2**20)


def run_ours(folder: Path, settings: dict[str, Any]) -> Outcome:
    overrides = [f"{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "prefloop.pipeline", "ppo", "default", f"run_dir={folder}", *overrides]
    return _run(command, folder / "metrics.jsonl")


def run_trl(folder: Path, job: dict[str, Any]) -> Outcome:
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(job))
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    if job["precision"] == "autocast":
        variables["ACCELERATE_MIXED_PRECISION"] = "bf16"  # trl's `bf16=True` does not turn it on for a CPU
    return _run([trl_python(), HERE / "trl_ppo.py", folder], folder / "metrics.jsonl", **variables)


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
