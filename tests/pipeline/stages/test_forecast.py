from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import tiny_runs
import torch

from prefloop.data.errors import UserError, is_out_of_memory
from prefloop.data.files import write_json
from prefloop.pipeline.stages import forecast
from prefloop.runtime import memory
from prefloop.runtime.compute import Compute
from prefloop.runtime.footprint import ModelSize
from prefloop.runtime.hub import locate
from prefloop.runtime.memory import Shape, free_bytes
from prefloop.runtime.models import add_lora
from prefloop.runtime.settings import LoraSettings

GPU = Compute(torch.device("cuda"), torch.bfloat16, 4096)
LLAMA_8B = ModelSize(
    Shape(32, 4096, 14336, 32, 8, 128, 128_256, True), 8_030_261_248, 2 * 128_256 * 4096, torch.bfloat16
)
FULL = forecast.Plan("ppo", LLAMA_8B, GPU, 1, False, None, False, 1536, 1536 * 32, rewards=1_200_000_000)
FULL_TUNING = [*tiny_runs.DIRECT, "ppo.lora=null"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_runs.furnish()


def test_sizes_from_the_files_are_the_models_own():
    model, size = tiny.model("llama"), ModelSize.of(locate(tiny.save("llama", "llama")))
    assert (size.parameters, size.embeddings) == (model.num_parameters(), 2 * 310 * 32)
    add_lora(model, LoraSettings(rank=4))
    assert size.adapter(4) == model.num_parameters(only_trainable=True)


def test_eight_billion_parameters_fit_one_card_with_lora_and_eight_in_full():
    assert FULL.advice(24 * 10**9) == "set ppo.activation_checkpointing=true, and set ppo.lora={}"
    assert FULL.advice(10 * 10**9) == "name a smaller policy.model"
    assert replace(FULL, processes=8, sharded=True, recomputes=True).memory(whole_batches=True) < 75 * 10**9
    assert replace(FULL, processes=8, recomputes=True).memory() > 80 * 10**9


def test_main_memory_holds_each_processs_model_or_else_the_whole_optimiser(monkeypatch):
    count = LLAMA_8B.parameters
    assert (FULL.main_memory(), replace(FULL, rank=16).main_memory()) == (12 * count, 4 * count)
    assert FULL.advice(64 * 10**9, forecast.Plan.main_memory) == "set ppo.lora={}"
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert (FULL.main_memory(), replace(FULL, rank=16).main_memory()) == (32 * count, 16 * count)


def test_a_saved_ensembles_models_count():
    Path("fitted").mkdir()
    views = [{"name": tiny.save("llama", "llama")}, {"name": "judge.py:f"}]
    write_json(Path("fitted/ensemble.json"), {"format": 2, "backbone": {"name": None}, "views": views})
    tiny.save("fitted/classifier", "llama")
    trunk = tiny.model("llama").base_model.num_parameters()
    assert forecast._scorer_bytes("fitted", replace(GPU, dtype=torch.float32)) == 2 * 4 * trunk


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused_before_any_label_and_a_finished_one_is_not(monkeypatch):
    with monkeypatch.context() as small:
        small.setattr(forecast, "_room", lambda device: 800_000)
        with pytest.raises(UserError, match=r"^ppo needs .* of 800kB free: name a smaller policy.model$"):
            tiny.stage("run", *tiny_runs.LOOP, "ppo.lora=null")
    assert not tiny_runs.RUN.labels.exists() or not tiny_runs.votes()
    tiny.stage("ppo", *FULL_TUNING)
    monkeypatch.setattr(forecast, "_room", lambda device: 1)
    tiny.stage("ppo", *FULL_TUNING)


@pytest.mark.slow
def test_the_disk_that_is_said_covers_what_is_written_and_a_smaller_one_is_refused(monkeypatch, capsys):
    tiny.stage("ppo", *FULL_TUNING)
    assert "of disk" in capsys.readouterr().err
    used = sum(file.stat().st_size for file in Path("run").rglob("*.safetensors"))

    def dry_run(free):
        monkeypatch.setattr(forecast.shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
        tiny.stage("ppo", *FULL_TUNING, "run_dir=other", dry_run=True)

    dry_run(int(1.6 * used))
    with pytest.raises(UserError, match=r"of disk.*another run_dir, lower ppo.checkpoints"):
        dry_run(used)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    Path("memory.stat").write_text("anon 400\nfile 500\n")
    Path("memory.max").write_text("1000\n")
    assert free_bytes(torch.device("cpu")) == 300
    Path("memory.max").write_text("max\n")
    assert free_bytes(torch.device("cpu")) > 1000


def test_a_cpus_refusal_is_known_for_what_it_is():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 50)
    assert is_out_of_memory(refusal.value) and not is_out_of_memory(RuntimeError("shapes differ"))
