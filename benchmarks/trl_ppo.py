"""trl's side of the PPO benchmarks. It runs in trl's own environment, on the job.json of the given folder."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())


class Clock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = self.last = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        now = time.perf_counter()
        with (FOLDER / "metrics.jsonl").open("a") as file:
            print(json.dumps({"seconds": now - self.last, "kl": logs["objective/kl"]}), file=file)
        self.last = now
        if now - self.began > JOB.get("seconds", float("inf")):
            raise SystemExit


def use_sentiment(tokenizer: Any, stand_in: torch.nn.Module) -> None:
    """trl's reward model must share the policy's tokenizer, so hand it the benchmark's classifier by text."""
    from sentiment import score

    own = ppo_trainer.get_reward

    def get_reward(model: Any, ids: torch.Tensor, pad: int, context: int) -> tuple[Any, Any, Any]:
        if model is not stand_in:
            return own(model, ids, pad, context)
        prompts, replies = (
            tokenizer.batch_decode(part, skip_special_tokens=True)
            for part in (ids[:, :context], ids[:, context:])
        )
        return None, torch.tensor(score(prompts, replies), device=ids.device), None

    ppo_trainer.get_reward = get_reward


def main() -> None:
    dtype = torch.bfloat16 if JOB["precision"] == "bf16" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(JOB["model"], padding_side="left")
    tokenizer.pad_token = JOB["pad_token"]  # trl needs one that is not the end token

    def encode(prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def classifier(name: str) -> torch.nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype=dtype)

    reward = classifier(JOB["reward"]) if JOB["reward"] else torch.nn.Identity()
    if not JOB["reward"]:
        use_sentiment(tokenizer, reward)
    prompts = Dataset.from_dict({"input_ids": [encode(prompt) for prompt in JOB["prompts"]]})
    settings = PPOConfig(
        output_dir=str(FOLDER),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        stop_token="eos",
        temperature=1.0,
        num_sample_generations=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **JOB["config"],
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=dtype) for _ in range(2))
    critic = classifier(JOB["model"])
    torch.nn.init.zeros_(critic.score.weight)
    PPOTrainer(
        settings,
        tokenizer,
        policy,
        reference,
        reward,
        prompts,
        critic,
        eval_dataset=prompts,
        callbacks=[Clock()],
    ).train()


main()
