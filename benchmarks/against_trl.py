"""Win rate against labels at equal KL: our loop, trl's DPO, and trl's reward model with GRPO.

    python benchmarks/against_trl.py PROMPTS [--team tone] [--seeds 3] [--plot FILE.png]

PROMPTS are texts to continue. trl is not run on the fewest labels. Its settings race on the first seed, by
the noiseless judge, and its better method runs on the other seeds. Every adapter is scaled to the same KL.
Each result is cached, so an interrupted run goes on.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from loop import team_config
from matplotlib.figure import Figure
from pool import REPLIES, Pool, pool_parser
from safetensors.torch import load_file, save_file
from teams import TEAMS, a_wins
from trl_preferences import Rows, Scorer, dpo, grpo, reward_model

from prefloop.data.records import digest
from prefloop.pipeline.commands.process import set_up_process
from prefloop.pipeline.run.config_file import load_config
from prefloop.pipeline.run.folder import RunFolder
from prefloop.pipeline.stages.loop import execute
from prefloop.runtime.hub import locate
from prefloop.runtime.policy import load_policy

RECIPE, KL = "quickstart", 8.0
SETTINGS = ["ppo.steps=3", "evaluate.budget=0", "evaluate.samples=8"]  # GRPO draws as many replies
OURS, DPO, GRPO = "prefloop", "trl's DPO", "trl's reward model with GRPO"
GRIDS = {  # of the learning rate and β
    DPO: [(3e-4, 0.1), (1e-3, 0.1), (3e-3, 0.1)],
    GRPO: [(1.5e-3, 0.0), (3e-3, 0.04), (6e-3, 0.04)],
}
TIE = 0.02  # of win rate, about a standard error. Settings so close race again, on the most labels
REWARD_RATES = [3e-5, 1e-4, 3e-4]
Curve = dict[int, float]  # the win rate, by the count of labels


def random_votes(pool: Pool, team: str, count: int, seed: int) -> Rows:
    rng = np.random.default_rng(seed)
    chosen = np.resize(rng.permutation(len(pool.training)), count)
    asked = [pool.training[number] for number in chosen.repeat(2)]
    replies = pool.codec.texts(asked, pool.draw(pool.start, asked, stream=100 + seed))
    worth = TEAMS[team]([prompt.content for prompt in asked], replies) / pool.gap(team)
    return [
        {
            "prompt": asked[2 * row].content,
            "chosen": replies[2 * row + 1 - won],
            "rejected": replies[2 * row + won],
        }
        for row, won in enumerate(a_wins(worth[0::2] - worth[1::2], rng).astype(int))
    ]


def agreement(pool: Pool, team: str, score: Scorer) -> float:
    """A reward's correlation with the noiseless judge, among the replies to each test prompt."""
    prompts, replies = zip(*((prompt.content, reply) for prompt, reply in pool.texts))
    scores = [
        score(prompts[at : at + REPLIES], replies[at : at + REPLIES])
        for at in range(0, len(replies), REPLIES)
    ]
    centred = ((each - each.mean(1, keepdims=True)).ravel() for each in (np.array(scores), pool.worth(team)))
    return float(np.corrcoef(*centred)[0, 1])


def win_rate_at_kl(pool: Pool, team: str, adapter: Path) -> float:
    """Scales the adapter, in place, until it is within a twentieth of `KL`."""
    path = adapter / "adapter_model.safetensors"
    for _ in range(10):
        outcome = pool.measure(load_policy(locate(adapter), pool.compute), team)
        print(f"  {outcome.win_rate:.1%} at {outcome.kl:.1f} nats", flush=True)
        if abs(outcome.kl / KL - 1) < 0.05:
            return outcome.win_rate
        scale = min((KL / max(outcome.kl, 0.1)) ** 0.45, 2)
        weights = load_file(path)
        save_file({name: part * (scale if "lora_B" in name else 1) for name, part in weights.items()}, path)
    raise RuntimeError(f"no scale of {adapter} is {KL} nats from the start")


def main() -> None:
    parser = pool_parser(__doc__)
    parser.add_argument("--team", choices=TEAMS, default="tone")
    parser.add_argument("--labels", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides of the recipe")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    set_up_process()
    team, sizes, changes = options.team, options.labels, SETTINGS + options.set
    recipe, middle = load_config(RECIPE, changes), sizes[1]
    pool = Pool(options.prompts, recipe.policy, options.cache)

    def cached(measure: Callable[..., float], *job: Any) -> float:
        path = pool.folder / f"{digest(team, changes, job)}.json"
        if not path.exists():
            path.write_text(json.dumps(measure(*job)))
        print(*job, path.read_text(), flush=True)
        return json.loads(path.read_text())

    def reward_quality(rate: float) -> float:
        return agreement(pool, team, reward_model(recipe, random_votes(pool, team, middle, 0), rate))

    def win_rate(method: str, choice: tuple[float, ...], labels: int, seed: int) -> float:
        rounds = recipe.labelling.rounds
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "run")
            config = team_config(
                pool, team, RECIPE, out, seed, [*changes, f"labelling.pairs={labels // rounds}"]
            )
            if method == OURS:
                execute("run", config)
                out = RunFolder(out).checkpoint(rounds, RunFolder(out).checkpoint_steps(rounds)[-1])
            elif method == DPO:
                dpo(config, random_votes(pool, team, labels, seed), out, *choice)
            else:
                score = reward_model(config, random_votes(pool, team, labels, seed), reward_rate)
                grpo(config, score, pool.training, out, *choice)
            return win_rate_at_kl(pool, team, out)

    result = partial(cached, win_rate)

    def curve(method: str, choice: tuple[float, ...], seeds: int) -> Curve:
        counts = sizes if method == OURS else sizes[1:]
        return {size: fmean(result(method, choice, size, seed) for seed in range(seeds)) for size in counts}

    def tuned(method: str) -> tuple[float, ...]:
        found = {choice: result(method, choice, middle, 0) for choice in GRIDS[method]}
        close = [choice for choice, rate in found.items() if rate > max(found.values()) - TIE]
        return max(close, key=lambda choice: result(method, choice, sizes[-1], 0))

    curves = {
        OURS: curve(OURS, (), options.seeds)
    }  # first, since trl leaves accelerate set up in its own way
    reward_rate = max(REWARD_RATES, key=partial(cached, reward_quality))
    choices = {method: tuned(method) for method in GRIDS}
    curves |= {method: curve(method, choice, 1) for method, choice in choices.items()}
    better = max(choices, key=lambda method: sum(curves[method].values()))
    curves[better] = curve(better, choices[better], options.seeds)
    print(json.dumps({"settings": choices, "reward model's rate": reward_rate, "better": better, **curves}))
    if options.plot:
        plot(curves, options.plot)


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Labels", ylabel=f"Win rate against the start at {KL:g} nats, %"
    )
    for method, curve in curves.items():
        axes.plot(list(curve), [100 * rate for rate in curve.values()], "o-", label=method)
    axes.set_xticks(list(curves[OURS]), map(str, curves[OURS]))
    axes.set_ylim(50, 100)
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main()
