"""Sampling alone: our sampler against transformers' `generate` and `generate_batch`, on the same prompts.

    python benchmarks/sampling.py PROMPTS

The model carries a LoRA. Our time includes merging it. transformers is timed both on peft's layers, as trl
samples in training, and on a model that was merged beforehand.
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from peer import CHAT, ceiling, fold_head_input
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from prefloop.data.formats.reading import read_prompts
from prefloop.data.settings import ChatSettings
from prefloop.pipeline.commands.process import set_up_process
from prefloop.runtime.compute import Compute
from prefloop.runtime.forward import padded
from prefloop.runtime.hub import locate
from prefloop.runtime.models import add_lora, prepare
from prefloop.runtime.policy import PolicyCodec, load_language_model
from prefloop.runtime.sampler import Sampling, sample
from prefloop.runtime.settings import LoraSettings, PolicySettings


def tokens_a_second(name: str, draw: Callable[[int], int], new_tokens: int) -> float:
    """`draw` takes the longest reply, and counts the tokens up to each one's end. A short call warms it."""
    draw(2)
    began = time.perf_counter()
    tokens = draw(new_tokens)
    seconds = time.perf_counter() - began
    print(f"{name}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} a second", flush=True)
    return tokens / seconds


def with_lora(model: Any) -> Any:
    """The same adapter for either side, about as large as a few steps make it."""
    torch.manual_seed(0)
    adapter = add_lora(model, LoraSettings())
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    return adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("--model", default=CHAT)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    arguments = parser.parse_args()

    files, compute = locate(arguments.model), Compute.detect()
    codec = PolicyCodec.load(files, PolicySettings(max_new_tokens=arguments.new_tokens), ChatSettings())
    prompts = codec.encode(random.Random(0).sample(read_prompts(arguments.prompts), arguments.rows))
    stops = codec.tokens.stops
    ours = load_language_model(files, frozen_in=compute.dtype)
    with_lora(ours)
    prepare(ours, compute)
    theirs = AutoModelForCausalLM.from_pretrained(files.folder, dtype=compute.dtype)
    fold_head_input(theirs)
    adapter = with_lora(theirs)
    theirs.to(compute.device, compute.dtype).eval()

    def settings(new_tokens: int) -> GenerationConfig:
        ends = {"eos_token_id": stops, "pad_token_id": stops[0]}
        return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=new_tokens, **ends)

    def by_sampler(new_tokens: int) -> int:
        requests = [(prompt, (row,)) for row, prompt in enumerate(prompts)]
        return sum(
            len(drawn.reply) for drawn in sample(ours, requests, Sampling(new_tokens, 1.0, stops), compute)
        )

    def by_generate(new_tokens: int) -> int:
        texts = theirs.generate(
            **padded(theirs, prompts, compute, "left"), generation_config=settings(new_tokens)
        )
        ended = torch.isin(texts[:, max(map(len, prompts)) :], compute.tensor(stops)).long()
        return int((ended.cumsum(1) - ended == 0).sum())

    def by_generate_batch(new_tokens: int) -> int:
        cache = ContinuousBatchingConfig(num_blocks=4 * len(prompts), max_batch_tokens=compute.batch_tokens)
        results = theirs.generate_batch(
            prompts, settings(new_tokens), continuous_batching_config=cache, progress_bar=False
        )
        return sum(len(result.generated_tokens) for result in results.values())

    ways = {
        "generate, sdpa": ("sdpa", by_generate),
        "generate, eager": ("eager", by_generate),
        "generate_batch": ("sdpa", by_generate_batch),
    }

    def by_transformers(way: str, note: str = "") -> float:
        theirs.set_attn_implementation(ways[way][0])
        return tokens_a_second(way + note, ways[way][1], arguments.new_tokens)

    rate = tokens_a_second("prefloop", by_sampler, arguments.new_tokens)
    peers = {way: by_transformers(way) for way in ways}
    best = max(peers, key=peers.__getitem__)
    adapter.merge_and_unload()
    merged = by_transformers(best, ", merged beforehand")
    share = 2 * theirs.num_parameters() * rate / 1e9 / ceiling()
    print(
        f"{rate / peers[best]:.2f}× the fastest on peft's layers, {rate / merged:.2f}× it merged;",
        f"reply tokens alone use {share:.0%} of the ceiling",
    )


if __name__ == "__main__":
    set_up_process()
    main()
