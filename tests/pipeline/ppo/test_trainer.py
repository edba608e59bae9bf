from dataclasses import replace

import pytest
import tiny
import torch
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM

from prefloop.pipeline.ppo.agent import Episode
from prefloop.pipeline.ppo.kl_limit import held_within
from prefloop.pipeline.ppo.networks import load_networks
from prefloop.pipeline.ppo.rollout import Rewards, Task, collect_rollouts
from prefloop.pipeline.ppo.settings import PPOSettings
from prefloop.pipeline.ppo.trainer import Trainer
from prefloop.runtime.hub import locate
from prefloop.runtime.sampler import Sample, Sampling


def low_tokens(numbers, samples, step):
    shares = [[sum(token < 155 for token in drawn.reply) / len(drawn.reply)] for drawn in samples]
    return Rewards(torch.tensor(shares))


TASK = Task(
    7, lambda numbers: [[40, 41, 50 + n][n % 3 :] for n in numbers], low_tokens, Sampling(6, 0.5, range(20))
)


@pytest.fixture
def make(tmp_path, compute, ranks):
    def make(architecture="gpt2", model=None, task=TASK, compute=compute, last_checkpoint=None, **settings):
        start = locate(tiny.save(tmp_path / "start", architecture, **(model or {})))
        settings = PPOSettings(**({"batch_size": 8, "critic_warmup": 0} | settings))
        return Trainer(
            load_networks(start, last_checkpoint, settings, compute, 0), task, settings, (0,), compute, ranks
        )

    return make


def weights(model):
    return parameters_to_vector(weight for weight in model.parameters() if weight.requires_grad).detach()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize(
    ("architecture", "dropout"),
    [
        ("gpt2", {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5}),
        ("llama", {"attention_dropout": 0.5}),
        ("lfm2", {}),
    ],
)
def test_the_first_ratio_is_one(make, architecture, dropout, lora, checkpointing):
    trainer = make(architecture, dropout, lora=lora, activation_checkpointing=checkpointing)
    first, second = trainer.step(), trainer.step()
    assert first["first_log_ratio"] < 1e-5 and second["first_log_ratio"] < 1e-5
    assert abs(first["kl"]) < 1e-5 < second["kl"]


def test_dropout_in_a_saved_adapter_stays_off(make, tmp_path):
    trainer = make(lora={})
    trainer.step()
    trainer.networks.adapter.peft_config["default"].lora_dropout = 0.5
    trainer.networks.adapter.save_pretrained(tmp_path / "adapter")
    metrics = make(
        lora={}, last_checkpoint=locate(tmp_path / "adapter"), activation_checkpointing=True
    ).step()
    assert metrics["first_log_ratio"] < 1e-5 < metrics["kl"]


def test_checkpointing_recomputes_layers_and_changes_nothing_else(make):
    results = []
    for checkpointing in (False, True):
        trainer, calls = make(activation_checkpointing=checkpointing), []
        trainer.networks.policy.transformer.h[0].ln_1.register_forward_hook(
            lambda *_, calls=calls: calls.append(1)
        )
        trainer.step()
        results.append((len(calls), weights(trainer.networks.policy)))
    assert results[1][0] == results[0][0] + 2 and torch.equal(results[0][1], results[1][1])


@torch.no_grad()
def test_reference_kl_and_entropy_agree_with_a_plain_calculation(make, tmp_path, compute):
    trainer = make(last_checkpoint=locate(tiny.save(tmp_path / "later", seed=1)))
    plain = [AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("later", "start")]
    for rollout in collect_rollouts(trainer.networks, TASK, [(n, (n,)) for n in range(5)], 0, compute):
        drawn = rollout.sample
        ids = torch.tensor([drawn.prompt + drawn.reply])
        ours, theirs = (
            (model(ids).logits[0, len(drawn.prompt) - 1 : -1] / 0.5).log_softmax(-1) for model in plain
        )
        torch.testing.assert_close(
            rollout.divergence.reference_log_probs, theirs[range(len(theirs)), drawn.reply], atol=1e-4, rtol=0
        )
        assert rollout.divergence.kl == pytest.approx(float((ours.exp() * (ours - theirs)).sum()), rel=1e-4)
        assert rollout.divergence.entropy == pytest.approx(float(-(ours.exp() * ours).sum()), rel=1e-4)


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_in_bf16_sampler_and_trainer_agree_and_small_updates_count(make, compute, lora):
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        trainer = make(
            "llama",
            {"initializer_range": 0.05},
            compute=replace(compute, dtype=dtype),
            learning_rate=1e-6,
            lora=lora,
        )
        before = weights(trainer.networks.policy)
        metrics = trainer.step()
        assert metrics["first_log_ratio"] < 0.01 and abs(metrics["kl"]) < 1e-3
        moved.append(float((weights(trainer.networks.policy) - before).abs().mean()))
    assert moved[0] > 1e-7 and moved[1] == pytest.approx(moved[0], rel=0.1)


