"""Our own layers, LoRA products and bf16 attention, against transformers' and peft's."""

import copy
from dataclasses import replace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch.autograd.graph import get_gradient_edge

from prefloop.data.packing import Span
from prefloop.runtime import attention
from prefloop.runtime.forward import hidden_states
from prefloop.runtime.linear import Linear, Lora, as_computed, fixed_projection, project, round_stochastically
from prefloop.runtime.lm_head import ChunkedLMHead
from prefloop.runtime.models import prepare
from prefloop.runtime.sampler import Sampling, sample

PROMPT = list(range(40, 60))
ROWS = [[7], [*PROMPT, 5, 6], [*PROMPT, 3], list(range(300))]
ADAPTERS = [
    ("llama", {"target_modules": "all-linear"}),
    ("qwen2", {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"up_proj": 2}}),
    ("qwen3", {"target_modules": "all-linear", "use_dora": True}),
    ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
]


def adapted(architecture, options):
    model = tiny.model(architecture)
    adapter = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **options))
    for name, weight in model.named_parameters():
        if "lora_B" in name or name.endswith("bias") or "norm" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    return model.eval(), adapter


def assert_same_states_and_gradients(plain, compute, tolerance):
    ours = copy.deepcopy(plain)
    prepare(ours, compute)
    wanted = torch.cat([plain.base_model(torch.tensor([row])).last_hidden_state[0] for row in ROWS])
    found = hidden_states(ours, [Span(row, 0) for row in ROWS], compute)
    assert (found - wanted).norm() < tolerance * wanted.norm()
    slope = torch.randn_like(wanted)
    gradients = []
    for model, states in ((plain, wanted), (ours, found)):
        states.backward(slope)
        gradients.append(
            torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        )
    assert (gradients[1] - gradients[0]).norm() < tolerance * gradients[0].norm()


@pytest.mark.parametrize(("architecture", "options"), ADAPTERS)
def test_lora_trains_as_in_peft(architecture, options, compute):
    assert_same_states_and_gradients(adapted(architecture, options)[0], compute, 1e-4)


@pytest.mark.parametrize(("architecture", "options"), ADAPTERS)
@torch.no_grad()
def test_lora_samples_as_in_peft_whether_on_or_off(architecture, options, compute):
    ours, adapter = adapted(architecture, options)
    plain, plain_adapter = adapted(architecture, options)
    prepare(ours, compute)

    def check():
        (drawn,) = sample(ours, [(PROMPT, (0,))], Sampling(20, 1.0, []), compute)
        logits = plain(torch.tensor([drawn.span.ids])).logits[0, drawn.span.start :]
        torch.testing.assert_close(
            drawn.log_probs, logits.log_softmax(-1)[range(20), drawn.reply], atol=2e-4, rtol=0
        )

    check()
    with adapter.disable_adapter(), plain_adapter.disable_adapter():
        check()


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
def test_bf16_stays_near_fp32(architecture, compute):
    model = tiny.model(architecture, initializer_range=0.1)
    assert_same_states_and_gradients(model, replace(compute, dtype=torch.bfloat16), 0.03)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_long_sequences_are_recomputed_to_the_same_gradients(architecture, compute, monkeypatch):
    monkeypatch.setattr(attention, "LONG", 16)
    assert_same_states_and_gradients(tiny.model(architecture), compute, 1e-4)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2", "gemma2"])
