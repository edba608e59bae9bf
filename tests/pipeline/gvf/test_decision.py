"""The pick and its verdict, on policies that share nothing, so that every figure can be worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from prefloop.pipeline.gvf.belief import Belief
from prefloop.pipeline.gvf.decision import decide
from prefloop.pipeline.gvf.figures import JudgeFigures
from prefloop.pipeline.gvf.fresh import OWN, STARTS, FreshVotes, against_start, pairs_for, pooled
from prefloop.pipeline.gvf.study import EvalBatch, Study


def study_of(wins, each, rewards=None, ordered=True, votes=True, apart=3.0):
    """Each policy after the start wins so many of its `each` labels. `wins=None` is no judge."""
    count = len(rewards) if wins is None else len(wins) + 1
    authors, places = np.divmod(np.arange(count * each), each)
    signals = {"length": np.ones(len(authors))}
    if rewards is not None:
        signals["reward"] = np.array(rewards)[authors] + np.where(places % 2, 1.0, -1.0)
    log_probs = np.where(np.eye(count)[authors], 0.0, -np.inf if wins else -apart)
    look = EvalBatch(log_probs, np.full(count, 1 / count), np.arange(len(authors)), signals, {})
    if wins is not None:
        labels = (places < np.array([each // 2, *wins])[authors]).astype(float)
        look = look.labelled(np.ones(len(labels)), np.arange(len(labels)), labels)
    return Study([look], votes=votes, ordered=ordered)


def fresh(wins, scores=None):
    return FreshVotes(np.array(wins, float), -1 - np.arange(len(wins)), np.zeros(len(wins), bool), scores)


def figures_of(study, decision):
    return JudgeFigures(study, study.judge, decision)


def test_an_update_is_the_normal_posterior():
    belief = Belief(np.array([[0, 1.0, 2]]), np.array([[[0, 0, 0], [0, 4.0, 2], [0, 2, 3]]]), np.ones(1))
    after = belief.given(np.array([[0, 1.0, 0]]), np.array([6.0]))
    assert after.mean == pytest.approx([0, 5, 4])
    assert after.covariances[0, 1:, 1:] == pytest.approx(np.array([[0.8, 0.4], [0.4, 2.2]]))

    either = Belief(np.array([[0.0], [2]]), np.array([[[3.0]], [[8]]]), np.array([0.8, 0.2]))
    odds = either.chances * stats.norm.pdf(3, [0, 2], [2, 3])
    assert either.given(np.ones((1, 1)), np.array([3.0])).chances == pytest.approx(odds / odds.sum())


def test_labels_that_separate_nothing_leave_the_pick_to_the_training_and_say_so():
    decision = decide(study_of([5, 6, 7, 6], 10, [0, 0.3, 0.6, 0.8, 1]), "sabcd")
    assert (decision.winner, decision.verified) == (4, False)
    assert "the labels, the reward and the order of training" in decision.reason
    assert "favour it over the start, but not clearly" in decision.reason


@pytest.mark.parametrize(("wins", "winner"), [([24, 32, 20, 6], 2), ([14, 10, 8, 6], 0)])
def test_the_labels_overrule_a_gamed_reward(wins, winner):
    assert decide(study_of(wins, 40, [0, 1, 2, 3, 4]), "sabcd").winner == winner


def test_with_nothing_but_labels_the_best_estimate_is_picked():
    decision = decide(study_of([5, 7, 4], 10, ordered=False), "sabc")
    assert decision.winner == 2 and "best bet by the labels." in decision.reason


@pytest.mark.parametrize(("rewards", "winner"), [([0, 1, 1.5, 2], 3), ([0, 2, 1, -1], 1), ([0, 0, 0, 0], 0)])
def test_without_a_judge_a_reward_that_clearly_rises_is_followed(rewards, winner):
    decision = decide(study_of(None, 40, rewards), "sabc")
    assert (decision.winner, decision.verified) == (winner, False)


@pytest.mark.parametrize(("apart", "winner"), [(9.0, 2), (15.0, 1), (25.0, 0)])
def test_without_a_judge_the_reward_is_believed_less_far_from_the_start(apart, winner):
    study = study_of(None, 40, [0, 1, 2], apart=apart)
    study.looks[0].log_probs[80:, 0] -= 0.5  # the last is the furthest
    assert decide(study, "sab").winner == winner


@pytest.mark.parametrize(("won", "winner", "verified"), [(24, 1, True), (16, 1, False), (8, 0, False)])
def test_fresh_pairs_confirm_doubt_or_overturn_the_pick(won, winner, verified):
    decision = decide(study_of([38], 40), "sa", fresh(np.arange(32) < won))
    assert (decision.winner, decision.verified, decision.separated) == (winner, verified, verified)


def test_the_win_rate_counts_every_vote_and_verifies_what_neither_part_does_alone():
    study, votes = study_of([14], 20), fresh(np.arange(20) < 14)
    assert not decide(study, "sa").verified and votes.interval[0] < 0.5
    decision = decide(study, "sa", votes)
    figures = figures_of(study, decision)
    estimate, *bounds = figures.against_start
    plain = stats.binomtest(28, 40).proportion_ci(method="wilson")
    assert decision.verified and 0.6 < estimate < 0.7  # drawn towards the start's
    assert bounds == pytest.approx(plain, abs=0.015)
    assert figures.unbiased == pytest.approx([0.5, 28 / 40])
    assert figures.values[1] == pytest.approx(figures.against_start)
    assert figures.gaps([(1, 0)])[0] == pytest.approx(figures.against_start - 0.5)
    assert against_start(study.judge, 1, fresh(np.ones(60))).mean == pytest.approx(74 / 80)


def test_fresh_scores_count_for_both_sides():
    """20 scores a side are worth 20 pairs."""
    judge, pairs = study_of([14], 20, votes=False).judge, fresh(np.ones(20), np.tile([1.0, 0], (20, 1)))
    assert against_start(judge, 1, pairs).mean == pytest.approx((0.2 + 1) / 2)
    assert pooled(judge, 1, pairs, OWN).mean == pytest.approx((0.7 + 1) / 2)
    assert pooled(judge, 1, pairs, STARTS).mean == pytest.approx((0.5 + 0) / 2)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("votes", [True, False])
def test_enough_labels_leave_nothing_of_a_prior_that_is_wrong(ordered, votes):
    study = study_of([800, 200, 900, 300], 1000, [0, 1, 2, 3, 4], ordered, votes)
    assert study.belief.mean == pytest.approx([0.5, 0.8, 0.2, 0.9, 0.3], abs=0.01)


def test_an_estimate_stays_in_an_interval_that_the_reward_does_not_move():
    studies = [study_of([2, 2, 2], 12, rewards) for rewards in ([0, 3, 6, 9], [0, -3, -6, -9])]
    for study in studies:
        estimates, low, high = figures_of(study, decide(study, "sabc")).values[2:].T
        plain = stats.binomtest(2, 12).proportion_ci(method="wilson")
        assert (low <= estimates).all() and (estimates <= high).all()
        assert high == pytest.approx(plain.high, abs=0.08)


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e4, 0), (1, 100)])
def test_the_scale_of_a_score_changes_nothing(scale, shift):
    plain = study_of([14, 18, 9], 20, [0, 1, 2, 3], votes=False)
    scaled = replace(plain, looks=[replace(look, labels=scale * look.labels + shift) for look in plain.looks])
    first, second = (figures_of(study, decide(study, "sabc")).values for study in (plain, scaled))
    assert (second - shift) / scale == pytest.approx(first, abs=1e-3)


@pytest.mark.parametrize("score", [0.0, 0.1, 7e3])
def test_a_judge_that_gives_one_score_to_all_verifies_nothing(score):
    study = study_of([0, 0], 20, [0, 1, 2], votes=False)
    study = replace(study, looks=[replace(study.looks[0], labels=np.full(60, score))])
    decision = decide(study, "sab", fresh(np.full(10, 0.5), np.full((10, 2), score)))
    assert not decision.verified and not study.settled and study.is_flat
    assert figures_of(study, decision).values == pytest.approx(score, abs=1e-4)


def scored(means, deviation):
    """16 scores each, around these means, while the reward rises from each policy to the next."""
    study = study_of([0] * (len(means) - 1), 16, np.arange(len(means)), votes=False)
    noise = np.random.default_rng(0).normal(size=(len(means), 16))
    labels = np.array(means)[:, None] + deviation * (noise - noise.mean(1, keepdims=True))
    return replace(study, looks=[replace(study.looks[0], labels=labels.ravel())])


@pytest.mark.parametrize("means", [[0, 2, 1, -30], [0, 2, 1, -3000], [-300, 2, 1, 0]])
def test_one_candidate_that_scores_far_off_does_not_blur_the_others(means):
    study = scored(means, 0.3)
    decision = decide(study, "sabc")
    estimates, low, high = figures_of(study, decision).values.T
    assert (decision.winner, decision.separated) == (1, True)
    assert estimates == pytest.approx(means, abs=0.16)
    assert (high - low).mean() < 1.1 * 2 * stats.t.ppf(0.975, 15) * 0.3 / 4


def test_the_prior_never_picks_a_candidate_that_is_clearly_behind():
    study = study_of([36, 20], 40, [0, 1, 2])
    study.__dict__["belief"] = Belief(np.array([[0.5, 0.7, 0.8]]), np.zeros((1, 3, 3)), np.ones(1))
    assert study.settled and decide(study, "sab").winner == 1
    assert decide(study, "sab", fresh([0, 1] * 4)).winner == 1


@pytest.mark.parametrize("each", [8, 12, 20])
def test_either_side_is_verified_only_if_the_win_rate_that_is_shown_excludes_a_half(each):
    for wins in range(each + 1):
        study = study_of([wins], each)
        decision = decide(study, "sa")
        _, low, high = figures_of(study, decision).against_start
        assert decision.verified == (not low <= 0.5 <= high)


def test_fresh_pairs_without_a_vote_count_for_nothing_and_verify_nothing():
    found = fresh([1, 1, 1, np.nan, np.nan])
    assert found.interval == pytest.approx(stats.binomtest(3, 3).proportion_ci(method="wilson"))
    wins = np.array([1, np.nan, 0.5, 0.5])
    assert FreshVotes(wins, np.arange(4), wins == 0.5).wins.tolist() == [1, 0.5]
    skipped = decide(study_of([19], 20), "sa", fresh([np.nan] * 3))
    assert (skipped.winner, skipped.verified, skipped.fresh) == (1, False, None)
    decision = decide(study_of([12], 20), "sa", fresh([1, np.nan] * 20))
    assert not decision.verified and "pairs without a vote" in decision.reason


@pytest.mark.parametrize(("precision", "risk"), [(0.05, 0.025), (0.1, 0.005), (0.2, 0.01)])
def test_the_pairs_for_a_precision_suffice_for_a_toss_up(precision, risk):
    pairs = pairs_for(precision, risk)
    reach = stats.t.ppf(1 - risk, pairs - 1) * 0.5 / np.sqrt(pairs - 1)
    assert 0.9 * precision < reach <= precision


@pytest.mark.slow
def test_coin_tosses_are_seldom_verified_and_the_pick_is_covered():
    rng = np.random.default_rng(0)
    verified, covered = [], []
    for _ in range(500):
        study = study_of(rng.binomial(10, 0.5, 5).tolist(), 10, np.linspace(0, 1, 6))
        decision = decide(study, "sabcde", fresh(rng.random(20) < 0.5))
        _, low, high = figures_of(study, decision).against_start
        verified.append(decision.verified and decision.winner > 0)
        covered.append(low <= 0.5 <= high)
    assert np.mean(verified) <= 0.05 and np.mean(covered) >= 0.93
