"""trl's two ways from votes to a policy: DPO, and a reward model with GRPO. Both tune our size of adapter."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peer import fold_head_input
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer

from prefloop.data.records import Prompt
from prefloop.pipeline.run.config import Config
from prefloop.runtime.compute import Compute

Rows = list[dict[str, Any]]
"""With `prompt`, `chosen` and `rejected`, as texts."""


Scorer = Callable[..., list[float]]


def _common(folder: str | Path, seed: int, lora: bool = True) -> dict[str, Any]:
    """Under an adapter the weights are frozen, and so lose nothing by being in the working precision."""
    dtype = Compute.detect().dtype
    return {
        "output_dir": str(folder),
        "seed": seed,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": dtype == torch.bfloat16,
        "activation_checkpointing": False,
        "model_init_kwargs": {"dtype": dtype if lora else torch.float32},
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _adapter() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def _centre_head(model: Any) -> None:
    """GPT-2's logits lie near -100, which bf16 rounds coarsely. This leaves the softmax as it is."""
    head = model.get_output_embeddings()
    weight = head.weight.float()
    head.weight = torch.nn.Parameter((weight - weight.mean(0)).to(head.weight.dtype), requires_grad=False)


def dpo(config: Config, votes: Rows, out: Path, rate: float, beta: float) -> None:
    settings = DPOConfig(
        **_common(out, config.seed),
        learning_rate=rate,
        beta=beta,
        num_train_epochs=2,
        per_device_train_batch_size=8,
    )
    rows = Dataset.from_list(votes)
    trainer = DPOTrainer(config.policy.model, args=settings, train_dataset=rows, peft_config=_adapter())
    _centre_head(trainer.model)
    trainer.train()
    trainer.save_model(str(out))


def reward_model(config: Config, votes: Rows, rate: float) -> Scorer:
    """Our backbone, tuned in full."""
    with tempfile.TemporaryDirectory() as scratch:
        backbone = config.reward.backbone or config.policy.model
        tokenizer = AutoTokenizer.from_pretrained(backbone)
        settings = RewardConfig(
            **_common(scratch, config.seed, lora=False),
            learning_rate=rate,
            num_train_epochs=3,
            per_device_train_batch_size=8,
            eos_token=tokenizer.eos_token or tokenizer.sep_token,
        )
        reward = RewardTrainer(backbone, settings, train_dataset=Dataset.from_list(votes))
        reward.train()
    model, tokenizer = reward.model.eval(), reward.processing_class

    @torch.no_grad()
    def score(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        """As RewardTrainer wrote its texts."""
        texts = [prompt + reply + tokenizer.eos_token for prompt, reply in zip(prompts, completions)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        return model(**inputs).logits[:, 0].tolist()

    return score


def grpo(
    config: Config, score: Scorer, prompts: Sequence[Prompt], out: Path, rate: float, beta: float
) -> None:
    """It draws as many replies as our recipe may."""
    replies = config.labelling.rounds * config.ppo.steps * config.ppo.batch_size
    trainer = GRPOTrainer(
        config.policy.model,
        score,
        args=GRPOConfig(
            **_common(out, config.seed),
            learning_rate=rate,
            beta=beta,
            num_generations=4,
            per_device_train_batch_size=16,
            generation_batch_size=32,
            max_steps=replies // 16,
            max_completion_length=config.policy.max_new_tokens,
            disable_dropout=True,
        ),
        train_dataset=Dataset.from_dict({"prompt": [prompt.content for prompt in prompts]}),
        peft_config=_adapter(),
    )
    _centre_head(trainer.model)
    fold_head_input(trainer.model)
    trainer.train()
    trainer.save_model(str(out))
