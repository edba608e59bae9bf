"""Which view a model gives, what it reads, and what odd texts and scores do to a fit."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from prefloop.data.errors import UserError
from prefloop.data.records import Pair, Prompt, Vote
from prefloop.data.settings import ChatSettings
from prefloop.data.templates import on_date
from prefloop.reward_model.ensemble.features import FeatureCache
from prefloop.reward_model.ensemble.featurizer import Featurizer
from prefloop.reward_model.ensemble.fitting import Comparisons
from prefloop.reward_model.ensemble.model import RewardEnsemble
from prefloop.reward_model.ensemble.qualities import contrasts
from prefloop.reward_model.ensemble.views import Backbone, Embedding, Score
from prefloop.reward_model.settings import RewardSettings
from prefloop.reward_model.sources import load_ensemble, open_view
from prefloop.runtime.hub import locate

WORDS = tiny.WORDS.split()
VOTES = [
    Vote(Pair(Prompt(f"{first} film"), f" {first} good", f" {second}"), "a")
    for first, second in zip(WORDS, WORDS[::-1])
]
TEXTS = [Prompt("a film")] * 2, [" good but very dull and not great", " bad"]


@pytest.fixture
def featurize(tmp_path, compute):
    backbone = locate(tiny.save(tmp_path / "backbone"))

    def featurize(*views, **settings):
        reading = RewardSettings(members=8, **settings), ChatSettings(), compute
        opened = [open_view(str(name), *reading) for name in views]
        return Featurizer(Backbone(backbone, *reading), opened, FeatureCache(tmp_path / "features.db"))

    return featurize


def fit(featurizer, votes=VOTES):
    rows = Comparisons.of(votes, featurizer.differences([vote.pair for vote in votes]))
    return RewardEnsemble.fit(featurizer, votes, rows, 0)


def function(folder, score):
    (folder / "view.py").write_text(f"def f(prompts, responses): return [{score} for text in responses]")
    return f"{folder}/view.py:f"


@pytest.mark.parametrize(
    ("architecture", "settings", "kind"),
    [
        ("modernbert", {}, Embedding),
        ("canine", {}, Embedding),
        ("t5", {}, Embedding),
        ("gemma3_text", {"use_bidirectional_attention": True}, Embedding),
        ("llama", {"is_causal": False}, Embedding),
        ("gemma3_text", {}, Backbone),
        ("mistral3", {}, Backbone),
        ("mamba", {}, Backbone),
        ("bert", {"is_decoder": True}, Backbone),
        ("llama", {"architectures": ["LlamaForScore"]}, Score),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, Score),
    ],
    ids=str,
)
def test_a_model_gives_the_view_of_its_kind(tmp_path, compute, architecture, settings, kind):
    AutoConfig.for_model(architecture, **settings).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"\x02" + bytes(7) + b"{}")
    assert type(open_view(str(tmp_path), RewardSettings(), ChatSettings(), compute)) is kind


@torch.no_grad()
def test_an_adapter_with_a_head_gives_its_score(tmp_path, featurize):
    base = tiny.save(tmp_path / "base", "llama")
    body = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    tuned = get_peft_model(body, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    (view,) = featurize(tmp_path / "adapter").views
    wanted = tuned(torch.tensor([tiny.tokenizer().encode("the film")])).logits
    torch.testing.assert_close(view.read([(Prompt("the"), " film")]), wanted, atol=1e-4, rtol=0)


def test_an_encoder_reads_within_the_limits_and_is_cached_by_them(tmp_path, featurize):
    encoder = tiny.save(tmp_path / "encoder", "bert", AutoModel, words=tiny.tokenizer(bos=True))
    long = [(Prompt(" the story is very dull"), " a film we saw but not good")]
    short = [(Prompt(" very dull"), " a not good")]
    wide, narrow = featurize(encoder), featurize(encoder, max_prompt_tokens=3, max_reply_tokens=4)
    (wide_view,), (narrow_view,) = wide.views, narrow.views
    assert not torch.allclose(wide.cache.read(wide_view, long), wide_view.read(short))
    torch.testing.assert_close(narrow.cache.read(narrow_view, long), wide_view.read(short))


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_a_loaded_view_is_shared_only_if_it_reads_alike(tmp_path, compute, featurize, architecture):
    model = tiny.save(tmp_path / "view", architecture)
    ensemble = fit(featurize(model, max_reply_tokens=3))
    ensemble.save(tmp_path / "saved")
    loaded = load_ensemble(tmp_path / "saved", compute, featurize(model))
    torch.testing.assert_close(loaded.members(*TEXTS), ensemble.members(*TEXTS), atol=1e-4, rtol=0)
    again = load_ensemble(tmp_path / "saved", compute, ensemble.featurizer)
    assert again.featurizer.views == ensemble.featurizer.views


def test_a_view_whose_template_writes_the_date_keeps_that_of_the_fit(tmp_path, compute, featurize):
    words = tiny.tokenizer(chat=True)
    words.chat_template = "{{ strftime_now('%d %B %Y') }}" + words.chat_template
    with on_date("2020-02-02"):
        ensemble = fit(featurize(tiny.save(tmp_path / "dated", "llama", words=words)))
    ensemble.save(tmp_path / "saved")
    loaded = load_ensemble(tmp_path / "saved", compute)
    torch.testing.assert_close(loaded.members(*TEXTS), ensemble.members(*TEXTS), atol=1e-4, rtol=0)
    assert load_ensemble(tmp_path / "saved", compute, ensemble.featurizer).featurizer.backbone is (
        ensemble.featurizer.backbone
    )


@pytest.mark.parametrize("score", ["1e9", "-1000 * ('very dull' in text)"])
def test_a_score_that_no_voted_pair_differs_in_changes_nothing(tmp_path, featurize, score):
    ensemble = fit(featurize(function(tmp_path, score)))
    found = ensemble.members(*TEXTS)
    ensemble.featurizer = featurize(function(tmp_path, "0"))
    assert torch.equal(found, ensemble.members(*TEXTS))


@pytest.mark.parametrize("scale", ["1e-12", "1e12"])
def test_a_scores_unit_does_not_matter(tmp_path, featurize, scale):
    usual, scaled = (
        fit(featurize(function(tmp_path, f"{factor} * text.count('o')"))).score(*TEXTS)
        for factor in ("1", scale)
    )
    assert scaled == pytest.approx(usual, abs=0.01)


def test_a_score_too_large_to_fit_is_refused(tmp_path, featurize):
    with pytest.raises(UserError, match=r"view\.py:f gave a score of size 1e\+300"):
        fit(featurize(function(tmp_path, "-1e300")))


CALL = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}], "content": None}]
ODD = ["", " \n", "\x00", "?!", "巴黎是法国的首都", CALL, " good" * 5000]
ODD_PROMPTS = [Prompt(""), Prompt([{"role": "system", "content": "dull"}]), Prompt("a film " * 999)]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 21])
def test_odd_texts_give_finite_rewards(tmp_path, featurize, count):
    featurizer = featurize(tiny.save(tmp_path / "encoder", "bert"), function(tmp_path, "len(text)"))
    texts = [(prompt, reply) for prompt in ODD_PROMPTS for reply in ODD]
    ensemble = fit(featurizer, [Vote(Pair(prompt, reply, ""), "a") for prompt, reply in texts[:count]])
    assert ensemble.training_reward(*zip(*texts)).isfinite().all()


def test_models_give_each_quality_a_direction_and_functions_see_only_the_votes(tmp_path, featurize):
    encoder = tiny.save(tmp_path / "encoder", "bert", AutoModel)
    featurizer = featurize(function(tmp_path, "{' good': 1, ' bad': 0}[text]"), encoder)
    blocks = featurizer.differences([Pair(Prompt("a film"), " good", " bad")]).blocks
    assert [block.qualities is not None for block in blocks] == [block.kind == "states" for block in blocks]
    texts = contrasts()["formal"]
    pairs = [Pair(prompt, more, less) for (prompt, more), (_, less) in zip(texts[0::2], texts[1::2])]
    plain = featurize(encoder).differences(pairs)
    wanted = [plain.values[:, block.columns].mean(0) for block in plain.blocks if block.kind == "states"]
    found = [block.qualities[list(contrasts()).index("formal")] for block in blocks if block.kind == "states"]
    assert all(each.any() for each in wanted)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
