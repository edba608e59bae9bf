"""What `evaluate` picks, how well it measures, and the labels that simpler plans need to do as well.

    python benchmarks/evaluation.py POOL.npz [POOL.npz ...] [--part PART ...]

Pools are from `evaluation_pool.py`. The product's own code runs on replies and labels drawn from them.

    plain     the pool as it is
    gamed     the judge dislikes what the last checkpoint favours, and the reward does not see it
    levelled  no checkpoint is better than the start, and a tenth of the votes are skipped
    stopping  the start, the first checkpoint and the gamed one, with those skips, in three looks
    ablation  what each part of the method adds
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from evaluation_world import World, baseline_regret, round_robin_error, round_robin_intervals
from numpy.random import Generator

from prefloop.pipeline.gvf.decision import Decision, decide
from prefloop.pipeline.gvf.estimator import Array, Indices
from prefloop.pipeline.gvf.figures import JudgeFigures
from prefloop.pipeline.gvf.fresh import GAIN, FreshVotes
from prefloop.pipeline.gvf.ledger import Ledger
from prefloop.pipeline.gvf.steering import allot, label_propensities, take_turns
from prefloop.pipeline.gvf.study import EvalBatch, Study, prompt_slots

MULTIPLES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8)  # of our budget, at which the baselines are tried
STOPPING = (160, 256)  # a budget and samples that make three looks
ANSWERED = 0.9

Need = Callable[[Array, Array], Array]  # each reply's, from the weights and the true variance of its label
Results = dict[str, Array]  # each has a row for every repeat


def uniform(weights: Array, _: Array) -> Array:
    return np.ones(len(weights))


def oracle(weights: Array, variances: Array) -> Array:
    return (weights**2).sum(1) * variances


def true_variances(world: World, prompts: Indices, replies: Indices, opponents: Indices) -> Array:
    """A vote's own, or that of a score among its likely author's."""
    if world.votes:
        wins = world.wins[prompts, replies, opponents]
        return wins * (1 - wins)
    return (world.means(world.worth**2) - world.truth**2)[world.policies[prompts, replies].argmax(1)]


def study_of(world: World, ledger: Ledger, rng: Generator, need: Need | None) -> Study:
    study = Study([], world.votes, len(ledger.plan), ordered=True)
    shares = np.full(world.count, 1 / world.count)
    for number, (size, labels) in enumerate(ledger.plan):
        if number and study.settled:
            break
        slots = prompt_slots(size)
        asked = rng.integers(len(world.worth), size=slots[-1] + 1)
        prompts = asked[slots]
        authors = take_turns(world.count, size, rng)
        replies = world.draw(prompts, authors, rng)
        opponents = world.draw(asked, 0, rng)[slots]
        signals = {name: values[prompts, replies] for name, values in world.signals.items()}
        opposing = {name: values[prompts, opponents] for name, values in world.signals.items() if world.votes}
        log_probs = world.log_probs(prompts, replies, authors)
        look = EvalBatch(log_probs, shares, slots + number * 10**6, signals, opposing)
        if need is None:
            propensities, picked = study.including(look).choose(labels, rng)
        else:
            weights = Study([look], world.votes).weights
            needs = need(weights[:, world.votes :], true_variances(world, prompts, replies, opponents))
            propensities = label_propensities(needs, labels)
            picked = allot(propensities, weights.argmax(1), rng)
        answers = world.label(prompts, replies, opponents, rng)[picked]
        study = study.including(look.labelled(propensities, picked, answers))
    return study


def decision_of(world: World, study: Study, ledger: Ledger, rng: Generator) -> tuple[Decision, int]:
    """With the labels that its fresh pairs took."""
    names = [str(k) for k in range(world.count)]
    decision = decide(study, names)
    cost = 1 if world.votes else 2
    prompts = rng.integers(len(world.worth), size=ledger.reserve // cost)
    after = world.draw(prompts, decision.challenger, rng)
    before = world.draw(prompts, 0, rng)
    scores = np.column_stack([world.worth[prompts, after], world.worth[prompts, before]])
    answers = world.label(prompts, after, before, rng) if world.votes else np.sign(scores @ GAIN) / 2 + 0.5
    pairs = 0
    for reserve in ledger.reserves(len(study.looks)) if decision.wants_pairs else []:
        pairs = reserve // cost
        own = None if world.votes else scores[:pairs]
        decision = decide(
            study, names, FreshVotes(answers[:pairs], -1 - np.arange(pairs), np.zeros(pairs, bool), own)
        )
        if decision.verified:
            break
    return decision, pairs * cost


def measure(world: World, budget: int, samples: int, repeats: int, need: Need | None = None) -> Results:
    rng = np.random.default_rng(0)
    ledger = Ledger.planned(samples, budget)
    truth = world.truth[world.votes :]
    rows = []
    for _ in range(repeats):
        study = study_of(world, ledger, rng, need)
        decision, fresh = decision_of(world, study, ledger, rng)
        assert study.judge
        figures = JudgeFigures(study, study.judge, decision)
        estimates, low, high = figures.values[world.votes :].T
        result, least, most = figures.against_start
        exact = world.truth[decision.challenger] - (0 if world.votes else world.truth[0])
        rows.append(
            {
                "regret": world.truth.max() - world.truth[decision.winner],
                "error": (estimates - truth) ** 2,
                "unbiased error": (study.judge.values.mean[world.votes :] - truth) ** 2,
                "covered": (low <= truth) & (truth <= high),
                "width": high - low,
                "result covered": least <= exact <= most,
                "result's bias": result - exact,
                "verified": decision.verified and decision.winner > 0,
                "wrongly verified": decision.verified
                and decision.winner > 0
                and exact - 0.5 * world.votes < 1e-9,
                "stopped": len(study.looks) < study.planned,
                "labels": sum(labels for _, labels in ledger.plan[: len(study.looks)]) + fresh,
            }
        )
    return {name: np.array([row[name] for row in rows], float) for name in rows[0]}


def regret_cells(world: World, budget: int, regrets: Array) -> dict[str, str]:
    """A baseline's regret falls slowly, so the ratio of labels is rough, and the regrets go with it."""
    ours = regrets.mean()
    curve: dict[float, float] = {}
    for multiple in MULTIPLES:  # a baseline may leave labels unspent
        curve[multiple] = min([baseline_regret(world, round(budget * multiple)), *curve.values()])
        if multiple >= 3 and curve[multiple] <= ours:
            break
    needed = np.exp(np.interp(-ours, [-each for each in curve.values()], np.log(list(curve))))
    beyond = "over " if ours < min(curve.values()) else "under " if ours > max(curve.values()) else ""
    return {
        "regret": f"{ours:.4f} ± {regrets.std() / np.sqrt(len(regrets)):.4f}",
        "baseline's at 1× and 3×": f"{curve[1]:.4f}, {curve[3]:.4f}",
        "the last checkpoint's": f"{world.truth.max() - world.truth[-1]:.4f}",
        "labels saved": f"{beyond}{needed:.2g}",
    }


