"""The side of trl 1.12.0, its last release with PPO, on a folder's job.json."""

from typing import Any

import torch
from datasets import Dataset
from peer import fold_head_input
from recorder import Recorder
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

recorder = Recorder()
JOB, generate = recorder.job, ppo_trainer.batch_generation
replies: list[torch.Tensor] = []  # of the step in hand, padded


def noted_generation(model: Any, queries: torch.Tensor, *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    texts, logits = generate(model, queries, *options)
    replies[:] = [texts[:, queries.shape[1] :]]
    return texts, logits


class Clock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        recorder.begin()

    def on_log(self, *_: Any, logs: dict[str, float], processing_class: Any, **__: Any) -> None:
        ended = (replies[0] == processing_class.eos_token_id).long()
        recorder.step(len(ended), int((ended.cumsum(1) - ended == 0).sum()), logs["objective/kl"])


def main() -> None:
    loading = {"dtype": getattr(torch, JOB["weights"]), "attn_implementation": JOB["attention"]}
    tokenizer = AutoTokenizer.from_pretrained(JOB["model"], padding_side="left")
    tokenizer.pad_token = JOB["pad_token"]  # trl needs one that is not the end token

    def encode(prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def classifier(name: str) -> torch.nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, **loading)

    # In the last batch of a dataset, accelerate takes an optimiser step for every micro-batch.
    batch, passes = [encode(prompt) for prompt in JOB["prompts"]], JOB["steps"] + 1
    prompts = Dataset.from_dict({"input_ids": batch * passes})
    settings = PPOConfig(
        output_dir=str(recorder.folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        total_episodes=len(prompts),
        per_device_train_batch_size=JOB["micro_batch"],
        gradient_accumulation_steps=len(batch) // JOB["micro_batch"],
        local_rollout_forward_batch_size=len(batch),
        stop_token="eos",
        temperature=1.0,
        num_sample_generations=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **JOB["config"],
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(JOB["model"], **loading) for _ in range(2))
    for model in (policy, reference):
        fold_head_input(model)
    critic, reward = classifier(JOB["model"]), classifier(JOB["reward"])
    torch.nn.init.zeros_(critic.score.weight)
    ppo_trainer.batch_generation = noted_generation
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
