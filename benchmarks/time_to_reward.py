"""Training time until the rollouts are 85% positive within 12 nats: our defaults against trl's GRPO and RLOO.

    python benchmarks/time_to_reward.py OPENINGS [--work distilgpt2|chat]

trl's settings race on the first seed, where a run ends once it cannot win. The winner runs on the others.
"""

import argparse
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import yaml
from peer import CHAT, GPT2, SETUP_HELP, Outcome, in_bf16, quickest, run_ours, run_trl
from sentiment import JUDGE

from prefloop.data.formats.reading import read_prompts
from prefloop.data.records import plain_text

TRL_USUAL = {"replies": 32, "minibatches": 1, "num_generations": 4, "beta": 0.04}


@dataclass(frozen=True)
class Task:
    model: str
    new_tokens: int
    lora: bool  # on both sides
    rates: tuple[float, ...]  # for trl to try, the likeliest first


TASKS = {
    "distilgpt2": Task(GPT2, 20, lora=False, rates=(2e-4, 1e-4, 4e-4)),
    "chat": Task(CHAT, 32, lora=True, rates=(1e-3, 2e-3, 5e-4)),
}


def pairs(texts: list[str]) -> dict[str, Any]:
    """KEY=VALUE, with numbers as numbers."""

    def value(text: str) -> Any:
        return float(text) if "e-" in text and text[0].isdigit() else yaml.safe_load(text)

    return {key: value(text) for key, _, text in (each.partition("=") for each in texts)}


def seconds_to_goal(name: str, outcome: Outcome) -> float:
    """Of the steps. The time in all adds loading the models, and for us sampling the baseline."""
    steps, last = outcome.steps, outcome.steps[-1]
    seconds = sum(step["seconds"] for step in steps)
    updates, tokens = (sum(step[name] for step in steps) for name in ("updates", "tokens"))
    print(
        f"{name}: {'reached' if last['reached'] else 'not reached'} after {seconds:.1f} s",
        f"({last['elapsed']:.1f} s in all), {len(steps)} batches, {updates:g} optimiser steps,",
        f"{tokens:.0f} tokens;",
        f"last batch {last['positive']:.0%} at {last['kl']:.1f} nats",
        flush=True,
    )
    return seconds if last["reached"] else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("openings")
    parser.add_argument("--work", choices=TASKS, default="distilgpt2")
    parser.add_argument("--model", help="in place of the work's own")
    parser.add_argument("--goal", type=float, default=0.85)
    parser.add_argument("--most-kl", type=float, default=12)
    parser.add_argument("--most-steps", type=int, default=100)
    parser.add_argument("--patience", type=float, default=10, help="times our seconds, at which trl stops")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="changes to our defaults")
    parser.add_argument("--trl", nargs="*", help="rivals, such as method=grpo,learning_rate=2e-4,beta=0.1")
    parser.add_argument("--trl-setup", help=SETUP_HELP)
    arguments = parser.parse_args()

    task = TASKS[arguments.work]
    model, prompts = (
        arguments.model or task.model,
        [plain_text(each.content) for each in read_prompts(arguments.openings)],
    )
    if arguments.work == "chat":
        prompts = [[{"role": "user", "content": f"Finish this film review: {text}"}] for text in prompts]
    job = {"goal": [arguments.goal, arguments.most_kl], "steps": arguments.most_steps}
    settings = {"policy.model": model, "policy.max_new_tokens": task.new_tokens, "ppo.critic": "none"}
    settings |= {"ppo.reward_model": JUDGE, "ppo.lora": {} if task.lora else None}
    settings |= pairs(arguments.set)
    rivals = arguments.trl
    if rivals is None:
        rivals = [
            f"method={method},learning_rate={rate}" for rate in task.rates for method in ("grpo", "rloo")
        ]
    # In full tuning, bf16 weights would round small updates away.
    usual = "float32,16" if not in_bf16() else "bfloat16,16" if task.lora else "float32,32,autocast"
    setup = arguments.trl_setup or quickest(usual)

    with tempfile.TemporaryDirectory() as scratch:

        def ours(seed: int) -> float:
            outcome = run_ours(Path(scratch), prompts, job | {"settings": settings | {"seed": seed}})
            return seconds_to_goal(f"prefloop, seed {seed}", outcome)

        def trl(rival: str, seed: int, cap: float) -> float:
            config = (
                TRL_USUAL | {"max_completion_length": task.new_tokens, "seed": seed} | pairs(rival.split(","))
            )
            work = {"model": model, "prompts": prompts, "reward": JUDGE, "lora": task.lora}
            outcome = run_trl(
                "trl_groups.py", Path(scratch), setup, job | work | {"seconds": cap, "config": config}
            )
            return seconds_to_goal(f"trl, {rival}, seed {seed}", outcome)

        our_times = [ours(seed) for seed in arguments.seeds]
        cap, (first, *others), times = arguments.patience * median(our_times), arguments.seeds, {}
        if math.isinf(cap) or not rivals:
            return
        for rival in rivals:
            times[rival] = trl(rival, first, min([cap, *times.values()]))
        best = min(times, key=times.__getitem__)
        theirs = median([times[best], *(trl(best, seed, cap) for seed in others)])
    if math.isinf(theirs):
        print(f"trl did not get there, within the limit on KL and {arguments.patience:g} times our time")
    else:
        print(f"By the medians, prefloop is {theirs / median(our_times):.2f}× as fast as {best}")


if __name__ == "__main__":
    main()
