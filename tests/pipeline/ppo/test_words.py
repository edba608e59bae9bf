import pytest
import torch

from prefloop.pipeline.ppo.words import word_advantages, word_features

NAN = float("nan")
STRETCHES = torch.tensor([0] * 4 + [1] * 16)


def test_each_new_word_is_scored_once_and_matched_with_the_prompt():
    calls = []

    def score(words):
        calls.append(words)
        return torch.tensor([float(len(word)) for word in words])

    replies = [["Cats", " are", " cats", ".", "<|end|>"], [" are", " है"], ["\n"]]
    found = word_features(replies, [["Why", " cats", "?"], ["है"], []], score)
    wanted = [[[4, 1], [4, 0], [NAN, 0], [NAN, 0], [NAN, 0]], [[4, 0], [3, 1]], [[NAN, 0]]]
    torch.testing.assert_close(found, [torch.tensor(each).float() for each in wanted], equal_nan=True)
    assert calls == [["Cats", " are", " है"]]


def advantages(features, worth):
    changes = torch.stack([worth[:, :4].sum(1), worth[:, 4:].sum(1)], 1)
    return torch.stack(word_advantages(list(features), [STRETCHES] * len(features), changes))


@pytest.mark.parametrize(("feature", "slope"), [(0, 1.0), (1, -300.0)])
def test_a_token_gets_its_own_worth_times_the_root_of_its_stretch(feature, slope):
    torch.manual_seed(0)
    features = torch.randn(2000, 20, 2)
    worth = slope * features[:, :, feature]
    found = advantages(7 + 0.01 * features, worth + 5)
    wanted = worth * torch.tensor([2.0, 4.0])[STRETCHES]
    assert (found - wanted).std() < 0.05 * wanted.std()


def test_features_that_explain_nothing_get_next_to_no_credit():
    torch.manual_seed(0)
    found = [advantages(torch.randn(64, 20, 2), torch.randn(64, 20)) for _ in range(30)]
    assert torch.stack(found)[:, :, :4].square().mean() < 0.01 * 4


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("score", [NAN, 3.0])
def test_few_replies_no_words_and_equal_rewards_give_no_credit(count, score):
    features = torch.tensor([score, 0]).expand(count, 20, 2)
    assert not advantages(features, torch.ones(count, 20)).any()


def test_a_large_batch_gives_the_same_credit_every_time_on_several_threads():
    torch.manual_seed(0)
    features = torch.randn(7, 3001, 2)
    stretches = [torch.arange(3001) // 1001] * 7
    changes = torch.stack([part[:, :, 0].sum(1) for part in features.split(1001, 1)], 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        first, *others = (torch.cat(word_advantages(list(features), stretches, changes)) for _ in range(30))
    finally:
        torch.set_num_threads(threads)
    assert first.any() and all(map(first.equal, others))
