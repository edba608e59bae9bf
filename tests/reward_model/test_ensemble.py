from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModel, AutoTokenizer

from prefloop.data.errors import UserError
from prefloop.data.records import Pair, Prompt, Vote
from prefloop.data.settings import ChatSettings
from prefloop.reward_model.ensemble import plain
from prefloop.reward_model.ensemble.features import FeatureCache
from prefloop.reward_model.ensemble.featurizer import Featurizer
from prefloop.reward_model.ensemble.fitting import Comparisons
from prefloop.reward_model.ensemble.model import RewardEnsemble
from prefloop.reward_model.ensemble.views import Backbone, Embedding, Score
from prefloop.reward_model.pool import margins
from prefloop.reward_model.settings import RewardSettings
from prefloop.reward_model.sources import load_reward, open_view
from prefloop.runtime.hub import locate


def replies(count, seed, fewest=3, most=15):
    rng = np.random.default_rng(seed)
    return [" " + " ".join(rng.choice(tiny.WORDS.split(), rng.integers(fewest, most))) for _ in range(count)]


PROMPTS = [Prompt(row["prompt"]) for row in tiny.prompts(200)]


def votes_by(worth, most=15):
    sides = zip(PROMPTS, replies(200, 0, most=most), replies(200, 1, most=most))
    winners = {1: "a", 0: "tie", -1: "b"}
    return [Vote(Pair(prompt, a, b), winners[np.sign(worth(a) - worth(b))]) for prompt, a, b in sides]


LONGER_WINS = votes_by(len)


def fit(folder, compute, votes, views=(), **settings):
    reading = RewardSettings(members=16, **settings), ChatSettings(), compute
    backbone = Backbone(locate(tiny.save(folder / "backbone")), *reading)
    opened = [open_view(str(name), *reading) for name in views]
    featurizer = Featurizer(backbone, opened, FeatureCache(folder / "features.db"))
    rows = Comparisons.of(votes, featurizer.differences([vote.pair for vote in votes]))
    return RewardEnsemble.fit(featurizer, votes, rows, 0)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory, compute):
    return fit(tmp_path_factory.mktemp("fit"), compute, LONGER_WINS, max_reply_tokens=80)


def pay(ensemble, texts):
    return float(np.mean(ensemble(PROMPTS[: len(texts)], completions=texts, step=1)))


def test_a_liking_for_length_is_paid_but_not_for_repeats_nor_beyond_the_votes(ensemble):
    short = replies(40, 2, 5, 8)
    fuller = pay(ensemble, replies(40, 3, 10, 15)) - pay(ensemble, short)
    assert fuller > 2
    assert pay(ensemble, [reply + reply for reply in short]) <= pay(ensemble, short)
    assert pay(ensemble, [reply[:6] for reply in short]) < pay(ensemble, short)
    assert pay(ensemble, replies(40, 4, 28, 30)) - pay(ensemble, replies(40, 3, 13, 15)) < fuller / 2


def test_a_band_of_lengths_is_paid_best_inside(tmp_path, compute):
    ensemble = fit(tmp_path, compute, votes_by(lambda reply: int(8 <= len(reply.split()) <= 16), most=30))
    below, inside, above = (pay(ensemble, replies(30, 2, *span)) for span in ((1, 6), (10, 14), (20, 40)))
    assert inside > max(below, above) + 2


def test_a_liking_for_brevity_pays_silence_little_more_than_the_shortest_voted_on(tmp_path, compute):
    ensemble = fit(tmp_path, compute, votes_by(lambda reply: -len(reply)))
    brief, usual = pay(ensemble, replies(30, 2, 3, 4)), pay(ensemble, replies(30, 2, 8, 10))
    assert pay(ensemble, [""] * 30) - brief < (brief - usual) / 2


def test_members_are_centred_for_new_prompts(ensemble):
    members = ensemble.members([Prompt(row["prompt"]) for row in tiny.prompts(400)[200:]], replies(200, 5))
    assert members.mean(0).abs().max() < 0.25 * members.std()


def test_equal_texts_get_exactly_equal_scores_in_bf16(ensemble, compute):
    old = ensemble.featurizer.backbone
    coarse = Backbone(
        old.files, old.settings, ChatSettings(), replace(compute, dtype=torch.bfloat16, batch_tokens=64)
    )
    rounded = RewardEnsemble(Featurizer(coarse), ensemble.heads)
    scores = rounded.members(PROMPTS[:7] * 3, replies(7, 3) * 3).view(3, 7, -1)
    assert torch.equal(scores[0], scores[1]) and torch.equal(scores[0], scores[2])
    assert len(scores[0, :, 0].unique()) == 7


RULE = "def f(prompts, responses):\n    return [1000.0 * (len(text) % 3 == 0) for text in responses]\n"


