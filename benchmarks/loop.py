"""A recipe's whole loop against a simulated team, and the result's win rate on prompts that it never saw.

    python benchmarks/loop.py PROMPTS TEAM RUN_DIR [KEY=VALUE…] [--recipe people] [--ceiling]

Votes are noisy, and the win rate is by the noiseless judge. `--ceiling` trains on that judge, with no labels.
The result is the policy that `evaluate` recommends. `--every` measures each checkpoint in its place, and
says how much of the peak gain the last keeps.
"""

import json
import statistics
import time
from pathlib import Path
from typing import Any

from pool import Outcome, Pool, pool_parser
from teams import TEAMS, breaks_length_rule

from prefloop.data.files import read_json
from prefloop.pipeline.commands.process import set_up_process
from prefloop.pipeline.run.config import Config
from prefloop.pipeline.run.config_file import load_config
from prefloop.pipeline.run.folder import RunFolder
from prefloop.pipeline.stages.loop import execute
from prefloop.runtime.hub import locate
from prefloop.runtime.policy import load_policy

JUDGE = """import teams

noisy = teams.labeller({team!r}, {gap!r}, {seed!r})


def noiseless(prompts, responses):
    return teams.TEAMS[{team!r}](prompts, responses)
"""


def inputs_of(run_dir: Path) -> Path:
    return run_dir.with_name(f"{run_dir.name}-inputs")


def team_config(pool: Pool, team: str, recipe: str, run_dir: Path, seed: int, overrides: list[str]) -> Config:
    """The recipe on the pool's training prompts, with the team as its labeller."""
    inputs = inputs_of(run_dir)
    inputs.mkdir(parents=True, exist_ok=True)
    (inputs / "judge.py").write_text(JUDGE.format(team=team, gap=pool.gap(team), seed=seed))
    rows = (json.dumps({"prompt": prompt.content}) + "\n" for prompt in pool.training)
    (inputs / "prompts.jsonl").write_text("".join(rows))
    named = [f"data.prompts={inputs}/prompts.jsonl", f"labelling.labeller={inputs}/judge.py:noisy"]
    return load_config(recipe, [f"run_dir={run_dir}", f"seed={seed}", *named, *overrides])


def figures(outcome: Outcome) -> dict[str, Any]:
    return {
        "win_rate": round(outcome.win_rate, 3),
        "gain": round(outcome.gain, 2),
        "kl": round(outcome.kl, 1),
        "median_words": statistics.median(len(reply.split()) for reply in outcome.replies),
        "outside_25_to_60_words": round(statistics.fmean(map(breaks_length_rule, outcome.replies)), 3),
    }


def main() -> None:
    parser = pool_parser(__doc__)
    parser.add_argument("team", choices=TEAMS)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipe", default="people")
    parser.add_argument("--ceiling", action="store_true")
    parser.add_argument("--every", action="store_true")
    options = parser.parse_intermixed_args()
    set_up_process()
    team = options.team
    pool = Pool(options.prompts, load_config(options.recipe, options.overrides).policy, options.cache)
    inputs = inputs_of(options.run_dir)
    direct = ["labelling.labeller=null", f"ppo.reward_model={inputs}/judge.py:noiseless"] * options.ceiling
    config = team_config(
        pool, team, options.recipe, options.run_dir, options.seed, direct + options.overrides
    )
    began = time.process_time()
    execute("run", config)
    print(json.dumps({"team": team, "core_minutes": round((time.process_time() - began) / 60, 1)}))

    def measured(path: Path, **about: Any) -> Outcome:
        outcome = pool.measure(load_policy(locate(path), pool.compute), team)
        print(json.dumps(about | figures(outcome)), flush=True)
        return outcome

    folder = RunFolder(options.run_dir)
    if options.every:
        outcomes = [
            measured(folder.checkpoint(number, step), round=number, step=step)
            for number in range(1, config.labelling.rounds + 1)
            for step in folder.checkpoint_steps(number)
        ]
        result = outcomes[-1]
        print(json.dumps({"kept": round(result.gain / max(each.gain for each in outcomes), 2)}))
    else:
        result = measured(folder.policy, policy=read_json(folder.evaluation)["recommended"])
    replies = [{"prompt": prompt.content, "reply": text} for prompt, text in zip(pool.test, result.replies)]
    (inputs / "replies.json").write_text(json.dumps(replies, indent=1))
    print(f"its replies are in {inputs / 'replies.json'}")


if __name__ == "__main__":
    main()
