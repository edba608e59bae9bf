"""The same PPO step in prefloop and in trl 1.12.0: full tuning, a separate critic and reward model, 2 epochs.

python benchmarks/ppo_step.py PROMPTS [--work chat|long|distilgpt2]
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from peer import CHAT, GPT2, SETUP_HELP, ceiling, in_bf16, quickest, run_ours, run_trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from prefloop.data.formats.reading import read_prompts
from prefloop.data.records import plain_text

NEW_TOKENS, EPOCHS = 64, 2
GPT2_NUL = 188  # a token that no text has, to pad with


def prompts_for(arguments: argparse.Namespace, tokenizer: Any) -> list[Any]:
    """Exactly one batch, so that both sides play the same prompts. Long ones are many prompts joined."""
    texts = [plain_text(prompt.content) for prompt in read_prompts(arguments.prompts)]
    rng = random.Random(arguments.seed)
    chosen = rng.sample(texts, arguments.episodes)
    if arguments.work == "long":
        chosen = [tokenizer.decode(tokenizer.encode(" ".join(rng.sample(texts, 100)))[:370]) for _ in chosen]
    return [[{"role": "user", "content": text}] for text in chosen] if tokenizer.chat_template else chosen


def needed_gflop(model: Any, prompt_tokens: int, reply_tokens: float) -> float:
    """The weights' products, with each prompt's own tokens counted once a pass.

    The trunk runs forward for the sampler, reference, reward and critic, and the vocabulary head for the
    first two. Each epoch adds a forward and backward pass (three forwards' worth) of two trunks and a head.
    """
    head = model.get_input_embeddings().weight.numel()
    trunk = model.base_model.num_parameters(exclude_embeddings=True)
    return (
        2
        * (trunk * (prompt_tokens + reply_tokens) * (4 + 6 * EPOCHS) + head * reply_tokens * (2 + 3 * EPOCHS))
        / 1e9
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--work", choices=["chat", "long", "distilgpt2"], default="chat")
    parser.add_argument("--model", help="in place of the work's own")
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--steps", type=int, default=1, help="warm ones; 0 times the first")
    parser.add_argument("--seed", type=int, default=0)
    usual = ["float32,8,autocast", "bfloat16,8"] if in_bf16() else ["float32,8"]
    parser.add_argument("--trl", nargs="*", default=[*map(quickest, usual)], help=SETUP_HELP)
    arguments = parser.parse_args()
    name, episodes = arguments.model or (GPT2 if arguments.work == "distilgpt2" else CHAT), arguments.episodes

    with tempfile.TemporaryDirectory() as scratch:
        folder, tokenizer = Path(scratch), AutoTokenizer.from_pretrained(name)
        torch.manual_seed(0)
        reward = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype=torch.float32)
        for part in (reward, tokenizer):
            part.save_pretrained(folder / "reward")
        prompts = prompts_for(arguments, tokenizer)

        settings = {
            "policy.model": name,
            "policy.max_new_tokens": NEW_TOKENS,
            "ppo.reward_model": folder / "reward",
            "ppo.lora": None,
            "ppo.critic": "separate",
            "ppo.critic_warmup": 0,
            "ppo.batch_size": episodes,
            "ppo.epochs": EPOCHS,
            "ppo.minibatches": 1,
            "ppo.learning_rate": 3e-6,  # trl's
        }
        job = {"steps": arguments.steps + 1}
        ours = run_ours(folder, prompts, job | {"settings": settings})
        prompt_tokens = sum(len(tokenizer.encode(plain_text(prompt))) for prompt in prompts)
        rate = needed_gflop(reward, prompt_tokens, ours.warm("tokens")) / ours.warm("seconds")
        print(f"prefloop: {ours}; {rate:.0f} of {ceiling():.0f} GFLOP/s", flush=True)

        pad = tokenizer.convert_ids_to_tokens(0 if tokenizer.chat_template else GPT2_NUL)
        job |= {"model": name, "reward": folder / "reward", "prompts": prompts, "pad_token": pad}
        job |= {"config": {"response_length": NEW_TOKENS, "num_ppo_epochs": EPOCHS}}
        del reward
        for setup in arguments.trl:
            peer = run_trl("trl_ppo.py", folder, setup, job)
            print(f"trl, {setup}: {peer}; {ours.against(peer)}", flush=True)


if __name__ == "__main__":
    main()