def test_named_views_are_weighed_by_the_votes_and_saved(tmp_path, compute, monkeypatch):
    (tmp_path / "rule.py").write_text(RULE)
    views = [
        f"{tmp_path}/rule.py:f",
        tiny.save(tmp_path / "encoder", "bert"),
        tiny.save(tmp_path / "lm", "llama"),
    ]
    ensemble = fit(tmp_path, compute, votes_by(lambda reply: -(len(reply) % 3 == 0)), views)
    assert [type(view) for view in ensemble.featurizer.views] == [Score, Embedding, Backbone]
    assert ensemble.shares[views[0]] > 0.9
    liked, disliked = ensemble.score(["a film"] * 2, [" good film", " dull story."])
    assert liked > disliked + 2

    ensemble.save(tmp_path / "saved")
    with pytest.raises(UserError, match="PREFLOOP_TRUST_REMOTE_CODE"):
        load_reward(tmp_path / "saved", compute)
    monkeypatch.setenv("PREFLOOP_TRUST_REMOTE_CODE", "1")
    loaded, texts = load_reward(tmp_path / "saved", compute), (PROMPTS[:5], replies(5, 2))
    torch.testing.assert_close(loaded.members(*texts), ensemble.members(*texts))
    torch.testing.assert_close(loaded.training_reward(*texts), ensemble.training_reward(*texts))
    (tmp_path / "rule.py").write_text(RULE.replace("3", "4"))
    with pytest.raises(UserError, match="has changed"):
        load_reward(tmp_path / "saved", compute)


@torch.no_grad()
def test_an_embedding_is_the_encoders_own_mean_state(tmp_path, compute):
    folder = tiny.save(tmp_path, "bert")
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    reply, question = (
        model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        for text in ("good", "a film")
    )
    chat = [{"role": role, "content": text} for role, text in (("system", "dull"), ("user", "a film"))]
    view = open_view(str(folder), RewardSettings(), ChatSettings(), compute)
    found = view.read([(Prompt(chat), "good"), (Prompt("the"), "a long dull story")])[0]
    torch.testing.assert_close(found[:-1], reply / reply.norm(), atol=1e-5, rtol=0)
    assert float(found[-1]) == pytest.approx(float(torch.cosine_similarity(reply, question, 0)), abs=1e-5)


def test_cached_differences_give_the_margins_of_the_scores(ensemble, monkeypatch):
    monkeypatch.setattr("prefloop.reward_model.pool.SLICE", 4)
    pairs = [vote.pair for vote in LONGER_WINS[:9]]
    a = ensemble.members(PROMPTS[:9], [pair.response_a for pair in pairs])
    b = ensemble.members(PROMPTS[:9], [pair.response_b for pair in pairs])
    monkeypatch.delattr(Featurizer, "_with_qualities")  # fitted heads need no built-in replies read
    found = margins(ensemble.featurizer, ensemble.heads.weight, pairs, 0)
    torch.testing.assert_close(found, a - b, atol=1e-3, rtol=0)


def test_cut_texts_are_reported(ensemble):
    prompts = [Prompt("a film"), Prompt("a film"), Prompt("a film " * 200)]
    assert ensemble.truncated(prompts, [" good", " good" * 90, " good"]) == [False, True, True]


def test_a_changed_backbone_is_refused(tmp_path, compute, ranks):
    fit(tmp_path, compute, LONGER_WINS[:1]).save(tmp_path / "reward")
    tiny.save(tmp_path / "backbone", seed=1)
    with pytest.raises(UserError, match="has changed"):
        load_reward(str(tmp_path / "reward"), compute)


def test_texts_come_as_two_lists_of_one_length(ensemble):
    assert ensemble.score([], []) == []
    with pytest.raises(TypeError, match="list"):
        ensemble.score("good", "dull")
    with pytest.raises(ValueError, match="1 prompts and 2 replies"):
        ensemble.score(["a"], ["b", "c"])


def test_many_texts_are_scored_a_slice_at_a_time(ensemble, monkeypatch):
    texts = PROMPTS[:9], replies(9, 2)
    whole, sizes, read = ensemble.members(*texts), [], Featurizer.with_context
    monkeypatch.setattr("prefloop.reward_model.ensemble.model.SLICE", 2)
    monkeypatch.setattr(
        Featurizer, "with_context", lambda self, part: sizes.append(len(part)) or read(self, part)
    )
    torch.testing.assert_close(ensemble.members(*texts), whole, atol=1e-4, rtol=0)
    assert sizes == [4, 4, 1]


@pytest.mark.parametrize(
    "sentence", ["巴黎是法国的首都。", "パリはフランスの首都です。", "ปารีสเป็นเมืองหลวงของฝรั่งเศส "]
)
def test_a_script_without_spaces_has_a_length_a_topic_and_padding(sentence):
    once, thrice = (dict(zip(plain.SCALARS, plain.scalars(sentence, sentence * times))) for times in (1, 3))
    assert once["prompt's words used"] == 1 and once["padding"] == 0 and thrice["padding"] > 0.5
    gained = sum(plain.length_ramps(sentence * 16)) - sum(plain.length_ramps(sentence * 4))
    assert gained == pytest.approx(2 * plain.RAMPS_AN_OCTAVE, abs=0.2)


def test_plain_features_by_hand():
    reply = "Paris is the capital.\n- Paris is the capital!\nSee 2 more:"
    found = dict(zip(plain.SCALARS, plain.scalars("Name the capital of France", reply)))
    expected = {
        "unfinished": 1,
        "ends with a colon": 1,
        "repeated words": 4 / 11,
        "padding": np.log(11 / 7),
        "prompt's words used": 1 / 3,
        "prompt's word pairs used": 1 / 4,
        "words from the prompt": 2 / 11,
        "list items": 1 / 2,
        "line breaks": 2 / 3,
        "questions": 0,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert plain.length_ramps("one two three four") == [1] * 6 + [0] * 24
    assert plain.scalars("", 'He said "done."')[1] == 0 and np.isfinite(plain.scalars("", "")).all()
