"""GVFExplorer against tuned baselines on 20 × 20 grids.

    python benchmarks/gvf_explorer.py curves   # a table of final errors, and the error curves
    python benchmarks/gvf_explorer.py speed    # 25 seeds of setting B on one core

Every method gets its best final step size for Q, chosen on seeds that are not used for the result.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from prefloop.pipeline.tabular.examples import gvf_setting
from prefloop.pipeline.tabular.explorer import Behaviour, Learner, Rule
from prefloop.pipeline.tabular.mdp import Floats


class Method(NamedTuple):
    name: str
    behaviour: Behaviour
    importance_sampling: bool = False


class Setting(NamedTuple):
    title: str
    tuning_seeds: int = 4
    seeds: int = 25


class Result(NamedTuple):
    alpha_q: float
    errors: Floats  # [seeds, checkpoints]


METHODS = (
    Method("GVFExplorer", "explorer"),
    Method("Round robin", "round_robin"),
    Method("Mean of targets", "mean"),
    Method("Uniform", "uniform"),
    Method("GVFExplorer, importance sampling", "explorer", importance_sampling=True),
)
SETTINGS = {
    "A": Setting("one goal"),
    "B": Setting("two goals"),
    "C": Setting("opposed policies"),
    "D": Setting("40 GVFs", tuning_seeds=1, seeds=4),  # a step costs ten times as much here
    "drift": Setting("a drifting goal"),
}
STEP_SIZES = (0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.6, 0.95)
CHECKPOINTS = 40


def error_curves(
    learner: Learner, method: Method, alpha_q: float, steps: int, seeds: Iterable[int]
) -> Floats:
    rule = Rule(alpha_q, decay_steps=steps // 4, importance_sampling=method.importance_sampling)
    runs = [learner.run(method.behaviour, steps, rule, checkpoints=CHECKPOINTS, seed=seed) for seed in seeds]
    return np.array([run.errors for run in runs])


def tuned_result(learner: Learner, method: Method, setting: Setting, steps: int) -> Result:
    tuning_seeds = range(setting.seeds, setting.seeds + setting.tuning_seeds)
    finals = [error_curves(learner, method, alpha, steps, tuning_seeds)[:, -1].mean() for alpha in STEP_SIZES]
    best = STEP_SIZES[np.nanargmin(finals)]
    return Result(best, error_curves(learner, method, best, steps, range(setting.seeds)))


def compare(name: str, steps: int) -> list[Result]:
    """One result for each of METHODS."""
    print(f"setting {name}", file=sys.stderr)
    learner = Learner(*gvf_setting(name))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda method: tuned_result(learner, method, SETTINGS[name], steps), METHODS))


def print_table(results: dict[str, list[Result]]) -> None:
    """Mean final error ± its standard error, with the chosen step size in brackets."""

    def cell(result: Result) -> str:
        final = result.errors[:, -1]
        return f"{final.mean():.3g} ± {final.std(ddof=1) / len(final) ** 0.5:.2g} ({result.alpha_q})"

    print("| Setting | " + " | ".join(method.name for method in METHODS) + " |")
    print("|---" * (1 + len(METHODS)) + "|")
    for name, row in results.items():
        print(f"| {name} | " + " | ".join(map(cell, row)) + " |")


def plot(results: dict[str, list[Result]], steps: int, path: Path) -> None:
    figure = Figure(figsize=(2.2 * len(results) + 0.6, 3.1), layout="constrained")
    axes = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    millions = np.linspace(0, steps / 1e6, CHECKPOINTS + 1)[1:]
    for ax, (name, row) in zip(axes, results.items()):
        for method, result in zip(METHODS, row):
            ax.semilogy(millions, result.errors.mean(axis=0), label=method.name, linewidth=1.3)
        ax.set_title(f"{name}: {SETTINGS[name].title}", fontsize=10)
        ax.set_xlabel("million steps")
        ax.grid(alpha=0.3)
    axes[0].set_ylabel("mean squared error")
    axes[0].set_ylim(bottom=0.5 * min(r.errors.mean(axis=0).min() for row in results.values() for r in row))
    axes[0].set_ylim(top=1e4)  # importance sampling can go far higher while the step size is near 1
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def report_speed(steps: int) -> None:
    """The clock covers the exact solves and numba's compilation too."""
    seeds, began = SETTINGS["B"].seeds, time.perf_counter()
    error_curves(Learner(*gvf_setting("B")), METHODS[0], Rule().alpha_q, steps, range(seeds))
    seconds = time.perf_counter() - began
    print(f"{seeds} seeds × {steps:,} steps: {seconds:.1f} s, {seeds * steps / seconds:,.0f} steps a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["curves", "speed"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/gvf_explorer.png"))
    args = parser.parse_args()
    if args.task == "speed":
        report_speed(args.steps)
    else:
        results = {name: compare(name, args.steps) for name in args.settings}
        print_table(results)
        plot(results, args.steps, args.plot)


if __name__ == "__main__":
    main()
