"""The estimator and its steering, on worlds small enough to enumerate."""

from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from prefloop.pipeline.gvf import steering
from prefloop.pipeline.gvf.decision import decide
from prefloop.pipeline.gvf.estimator import (
    contributions,
    corrected,
    effective_size,
    mixture_weights,
)
from prefloop.pipeline.gvf.figures import JudgeFigures
from prefloop.pipeline.gvf.regression import Regression
from prefloop.pipeline.gvf.study import EvalBatch, Study, plan_looks, prompt_slots
from prefloop.reward_model.metrics.statistics import clustered_means

POLICIES = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]).T  # [replies, policies]
WORTH = np.array([1.0, -2.0, 5.0])


def test_weights_are_worked_by_hand_and_survive_long_replies():
    log_probs = np.array([np.log([0.3, 0.1]) - 2000, [-np.inf, -5.0]])
    assert mixture_weights(log_probs, np.array([0.25, 0.75])) == pytest.approx(
        np.array([[2, 2 / 3], [0, 4 / 3]])
    )


def test_the_mean_over_every_possible_sample_is_the_true_value():
    shares, clusters, mean = np.array([0.3, 0.7]), np.array([0, 0, 1, 1, 2, 2]), 0
    for replies in map(list, product(range(3), repeat=6)):
        weights = mixture_weights(np.log(POLICIES[replies]), shares)
        terms = contributions(weights, WORTH[replies], clusters, WORTH[replies])
        mean += (POLICIES @ shares)[replies].prod() * terms.mean(0)
    assert mean == pytest.approx(WORTH @ POLICIES, abs=1e-9)


def test_a_misleading_prediction_adds_no_bias_over_every_choice_of_labels():
    truth, propensities = np.array([1.0, -2, 5, 0, 3]), np.array([0.2, 0.5, 0.9, 0.4, 0.6])
    log_probs, clusters, mean = np.log(POLICIES[[0, 1, 2, 0, 1]]), np.array([0, 0, 1, 2, 3]), 0
    weights = mixture_weights(log_probs, np.full(2, 0.5))
    regression = Regression.build(
        log_probs, weights, clusters, {"reward": np.array([9.0, 3, -4, 0, 7])}, True
    )
    for asked in product([False, True], repeat=5):
        labels = np.where(asked, truth, np.nan)
        prob = np.where(asked, propensities, 1 - propensities).prod()
        predictions = regression.predictions(labels) if any(asked) else np.zeros(5)
        mean += prob * corrected(predictions, labels, propensities)
    assert mean == pytest.approx(truth)


def test_policies_that_share_nothing_get_the_means_of_their_own_replies():
    authors, values = np.arange(12) % 3, np.arange(12.0) ** 2
    weights = mixture_weights(np.where(np.eye(3)[authors], 0, -np.inf), np.full(3, 1 / 3))
    found = contributions(weights, values, np.arange(12)).mean(0)
    assert found == pytest.approx([values[k::3].mean() for k in range(3)])
    assert effective_size(weights) == pytest.approx(4)


def test_copies_of_a_reply_in_one_cluster_count_once():
    values = np.array([0.0, 1, 1, 0, 1, 0, 0.2, 0.9])
    low, high = clustered_means(values.repeat(5)[:, None], np.arange(8).repeat(5)).bounds()
    assert (low[0], high[0]) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_labels_go_by_the_root_of_need_and_each_stratum_gets_its_due():
    propensities = steering.label_propensities(np.array([0, 1, 4, 9, 16, 1e4]), 3)
    assert propensities == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])

    rng, strata = np.random.default_rng(0), np.array([0, 0, 1, 1, 0, 2])
    draws = [steering.allot(propensities, strata, rng) for _ in range(4000)]
    assert all(sorted(strata[picked]) == [0, 1, 2] for picked in draws)
    assert np.bincount(np.concatenate(draws)) / 4000 == pytest.approx(propensities, abs=0.025)


def test_authors_take_turns_and_no_place_belongs_to_one():
    rng = np.random.default_rng(0)
    authors = np.array([steering.take_turns(3, 7, rng) for _ in range(1000)])
    assert (np.sort(authors[:, :6].reshape(-1, 3)) == [0, 1, 2]).all()
    assert np.eye(3)[authors].mean(0) == pytest.approx(1 / 3, abs=0.05)


def simulate(policies, worth, proxy, replies, labels, rng):
    """Looks with early stopping, on prompts that each add an offset to a noisy score."""
    plan, count = plan_looks(replies, labels), policies.shape[1]
    study = Study([], votes=False, planned=len(plan))
    for number, (size, labels) in enumerate(plan):
        if number and study.settled:
            break
        shares, slots = np.full(count, 1 / count), prompt_slots(size)
        said = (policies.cumsum(0)[:-1, steering.take_turns(count, size, rng)] < rng.random(size)).sum(0)
        scores = worth[said] + 0.5 * rng.normal(size=size)[slots] + 0.5 * rng.normal(size=size)
        look = EvalBatch(np.log(policies[said]), shares, slots + 1000 * number, {"reward": proxy[said]}, {})
        propensities, picked = study.including(look).choose(labels, rng)
        study = study.including(look.labelled(propensities, picked, scores[picked]))
    return study


@pytest.fixture
def drifting():
    """Five policies that move ever further along one feature of 200 replies."""
    rng = np.random.default_rng(1)
    feature = rng.normal(size=200)
    return softmax(feature[:, None] * np.arange(5) * 0.6, axis=0), feature, rng


@pytest.mark.slow
def test_intervals_cover_the_truth_under_a_gamed_proxy_and_beat_round_robin(drifting):
    policies, feature, rng = drifting
    worth = 1.2 * feature - 0.6 * feature**2 * (feature > 0)
    truth, covered, errors = worth @ policies, [], []
    for _ in range(200):
        study = simulate(policies, worth, feature, 360, 90, rng)
        estimates, low, high = JudgeFigures(study, study.judge, decide(study, "sabcd")).values.T
        covered.append((low <= truth) & (truth <= high))
        errors.append((estimates - truth) ** 2)
    assert 0.93 <= np.mean(covered) <= 0.975
    round_robin = (worth**2 @ policies - truth**2 + 0.5).mean() / (90 / 5)
    assert round_robin / np.mean(errors) > 2


@pytest.mark.slow
@pytest.mark.parametrize(("replies", "labels"), [(20, 6), (64, 24), (256, 96)])
def test_where_no_candidate_is_better_hardly_any_is_verified(drifting, replies, labels):
    policies, feature, rng = drifting
    studies = [simulate(policies, 0 * feature, feature, replies, labels, rng) for _ in range(200)]
    decisions = [decide(study, "sabcd") for study in studies]
    assert np.mean([decision.verified and decision.winner != 0 for decision in decisions]) <= 0.07


def test_unanimous_votes_leave_an_interval():
    look = EvalBatch(np.zeros((10, 2)), np.full(2, 0.5), np.arange(10), {}, {})
    look = look.labelled(np.ones(10), np.arange(10), np.ones(10))
    assert Study([look], votes=True).judge.values.bounds()[0][1] < 0.9