@pytest.mark.parametrize("most_summed", [0, attention.MOST_SUMMED])
@torch.no_grad()
def test_bf16_decodes_near_fp32_by_sums_or_by_products(architecture, most_summed, compute, monkeypatch):
    """Rows of several lengths end at different times, and the cache grows twice."""
    monkeypatch.setattr(attention, "MOST_SUMMED", most_summed)
    plain, bf16 = tiny.model(architecture, initializer_range=0.1), replace(compute, dtype=torch.bfloat16)
    ours, states = copy.deepcopy(plain), []
    prepare(ours, bf16)
    requests = [(PROMPT[: 1 + 3 * row], (row,)) for row in range(6)]
    samples = sample(ours, requests, Sampling(40, 1.0, range(10)), bf16, states)
    assert len({len(drawn.reply) for drawn in samples}) > 2
    for drawn, found in zip(samples, states):
        wanted = plain.base_model(torch.tensor([drawn.span.ids])).last_hidden_state[0, drawn.span.start :]
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_stochastic_rounding_has_no_bias_and_moves_nothing_exact():
    exact = torch.randn(100_000).bfloat16().float()
    assert torch.equal(round_stochastically(exact.clone()), exact)
    for value in (1 + 2**-10, -1 - 2**-10):  # an eighth of a step of bf16
        rounded = round_stochastically(torch.full((100_000,), value))
        assert torch.equal(rounded.bfloat16().float(), rounded)
        assert float(rounded.double().mean()) == pytest.approx(value, abs=2**-15)


def test_an_update_below_bf16s_step_survives_merging(compute):
    signs = torch.randn(1, 4096, generator=torch.Generator().manual_seed(0)).sign()
    weight = torch.full((8, 4096), 1.5, dtype=torch.bfloat16)
    linear = Linear(weight, None, Lora(a=signs, b=torch.ones(8, 1), scale=2**-10))
    found = fixed_projection([linear], replace(compute, dtype=torch.bfloat16))(signs)
    assert float(found.float().mean() - 1.5 * signs.sum()) == pytest.approx(4096 * 2**-10, rel=0.15)


@torch.no_grad()
def test_an_update_below_bf16s_step_survives_in_training(compute):
    model, _ = adapted("llama", {"target_modules": ["up_proj"]})
    layer, rows = model.model.layers[0].mlp.up_proj, torch.randn(4000, 32)
    layer.lora_B.default.weight *= 0.002
    update = layer(rows) - layer.base_layer(rows)
    with replace(compute, dtype=torch.bfloat16).autocast():
        found = project(rows.bfloat16(), [layer])[0].float() - layer.base_layer(rows).float()
    assert float((found * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("trained", [False, True])
@torch.no_grad()
def test_a_head_follows_its_weights(trained, compute):
    model, hidden = tiny.model("llama").requires_grad_(trained), torch.randn(2, 32)
    bf16 = replace(compute, dtype=torch.bfloat16)
    ChunkedLMHead(model, 1.0, bf16).for_decoding()
    weight = model.lm_head.weight
    (weight.data if trained else weight).neg_()  # through `data`, as a fused optimiser does it
    wanted = model.lm_head(hidden).log_softmax(-1)
    torch.testing.assert_close(
        ChunkedLMHead(model, 1.0, bf16).distribution(hidden), wanted, atol=0.05, rtol=0
    )


def test_the_heads_gradients_in_bf16_are_near_those_in_fp32(compute):
    model, hidden, tokens = (
        tiny.model("llama"),
        torch.randn(200, 32, requires_grad=True),
        torch.randint(310, (200,)),
    )
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        lm_head = ChunkedLMHead(model, 0.7, replace(compute, dtype=dtype, batch_tokens=1))
        loss = lm_head.loss(hidden, model.lm_head, tokens, lambda log_probs, _: log_probs.sum())
        gradients.append(torch.autograd.grad(loss, [hidden, model.lm_head.weight]))
    for wanted, found in zip(*gradients):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


@torch.no_grad()
def test_weights_as_computed_give_the_same_policy_and_come_back_whole(compute):
    model, bf16 = tiny.model("llama"), replace(compute, dtype=torch.bfloat16)
    prepare(model, bf16)
    before, spans = copy.deepcopy(model.state_dict()), [Span(PROMPT, 0)]
    wanted = hidden_states(model, spans, bf16)
    with torch.enable_grad():
        accumulator = get_gradient_edge(model.model.layers[0].mlp.up_proj.weight).node  # DDP hooks onto it
    with as_computed(model, torch.bfloat16):
        assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
        assert torch.equal(hidden_states(model, spans, bf16), wanted)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    with torch.enable_grad():
        assert get_gradient_edge(model.model.layers[0].mlp.up_proj.weight).node is accumulator
