"""Makes a pool for `evaluation.py` from a finished run.

    python benchmarks/evaluation_pool.py RUN_DIR TEAM POOL.npz

The start and each checkpoint answer the same held-out prompts. Every reply is scored under all of them, by
the run's reward model, and by the noiseless judge of a team in `teams.py`.
"""

import argparse
import time

import numpy as np
from teams import TEAMS

from prefloop.pipeline.gvf.sampling import CandidateSampler
from prefloop.pipeline.run.config_file import load_config
from prefloop.pipeline.stages.context import Options, Run
from prefloop.pipeline.stages.evaluate import evaluator_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("team", choices=TEAMS)
    parser.add_argument("pool")
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--replies", type=int, default=4, help="by each candidate to each prompt")
    arguments = parser.parse_args()
    run = Run(load_config(arguments.run, ["evaluate.budget=0"]), Options(dry_run=True))
    evaluator = evaluator_for(run)
    prompts = evaluator.prompts[: arguments.prompts]
    count = len(evaluator.candidates)
    places, rows = np.divmod(np.arange(len(prompts) * count * arguments.replies), count * arguments.replies)

    sampler = CandidateSampler(evaluator.candidates, run.compute, run.ranks)
    replies, log_probs = sampler.shared(prompts, places.tolist(), (rows % count).tolist(), (0,))
    evaluator.proxies.measure(prompts, replies)
    worth = TEAMS[arguments.team]([prompts[place].content for place in places], replies.texts)
    columns: dict[str, np.ndarray] = {
        name: np.reshape(values, (len(prompts), -1)) for name, values in replies.signals.items()
    }
    columns["worth"] = worth.reshape(len(prompts), -1)
    columns["log_probs"] = np.array(log_probs, float).reshape(len(prompts), -1, count)
    np.savez_compressed(arguments.pool, allow_pickle=False, **columns)
    print(f"{len(places)} replies by {', '.join(evaluator.names)}; {time.process_time():.0f} core-seconds")


if __name__ == "__main__":
    main()