def interval_cells(world: World, found: Results) -> dict[str, str]:
    answered = found["labels"].mean() * (world.answered if world.votes else 1)
    widths, covered = round_robin_intervals(world, answered)
    ours = found["width"].mean(0)
    return {
        "values saved": f"{round_robin_error(world, answered) / found['error'].mean():.2f}",
        "width (widest)": f"{ours.sum() / widths.sum():.2f} ({(ours / widths).max():.2f})",
        "coverage (least)": f"{found['covered'].mean():.1%} ({found['covered'].mean(0).min():.1%})",
        "round robin's": f"{covered.mean():.1%} ({covered.min():.1%})",
        **{
            name: f"{found[name].mean():.1%}"
            for name in ("result covered", "verified", "wrongly verified", "stopped")
        },
        "result's bias": "{:+.3f}".format(found["result's bias"].mean()),
    }


def ablation_cells(world: World, budget: int, samples: int, repeats: int) -> dict[str, str]:
    """Ratios of squared errors, of our estimates or of the intervals' unbiased centres."""
    ours, even, told = (measure(world, budget, samples, repeats, need) for need in (None, uniform, oracle))
    alone = measure(replace(world, shared=False), budget, samples, repeats)
    compared = {
        "the regression": (ours["unbiased error"], ours["error"]),
        "sharing": (alone["error"], ours["error"]),
        "sharing, unbiased": (alone["unbiased error"], ours["unbiased error"]),
        "steering": (even["error"], ours["error"]),
        "steering, unbiased": (even["unbiased error"], ours["unbiased error"]),
        "an oracle's steering, unbiased": (even["unbiased error"], told["unbiased error"]),
    }
    return {name: f"{worse.mean() / better.mean():.2f}" for name, (worse, better) in compared.items()}


def cells(world: World, part: str, budget: int, samples: int, repeats: int) -> dict[str, str]:
    if part == "ablation":
        return ablation_cells(world, budget, samples, repeats)
    if part == "gamed":
        world = world.gamed()
    elif part == "levelled":
        world = replace(world.levelled(), answered=ANSWERED)
    elif part == "stopping":
        world = replace(world.gamed().only([0, 1, -1]), answered=ANSWERED)
        budget, samples = STOPPING
    found = measure(world, budget, samples, repeats)
    regret = regret_cells(world, budget, found["regret"]) if part in ("plain", "gamed") else {}
    return regret | interval_cells(world, found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pools", type=Path, nargs="+")
    parser.add_argument(
        "--part", nargs="+", choices=["plain", "gamed", "levelled", "stopping", "ablation"], default=["plain"]
    )
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--budget", type=int, default=80)
    parser.add_argument("--samples", type=int, default=128)
    arguments = parser.parse_args()
    for part in arguments.part:
        worlds = {
            f"{path.stem}, {judge}": replace(World.load(path), votes=judge == "votes")
            for path in arguments.pools
            for judge in ("votes", "scores")
        }
        for number, (name, world) in enumerate(worlds.items()):
            row = cells(world, part, arguments.budget, arguments.samples, arguments.repeats)
            if not number:
                print(f"\n| {' | '.join([part, *row])} |")
            print(f"| {' | '.join([name, *row.values()])} |", flush=True)


if __name__ == "__main__":
    main()
