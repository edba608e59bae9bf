from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV

from prefloop.reward_model.ensemble.evidence import Evidence
from prefloop.reward_model.ensemble.features import Block
from prefloop.reward_model.ensemble.fitting import Comparisons, fit_posterior
from prefloop.reward_model.ensemble.heads import view_shares
from prefloop.reward_model.ensemble.prior import usual_prior
from prefloop.reward_model.ensemble.regression import (
    Design,
    laplace_draws,
    logistic_modes,
    principal_axes,
    ridge,
    slope_and_curvature,
)

TRUTH = torch.tensor([1.0, -0.7, 0.5, 0.3, 0.0, 0.0])


def simulate(count, truth=TRUTH, seed=0, noisy=True, blocks=None):
    torch.manual_seed(seed)
    difference = 2**0.5 * torch.randn(count, len(truth))
    target = torch.bernoulli((difference @ truth).sigmoid()) if noisy else (difference @ truth > 0).float()
    nobody, blocks = torch.zeros(count, dtype=torch.long), blocks or (Block("one", "states", 0, len(truth)),)
    return Comparisons(
        blocks, difference, target, torch.ones(count), torch.arange(count), nobody, nobody.bool(), nobody == 0
    )


def mean_weight(votes):
    return fit_posterior(votes, 8, 0).mean(1)


def sureness(votes, unseen):
    return float(((unseen.difference @ mean_weight(votes)).sigmoid() - 0.5).abs().mean())


def test_modes_equal_scikit_learn_with_ties_and_weights():
    votes = simulate(200)
    design = Design(votes.difference, *principal_axes(votes.difference))
    inputs = votes.difference @ design.basis
    target, weight = torch.where(torch.arange(200) < 30, 0.5, votes.target), 1.0 + torch.arange(200) % 2
    priors = torch.tensor([0.3, 20.0])
    modes = logistic_modes(design, target, torch.full((200,), 1e-6), weight.repeat(2, 1), priors, 200)
    for mode, prior in zip(modes, priors.tolist()):
        peer = LogisticRegression(C=1 / prior, fit_intercept=False, tol=1e-8)
        shares = torch.cat([weight * target, weight * (1 - target)])
        peer.fit(inputs.repeat(2, 1).double(), [1] * 200 + [0] * 200, sample_weight=shares)
        assert mode.numpy() == pytest.approx(peer.coef_[0], abs=2e-3)


def test_the_evidence_settles_where_a_plain_primal_fit_does():
    votes, kept = simulate(150), torch.arange(150) % 3 > 0
    prior = usual_prior(votes.difference, [Block("a", "states", 0, 3), Block("b", "scores", 3, 6)])
    inputs, group, firmness = prior.inputs(votes.difference), prior.group, prior.firmness
    evidence = Evidence(votes.difference, prior, votes.target, kept[None].float())
    evidence.refine(torch.tensor(1e-6), 60)

    variance, seen = evidence.factors[0, group].double(), inputs[kept].double()
    peer = LogisticRegression(fit_intercept=False, tol=1e-8).fit(seen * variance.sqrt(), votes.target[kept])
    mode = torch.from_numpy(peer.coef_[0]) * variance.sqrt()
    torch.testing.assert_close(evidence.margins[0], inputs @ mode.float(), atol=5e-3, rtol=0)
    prob = (seen @ mode).sigmoid()
    covariance = ((seen.T * prob * (1 - prob)) @ seen + (1 / variance).diag()).inverse()
    expected = (group.bincount(mode**2 + covariance.diag()) + firmness) / (group.bincount() + firmness)
    torch.testing.assert_close(evidence.factors[0], expected.float(), atol=0, rtol=0.01)


