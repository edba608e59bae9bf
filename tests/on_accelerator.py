"""Checks that need the pretend accelerator. `test_accelerator.py` runs them in a process of their own."""

import gc
import re
from pathlib import Path
from unittest.mock import Mock, patch

import pretend
import pytest
import tiny
import tiny_runs
import torch
from pretend import meter

from prefloop.data.errors import UserError
from prefloop.data.packing import Span
from prefloop.pipeline.ppo.trainer import Trainer
from prefloop.pipeline.stages import forecast
from prefloop.runtime import kernels
from prefloop.runtime.compute import Compute
from prefloop.runtime.forward import batches, hidden_states
from prefloop.runtime.models import add_lora, prepare
from prefloop.runtime.sampler import Sampling, sample
from prefloop.runtime.settings import LoraSettings

REQUESTS = [(list(range(40, 41 + row % 7)), (row,)) for row in range(40)]
CPU = Compute(torch.device("cpu"), torch.float32, 4096)
FP32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(scope="session", autouse=True)
def device(same_precision_on_any_processor):
    pretend.install()
    return torch.device(pretend.NAME, 0)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(meter, "capacity", meter.capacity)
    gc.collect()
    meter.reset()


def prepared(architecture, compute, lora=False, **settings):
    model = tiny.model(
        architecture, **({} if architecture == "lfm2" else {"num_hidden_layers": 1}) | settings
    )
    if lora:
        add_lora(model, LoraSettings(rank=4))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)
    prepare(model, compute)
    return model


def test_the_device_keeps_a_gpus_rules(device):
    there = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises((TypeError, RuntimeError)):
        there.numpy()
    there[there > 0], float(there.sum()), there.cpu()
    assert meter.syncs == 3


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (
            "llama",
            ["ppo.lora={}", "ppo.activation_checkpointing=true", "ppo.max_kl=1e-6", "sft.data=shown.jsonl"],
        ),
        ("lfm2", ["ppo.lora=null", "ppo.critic=separate", "evaluate.budget=8"]),
    ],
)
def test_every_stage(architecture, settings):
    tiny_runs.furnish()
    tiny.save("model", architecture)
    tiny.write_lines(Path("shown.jsonl"), [row | {"completion": " good"} for row in tiny.prompts(8)])
    tiny.stage("run", *tiny_runs.LOOP, "compute.precision=auto", *settings)
    assert meter.operators > 1000 and tiny_runs.RUN.report.exists()
    assert all(row.get("first_log_ratio", 0) < 0.05 for row in tiny_runs.ppo_rows())


@pytest.mark.parametrize(("architecture", "lora"), [("llama", True), ("gpt2", False)])
def test_decoding_gives_a_cpus_replies_in_few_shapes_and_syncs(architecture, lora, device):
    sampling = Sampling(64, 1.0, range(14))
    wanted = sample(prepared(architecture, CPU, lora), REQUESTS, sampling, CPU)
    compute = Compute(device, FP32, 4096)
    model = prepared(architecture, compute, lora)
    sample(model, REQUESTS, Sampling(1, 1.0, []), compute)
    syncs, shapes = meter.syncs, set(meter.shapes)
    meter.reset()
    found = sample(model, REQUESTS, sampling, compute)
    assert [drawn.reply for drawn in found] == [drawn.reply for drawn in wanted]
    assert max(len(drawn.reply) for drawn in found) > 48
    assert meter.syncs - syncs <= 64 // 16
    assert 2 <= len(meter.shapes - shapes) <= 4


def test_a_replayed_step_draws_the_same_replies_in_few_launches(device, monkeypatch):
    compute, sampling = Compute(device, BF16, 4096), Sampling(40, 1.0, range(20))
    model = prepared("qwen3", compute, lora=True)
    wanted = sample(model, REQUESTS, sampling, compute)
    plain = meter.operators
    meter.reset()
    monkeypatch.setenv(kernels.VARIABLE, "cuda_graphs")
    found = sample(model, REQUESTS, sampling, compute)
    for one, other in zip(found, wanted):
        assert one.reply == other.reply and torch.equal(one.log_probs, other.log_probs)
    assert meter.operators < plain / 2


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])  # plain, a window, a cap
def test_variable_length_attention_equals_the_blocks(architecture, device, monkeypatch):
    compute, prompt = Compute(device, BF16, 4096), list(range(9, 29))
    rows = [[7], [*prompt, 5, 6], [*prompt, 3], [*prompt[:11], 1], prompt, prompt]
    model, results = prepared(architecture, compute, initializer_range=0.1), []
    monkeypatch.setattr(kernels.varlen, "varlen_attn", kernel := Mock(wraps=pretend.varlen_attn))
    for experiments in ("", "varlen_attention"):
        monkeypatch.setenv(kernels.VARIABLE, experiments)
        states = hidden_states(model, [Span(row, 0) for row in rows], compute)
        results.append(
            (
                states.cpu(),
                torch.autograd.grad(states[:, 0].sum(), model.get_input_embeddings().weight)[0].cpu(),
            )
        )
    for wanted, found in zip(*results):
        assert (found - wanted).norm() < 0.02 * wanted.norm()
    assert kernel.called == (architecture != "gemma2")


def test_memory_is_linear_in_a_prompts_length(device):
    compute = Compute(device, BF16, 4096)
    model, peaks = prepared("llama", compute, max_position_embeddings=8192), []
    for length in (2048, 8192):
        model.zero_grad()
        meter.reset()
        before = meter.used
        hidden_states(model, [Span([5] * length, length - 1)], compute).sum().backward()
        peaks.append(meter.peak - before)
    assert peaks[1] < 4.5 * peaks[0]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "lfm2"])
def test_batches_and_caches_shrink_to_the_free_memory(architecture, device):
    compute = Compute(device, BF16, 4096)
    model = prepared(architecture, compute, num_hidden_layers=3)
    requests = [([row + 10] * 60, (row,)) for row in range(48)]

    def work():
        spans = [drawn.span for drawn in sample(model, requests, Sampling(3, 1.0, []), compute)]
        sampling_peak = meter.peak
        for batch in batches(model, [span.ids for span in spans], compute):
            hidden_states(model, [spans[row] for row in batch], compute).sum().backward()
        model.zero_grad()
        return sampling_peak

    before = meter.used
    meter.capacity = before + (work() - before) // 2
    meter.reset()
    assert work() <= meter.capacity


def test_running_out_of_memory_gives_one_line():
    tiny_runs.furnish()
    Path("judge.py").write_text("def f(prompts, responses): return list(range(len(responses)))")

    def fill_up(trainer):
        meter.capacity = meter.used
        return step(trainer)

    step = Trainer.step
    with patch.object(Trainer, "step", fill_up), pytest.raises(UserError) as refusal:
        tiny.stage("ppo", *tiny_runs.DIRECT, "policy.max_new_tokens=1")
    assert re.fullmatch(
        r"out of memory; ppo needs .* on pretend.*: lower compute.batch_tokens.*", str(refusal.value)
    )


def test_too_little_main_memory_beside_it_is_refused(monkeypatch):
    tiny_runs.furnish()
    monkeypatch.setattr(forecast, "_room", lambda device: 1000 if device.type == "cpu" else 10**9)
    with pytest.raises(UserError, match=r"ppo needs .* of main memory, of 1.00kB free: name a smaller"):
        tiny.stage("ppo", *tiny_runs.DIRECT)
