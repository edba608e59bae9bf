"""The side of today's trl: its GRPOTrainer or RLOOTrainer, on a folder's job.json."""

from typing import Any

import rewards
import torch
from datasets import Dataset
from peer import fold_head_input
from peft import LoraConfig
from recorder import Recorder
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

recorder = Recorder()
JOB = recorder.job


class Clock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        recorder.begin()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        """trl's KL is a token's."""
        replies, length = args.generation_batch_size, logs["completions/mean_length"]
        recorder.step(replies, replies * length, logs["kl"] * length, **rewards.last_batch)


def main() -> None:
    options = dict(JOB["config"])
    method, replies, minibatches = (options.pop(name) for name in ("method", "replies", "minibatches"))
    settings, kind = {"grpo": (GRPOConfig, GRPOTrainer), "rloo": (RLOOConfig, RLOOTrainer)}[method]
    micro_batch = min(JOB["micro_batch"], replies // minibatches)
    loading = {"dtype": getattr(torch, JOB["weights"]), "attn_implementation": JOB["attention"]}
    config = settings(
        output_dir=str(recorder.folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=JOB["autocast"],
        model_init_kwargs=loading,
        activation_checkpointing=False,
        disable_dropout=True,
        generation_batch_size=replies,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=replies // minibatches // micro_batch,
        max_steps=10_000,
        lr_scheduler_type="constant",
        logging_steps=minibatches * options.get("num_iterations", 1),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    config._n_gpu = min(config.n_gpu, 1)
    tokenizer = AutoTokenizer.from_pretrained(JOB["model"], padding_side="left")
    trainer = kind(
        JOB["model"],
        rewards.letters if JOB["reward"] == "letters" else rewards.classifier(JOB["reward"]),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": JOB["prompts"]}),
        processing_class=tokenizer,
        callbacks=[Clock()],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if JOB["lora"] else None,
    )
    for model in filter(None, (trainer.model, trainer.ref_model)):
        fold_head_input(model)
    trainer.train()


main()