def test_the_prior_gives_inputs_and_weights_the_same_margins():
    torch.manual_seed(0)
    states = Block("a", "states", 0, 20, qualities=torch.randn(2, 20))
    blocks = states, Block("b", "scalars", 20, 23), Block("b", "words", 23, 160)
    rows = 2 * torch.randn(50, 160) * torch.rand(160) + torch.randn(50, 1)
    prior = usual_prior(rows, blocks)
    inputs, standard = prior.inputs(rows), torch.randn(len(prior.scale), 4)
    torch.testing.assert_close(inputs @ standard, rows @ prior.weights(standard), atol=1e-4, rtol=0)
    variances = inputs.square().mean(0)
    widest_axes = variances[20 + 3 + 100 : -2]
    assert 0.8 < variances[:20].sum() + widest_axes.sum() <= 1.001
    assert variances[-2:].tolist() == pytest.approx([0.005] * 2, rel=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_few_votes_find_a_known_quality_and_lose_little_to_idle_ones(sign):
    qualities = torch.randn(21, 500, generator=torch.Generator().manual_seed(1))
    truth = sign * 1.2 * qualities[0] / qualities[0].norm()

    unseen = simulate(4000, truth, seed=2)

    def log_loss(known):
        votes = simulate(120, truth, blocks=(Block("one", "states", 0, 500, qualities=known),))
        margins = unseen.difference @ mean_weight(votes)
        return float(torch.nn.functional.binary_cross_entropy_with_logits(margins, unseen.target))

    assert log_loss(qualities[:20]) < log_loss(None) - 0.1
    assert log_loss(qualities[1:]) < log_loss(None) + 0.03


@pytest.mark.parametrize("count", [150, 1200])
@pytest.mark.slow
def test_a_view_that_the_votes_ignore_fades_out(count):
    truth = torch.cat([torch.zeros(400), torch.full((10,), 0.4)])
    apart = Block("noise", "states", 0, 400), Block("signal", "states", 400, 410)
    votes = simulate(count, truth, blocks=apart)
    weight, lumped = fit_posterior(votes, 8, 0), mean_weight(simulate(count, truth))
    assert torch.cosine_similarity(weight.mean(1), truth, 0) > max(
        0.85, torch.cosine_similarity(lumped, truth, 0)
    )
    shares = view_shares(weight, votes)
    assert shares["signal"] > 0.8 and sum(shares.values()) == pytest.approx(1, abs=1e-4)


def test_soft_votes_give_the_margins_that_they_state():
    votes = simulate(400)
    soft = replace(votes, target=(votes.difference @ TRUTH).sigmoid())
    torch.testing.assert_close(mean_weight(soft), TRUTH, atol=0.05, rtol=0)


def test_the_slope_is_the_gradient_of_the_loss_with_lapses():
    margin, target = torch.linspace(-9, 9, 12, requires_grad=True), torch.tensor([0, 0.5, 1] * 4)
    torch.nn.functional.binary_cross_entropy(0.1 + 0.8 * margin.sigmoid(), target, reduction="sum").backward()
    torch.testing.assert_close(
        slope_and_curvature(margin.detach(), target, torch.tensor(0.2))[0], margin.grad
    )


def test_draws_have_the_covariance_of_the_exact_posterior():
    votes = simulate(300, TRUTH[[0, 1, 4, 5]])
    inputs = votes.difference[:, :2] @ torch.tensor([[1.0, 0.6], [0.0, 1.0]])
    grid = torch.cartesian_prod(*[torch.linspace(-2.5, 2.5, 151)] * 2)
    signed = inputs * (2 * votes.target[:, None] - 1)
    exact = (torch.nn.functional.logsigmoid(grid @ signed.T).sum(1) - grid.square().sum(1)).softmax(0)
    _, curvature = slope_and_curvature(inputs @ grid[exact.argmax()], votes.target, torch.tensor(1e-6))
    draws = laplace_draws(
        Design(inputs, torch.eye(2), torch.empty(2)), curvature, 2.0, torch.randn(2, 20_000)
    )
    torch.testing.assert_close(draws.cov(), grid.T.cov(correction=0, aweights=exact), rtol=0.1, atol=0)


@pytest.mark.parametrize("rows", [12, 80])
def test_ridge_equals_scikit_learn(rows):
    torch.manual_seed(0)
    inputs = torch.randn(rows, 20)
    wanted = inputs @ torch.randn(20, 3) + 3 * torch.randn(rows, 3) + 5
    standard = ((inputs - inputs.mean(0)) / inputs.std(0, correction=0)).double()
    peer = RidgeCV(alphas=20 * 4.0 ** np.arange(-2, 6)).fit(standard, wanted)
    weight, bias = ridge(inputs, wanted)
    assert (inputs @ weight + bias).numpy() == pytest.approx(peer.predict(standard), abs=1e-3)


def test_the_true_reward_is_recovered_in_its_own_units():
    torch.testing.assert_close(mean_weight(simulate(4000)), TRUTH, atol=0.08, rtol=0)


def test_votes_that_say_nothing_give_a_model_that_claims_nothing():
    truth = torch.ones(40) / 3
    assert sureness(simulate(400, 0 * truth), simulate(500, truth, seed=1)) < 0.04


def test_few_noiseless_votes_do_as_well_as_a_tuned_logistic_regression():
    size = 1 / torch.arange(1, 301) ** 0.7  # as in an encoder, a few directions hold most of the variance
    torch.manual_seed(0)
    turn = torch.linalg.qr(torch.randn(300, 300)).Q
    votes = simulate(2160, torch.randn(300) * size, noisy=False)
    votes = replace(votes, difference=votes.difference * size @ turn)
    train, test = votes[torch.arange(160)], votes[torch.arange(160, 2160)]
    peers = [
        LogisticRegression(C=c, fit_intercept=False).fit(train.difference, train.target) for c in (1, 100)
    ]
    best = max(peer.score(test.difference, test.target) for peer in peers)
    prob = (test.difference @ mean_weight(train)).sigmoid()
    accuracy = float((prob.round() == test.target).float().mean())
    assert accuracy > best - 0.02
    assert float(torch.maximum(prob, 1 - prob).mean()) == pytest.approx(accuracy, abs=0.06)


@pytest.mark.slow
def test_a_careless_annotator_hardly_turns_the_reward():
    truth = torch.cat([torch.ones(30), torch.zeros(1)])
    votes, careless = simulate(600, truth), torch.arange(600) % 3 == 0
    votes = replace(votes, target=torch.where(careless, torch.rand(600).round(), votes.target))
    named, unnamed = (
        1 - torch.cosine_similarity(mean_weight(replace(votes, annotator=who)), truth, 0)
        for who in (careless.long(), votes.annotator)
    )
    assert named < 0.75 * unnamed


def test_ties_do_not_make_decided_votes_look_closer():
    votes = simulate(4000)
    tied = replace(votes, target=torch.where(torch.arange(4000) % 3 == 0, 0.5, votes.target))
    torch.testing.assert_close(mean_weight(tied), TRUTH, atol=0.12, rtol=0)


def test_a_strong_vote_outweighs_a_plain_one():
    votes = simulate(100, noisy=False)
    both = votes[torch.arange(100).repeat(2)]
    opposed = replace(both, target=torch.cat([votes.target, 1 - votes.target]))
    strong = replace(opposed, weight=torch.tensor([2.0, 1.0]).repeat_interleave(100))
    assert mean_weight(opposed).abs().max() < 1e-4
    assert torch.cosine_similarity(mean_weight(strong), TRUTH, 0) > 0.9


@pytest.mark.parametrize("clusters", [1, 100])
def test_repeated_votes_on_a_pair_do_not_pass_for_skill(clusters):
    votes = simulate(100, torch.zeros(200))
    repeated = replace(votes, cluster=votes.cluster % clusters)[torch.arange(100).repeat_interleave(3)]
    unseen = simulate(500, torch.zeros(200), seed=1)
    assert sureness(repeated, unseen) < 0.15


@pytest.mark.slow
def test_calibration_follows_the_randomly_chosen_votes():
    votes, actively_selected = simulate(6000), torch.arange(6000) >= 2000
    harder = torch.bernoulli((votes.difference @ TRUTH / 3).sigmoid())
    votes = replace(votes, target=torch.where(actively_selected, harder, votes.target))
    assert mean_weight(votes).norm() < 0.6 * TRUTH.norm()
    assert 0.8 < mean_weight(replace(votes, actively_selected=actively_selected)).norm() / TRUTH.norm() < 1.1


def test_members_differ_most_where_no_vote_has_looked():
    votes = simulate(500)
    seen = torch.tensor([1.0, 1, 1, 0, 1, 1])
    spread = fit_posterior(replace(votes, difference=votes.difference * seen), 64, 0).std(1)
    assert spread[3] > 5 * spread[:3].max() > 0


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("kind", ["plain", "ties", "equal replies"])
def test_the_fewest_votes_give_a_modest_model(count, kind):
    votes, unseen = simulate(count, torch.ones(50)), simulate(200, torch.ones(50), seed=1)
    changes = {
        "plain": {},
        "ties": {"target": torch.full((count,), 0.5)},
        "equal replies": {"difference": 0 * votes.difference},
    }
    weight = fit_posterior(replace(votes, **changes[kind]), 8, 0)
    margins = unseen.difference @ weight
    assert margins.mean(1).abs().mean() < 0.5 and 0.1 < margins.std(1).mean() < 5
    if (count, kind) == (1, "plain"):
        assert (votes.difference @ weight.mean(1) > 0) == votes.target
