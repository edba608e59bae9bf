"""A step with group baselines, in prefloop and in today's GRPOTrainer: the same prompts, KL term and update.

python benchmarks/group_step.py PROMPTS [--full]
"""

import argparse
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer import CHAT, HERE, SETUP_HELP, Outcome, in_bf16, quickest, run_ours, run_trl
from transformers import AutoTokenizer

from prefloop.data.formats.reading import read_prompts
from prefloop.data.records import plain_text

GROUP, KL_COEF, RATE = 4, 0.05, 1e-6  # the rate is low, so that both sides' replies stay as long as they were


@dataclass(frozen=True)
class Work:
    model: str
    prompts: list[Any]  # exactly one batch, so that both sides play the same ones
    new_tokens: int
    lora: bool
    steps: int  # with the first, which is not counted

    def ours(self, scratch: Path, job: dict[str, Any] | None = None, **variables: str) -> Outcome:
        settings = {
            "policy.model": self.model,
            "policy.max_new_tokens": self.new_tokens,
            "ppo.reward_model": f"{HERE}/rewards.py:letters",
            "ppo.critic": "none",
            "ppo.group_size": GROUP,
            "ppo.batch_size": GROUP * len(self.prompts),
            "ppo.epochs": 1,
            "ppo.minibatches": 1,
            "ppo.kl_coef": KL_COEF,
            "ppo.learning_rate": RATE,
            "ppo.lora": {"rank": 16, "alpha": 32} if self.lora else None,
        }
        return run_ours(
            scratch, self.prompts, {"steps": self.steps, "settings": settings} | (job or {}), **variables
        )

    def trl(self, scratch: Path, setup: str) -> Outcome:
        config = {"method": "grpo", "replies": GROUP * len(self.prompts), "minibatches": 1, "beta": KL_COEF}
        config |= {"num_generations": GROUP, "max_completion_length": self.new_tokens, "learning_rate": RATE}
        job = {"model": self.model, "prompts": self.prompts, "reward": "letters", "lora": self.lora}
        return run_trl("trl_groups.py", scratch, setup, job | {"steps": self.steps, "config": config})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default=CHAT)
    parser.add_argument("--replies", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--full", action="store_true", help="tune in full, and not through LoRA")
    parser.add_argument("--steps", type=int, default=2, help="warm ones")
    usual = [quickest("bfloat16,8" if in_bf16() else "float32,8")]
    parser.add_argument("--trl", nargs="*", default=usual, help=SETUP_HELP)
    arguments = parser.parse_args()

    chosen = random.Random(0).sample(read_prompts(arguments.prompts), arguments.replies // GROUP)
    prompts: list[Any] = [plain_text(prompt.content) for prompt in chosen]
    if AutoTokenizer.from_pretrained(arguments.model).chat_template:
        prompts = [[{"role": "user", "content": text}] for text in prompts]
    work = Work(arguments.model, prompts, arguments.new_tokens, not arguments.full, arguments.steps + 1)
    with tempfile.TemporaryDirectory() as scratch:
        ours = work.ours(Path(scratch))
        print(f"prefloop: {ours}", flush=True)
        for setup in arguments.trl:
            peer = work.trl(Path(scratch), setup)
            print(f"GRPOTrainer, {setup}: {peer}; {ours.against(peer)}", flush=True)


if __name__ == "__main__":
    main()