@pytest.mark.parametrize("batch_tokens", [1, 768])
def test_the_gradient_is_a_mean_over_tokens_however_they_are_batched(make, tmp_path, compute, batch_tokens):
    trainer = make(compute=replace(compute, batch_tokens=batch_tokens), critic="separate")
    plain, batch, total = AutoModelForCausalLM.from_pretrained(tmp_path / "start"), [], 0
    for reply in ([0], list(range(30, 39))):
        logits = plain(torch.tensor([[4, 5, *reply]])).logits[0, 1:-1]
        log_probs, advantage = (
            (logits / 0.5).log_softmax(-1)[range(len(reply)), reply],
            torch.randn(len(reply)),
        )
        batch.append(
            Episode(Sample([4, 5], reply, log_probs.detach(), True), advantage, advantage, advantage)
        )
        total -= log_probs @ advantage
    (total / 10).backward()
    trainer.backward(trainer.networks.actor, batch, acting=True)
    for ours, theirs in zip(trainer.networks.policy.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_the_bf16_gradient_over_micro_batches_is_near_the_fp32_one(make, compute, checkpointing):
    gradients, batch = [], None
    for settings in (compute, replace(compute, dtype=torch.bfloat16, batch_tokens=20)):
        trainer = make(
            "llama", {"initializer_range": 0.05}, compute=settings, activation_checkpointing=checkpointing
        )
        batch = batch or [
            Episode(rollout.sample, *torch.randn(3, len(rollout.values)))
            for rollout in collect_rollouts(trainer.networks, TASK, [(n, (n,)) for n in range(7)], 0, compute)
        ]
        trainer.backward(trainer.networks.actor, batch, acting=True)
        gradients.append(parameters_to_vector(weight.grad for weight in trainer.networks.policy.parameters()))
    assert (gradients[1] - gradients[0]).norm() < 0.03 * gradients[0].norm()


def test_every_minibatch_of_every_epoch_takes_a_clipped_step(make):
    trainer, norms = make(minibatches=4, epochs=2, max_grad_norm=0.01), []
    optimizer = trainer.learners[trainer.networks.actor].optimizer
    optimizer.register_step_pre_hook(
        lambda *_: norms.append(
            float(parameters_to_vector(w.grad for w in trainer.networks.policy.parameters()).norm())
        )
    )
    assert trainer.step()["updates"] == 8
    assert norms == pytest.approx([0.01] * 8, rel=1e-3)


def test_too_large_an_update_ends_the_step(make):
    assert make(epochs=4, learning_rate=0.1, max_update_kl=0.01).step()["updates"] == 1


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_only_the_critic_learns_while_it_warms_up(make, critic):
    trainer = make(critic=critic, critic_warmup=2)
    before = weights(trainer.networks.policy)
    trainer.step(), trainer.step()
    assert (
        torch.equal(before, weights(trainer.networks.policy))
        and weights(trainer.networks.critic.value_head).any()
    )
    trainer.step()
    assert not torch.equal(before, weights(trainer.networks.policy))


@pytest.mark.parametrize(
    "settings",
    [{}, {"critic": "shared"}, {"critic": "separate"}, {"lora": {}}, {"lora": {}, "critic": "separate"}],
)
@pytest.mark.slow
def test_the_reward_rises(make, settings):
    trainer = make(batch_size=32, kl_coef=0.01, learning_rate=3e-3, **settings)
    trainer.measure_baseline(trainer.reference_replies())
    rewards = [trainer.step()["reward"] for _ in range(20)]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15


def test_scores_are_normalised_clipped_and_penalised(make):
    endless = replace(
        TASK,
        sampling=Sampling(2, 1.0, []),
        score=lambda numbers, *_: Rewards(torch.full((len(numbers), 1), 9.0)),
    )
    trainer = make(task=endless, reward_clip=3, unfinished_penalty=0.5)
    trainer.measure_baseline(trainer.reference_replies())
    assert trainer.step()["score"] == -0.5
    trainer.progress.reward_mean = 0
    assert trainer.step()["score"] == 2.5


def doubted(numbers, samples, step):
    """Members agree on low tokens. On average they pay as much for high ones, but they differ on those."""
    sure, doubtful = (
        torch.tensor([[sum(token in liked for token in drawn.reply) / 6] for drawn in samples])
        for liked in (range(20, 100), range(200, 280))
    )
    return Rewards(sure + doubtful * torch.tensor([-0.5, 2.5]))


@pytest.mark.slow
def test_caution_steers_to_what_the_members_agree_on_and_without_it_the_round_ends(make):
    found = {}
    for caution in (0, 1):
        task = replace(TASK, score=doubted, sampling=Sampling(6, 1.0, []))
        trainer = make(task=task, batch_size=64, learning_rate=3e-3, caution=caution, max_gain_spread=1)
        trainer.measure_baseline(trainer.reference_replies())
        while trainer.progress.step < 20 and not trainer.progress.stopped:
            found[caution] = trainer.step() | {"stopped": trainer.progress.stopped}
    assert "ppo.max_gain_spread" in found[0]["stopped"]
    assert found[1]["stopped"] is None and found[1]["gain"] > 2 * found[1]["gain_spread"]


def test_members_that_differ_on_single_replies_do_not_end_the_round_of_a_policy_at_rest(make):
    def noisy(numbers, samples, step):
        return Rewards(torch.randn(len(samples), 64))

    torch.manual_seed(0)
    trainer = make(task=replace(TASK, score=noisy), learning_rate=1e-9, max_gain_spread=1)
    trainer.measure_baseline(trainer.reference_replies())
    rows = [trainer.step() for _ in range(5)]
    assert torch.tensor(trainer.progress.gains).std() > trainer.progress.reference_deviation
    assert trainer.progress.stopped is None and rows[-1]["gain_spread"] < 0.1 * rows[-1]["disagreement"]


@pytest.mark.slow
def test_word_credit_learns_more_from_the_same_long_replies(make):
    worth = torch.randn(400, generator=torch.Generator().manual_seed(0))
    task = replace(
        TASK,
        sampling=Sampling(48, 1.0, []),
        score=lambda _, samples, step: Rewards(
            torch.stack([worth[each.reply].sum()[None] for each in samples])
        ),
        score_prefixes=lambda _, prefixes: torch.stack([worth[ids].sum() for ids in prefixes]),
        word_features=lambda _, replies: [worth[ids][:, None] for ids in replies],
    )
    gains = []
    for word_credit in (0, 1):
        trainer = make(
            task=task, batch_size=16, learning_rate=3e-4, normalize_reward=False, word_credit=word_credit
        )
        rows = [trainer.step() for _ in range(8)]
        gains.append(sum(row["reward"] - rows[0]["reward"] for row in rows[-3:]) / rows[-1]["kl"] ** 0.5)
    assert gains[1] > 1.1 * gains[0] > 0


def test_the_round_ends_at_the_kl_limit(make):
    trainer, kls = make(max_kl=0.5, learning_rate=1e-3), []
    while not trainer.progress.stopped and len(kls) < 30:
        kls.append(trainer.step()["kl"])
    assert sum(kls[-4:-1]) / 3 <= 0.5 < sum(kls[-3:]) / 3 and "ppo.max_kl" in trainer.progress.stopped


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_a_policy_is_saved_within_the_kl_limit_and_trains_on_as_it_was(make, compute, lora):
    trainer = make(max_kl=0.5, learning_rate=1e-2, lora=lora)

    def true_kl():
        rollouts = collect_rollouts(trainer.networks, TASK, [(n % 7, (9, n)) for n in range(700)], 0, compute)
        return sum(rollout.divergence.kl for rollout in rollouts) / 700

    while not trainer.progress.stopped:
        trainer.step()
    trained = weights(trainer.networks.policy)
    assert true_kl() > 1
    with trainer.within_kl_limit():
        assert 0.3 < true_kl() < 0.55
    assert torch.equal(trained, weights(trainer.networks.policy))


def test_a_kl_limit_below_the_rounding_ends_at_the_reference(make):
    trainer = make(learning_rate=1e-2)
    trainer.step()
    rounding = iter([[1e-3] * 32] * 100)
    with held_within(trainer.networks, 1e-6, lambda call: next(rounding), for_good=True):
        for weight, reference in trainer.networks.trained_and_reference_weights():
            torch.testing.assert_close(weight, reference, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("settings", "each"), [({"critic": "shared"}, 1), ({}, 4), ({"group_size": 2}, 2)])
def test_each_prompt_gets_its_group_before_any_comes_again(make, settings, each):
    asked = []
    task = replace(TASK, encode=lambda numbers: asked.extend(numbers) or TASK.encode(numbers))
    trainer = make(task=task, batch_size=8 * each, **settings)
    trainer.step(), trainer.step()
    firsts = asked[::each]
    assert asked == [number for number in firsts for _ in range(each)]
    assert sorted(firsts[:7]) == sorted(firsts[7:14]) == list(range(7)) and firsts[:7] != firsts[7:14]
