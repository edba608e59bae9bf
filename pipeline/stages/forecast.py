"""The memory and disk that a command's training will take: said before it starts, and refused if too much."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal

import psutil
import torch
from safetensors import SafetensorError
from tqdm import tqdm

from ...data.errors import UserError, is_out_of_memory
from ...data.progress import say
from ...reward_model.ensemble.model import CLASSIFIER, ensemble_folder, read_manifest
from ...reward_model.sources import FUNCTION
from ...runtime.compute import Compute
from ...runtime.footprint import FP32, ModelSize, Trained
from ...runtime.hub import locate
from ...runtime.memory import free_bytes, local_processes
from ...runtime.settings import LoraSettings
from ..run.records import Record, Supervised, Training
from .context import Run
from .sft import wanted_sft
from .trainings import wanted_training

Stage = Literal["sft", "ppo"]
LIBRARIES = 500_000_000  # bytes that torch and transformers take once imported
SHORT = 512  # tokens of a prompt and its reply, as advice


@dataclass(frozen=True)
class Plan:
    """What decides one stage's needs."""

    stage: Stage
    size: ModelSize
    compute: Compute
    processes: int
    sharded: bool
    rank: int | None  # of the adapter
    recomputes: bool
    length: int  # of the longest prompt with its reply
    batch_tokens: int  # at most, of one process's share of a batch
    rewards: int = 0  # bytes of the models that give the reward
    separate_critic: bool = False

    @property
    def trained(self) -> Trained:
        return Trained.of(self.size, self.rank, self.compute, self.processes, self.sharded)

    def memory(self, whole_batches: bool = False) -> int:
        """Of each process. The least is with one sequence at a time, to which batches shrink if they must."""
        size, compute, trained = self.size, self.compute, self.trained
        length, shape = self.length, size.shape
        tokens = max(length, self.batch_tokens) if whole_batches else length
        passed = max(length, min(tokens, compute.batch_tokens))
        held = trained.held * (1 + self.separate_critic) + self.rewards
        learning = trained.learning + passed * shape.training(compute, length, self.recomputes)
        if self.stage == "sft":
            return held + learning
        held += 0 if self.rank else size.frozen(compute) + size.head * compute.dtype.itemsize  # the reference
        cached = max(length, min(tokens, 32 * compute.batch_tokens))
        return held + max(learning, trained.sampling + cached * shape.decoding(compute, length))

    def main_memory(self) -> int:
        """Of one machine, beside its accelerators: the most that loading, saving or exporting holds."""
        whole = self.size.parameters * FP32
        loading = local_processes() * (self.size.frozen(self.compute) if self.rank else whole)
        return max(loading, self.trained.saved * (1 + self.separate_critic), whole)

    def remedies(self) -> dict[str, dict[str, Any]]:
        """Changes to the settings, the mildest first, with what each would make of the plan."""
        lengths = "policy.max_new_tokens" if self.stage == "ppo" else "sft.max_reply_tokens"
        options: dict[str, dict[str, Any]] = {
            f"set {self.stage}.activation_checkpointing=true": {"recomputes": True},
            "set ppo.critic=none": {"separate_critic": False},
            f"set {self.stage}.lora={{}}": {"rank": self.rank or LoraSettings().rank},
            "name a smaller reward.backbone or ppo.reward_model": {"rewards": self.rewards // 10},
            f"lower policy.max_prompt_tokens and {lengths}": {"length": min(self.length, SHORT)},
        }
        return {text: change for text, change in options.items() if replace(self, **change) != self}

    def advice(self, room: int, need: Callable[["Plan"], int] = memory) -> str:
        """The fewest changes with which it fits."""
        remedies = self.remedies()
        for count in range(1, len(remedies) + 1):
            for texts in combinations(remedies, count):
                changes = {name: value for text in texts for name, value in remedies[text].items()}
                if need(replace(self, **changes)) <= room:
                    return ", and ".join(texts)
        return "name a smaller policy.model"


@contextmanager
def forecast(run: Run, command: str) -> Iterator[None]:
    """Around a command's stages. Running out of memory all the same gives the same line, and no traceback."""
    plans, rounds = [], []
    with suppress(UserError, SafetensorError):  # a model or file that is wrong is named by its stage
        plans, rounds = _plans(run, command)
    room = min(run.ranks.each(lambda: _room(run.compute.device)))
    largest = max(plans, key=lambda plan: plan.memory(whole_batches=True), default=None)
    if largest:
        _check_memory(plans, room)
        beside = "" if run.compute.device.type == "cpu" else f"; {_checked_main_memory(run, plans)}"
        run.forecast = f"{_figures(largest, room)}{beside}; and {_checked_disk(run, plans, rounds)}"
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        figures = f"; {_figures(largest, room)}" if largest else ""
        advice = next(iter(largest.remedies() if largest else ()), "name a smaller model")
        raise UserError(
            f"out of memory{figures}: lower compute.batch_tokens from {run.compute.batch_tokens}, "
            f"or {advice}. What was saved is intact"
        ) from None
    if run.options.dry_run and run.forecast and run.work_to_come:
        say(run.forecast)


def _plans(run: Run, command: str) -> tuple[list[Plan], list[int]]:
    """Of the trainings that the command has still to do, and the rounds of PPO among them."""
    config = run.config
    tunes = command != "reward" and config.sft.data and not run.decide(wanted_sft(run)).done

    def is_done(round: int) -> bool:
        """By the settings. Whether new votes will change a round's reward is known only later."""
        record = run.history.finished(Training, round)
        if record is None or tunes:
            return False
        return not record.inputs.changes(wanted_training(run, round).inputs.replace(content={}))

    last = config.labelling.rounds if command == "run" else run.history.current_round(config.labelling.rounds)
    trains = command in ("run", "ppo") and config.ppo.steps
    rounds = [round for round in range(1, last + 1) if trains and not is_done(round)]
    stages: dict[Stage, object] = {"sft": tunes, "ppo": rounds}
    return [_plan(run, stage) for stage, is_due in stages.items() if is_due], rounds


def _check_memory(plans: Sequence[Plan], room: int) -> None:
    for plan in plans:
        if plan.memory() > room:
            raise UserError(f"{_figures(plan, room)}: {plan.advice(room)}")


def _checked_main_memory(run: Run, plans: Sequence[Plan]) -> str:
    plan = max(plans, key=Plan.main_memory)
    room = min(run.ranks.each(lambda: _room(torch.device("cpu")) * local_processes()))
    figures = f"{_size(plan.main_memory())} of main memory, of {_size(room)} free"
    if plan.main_memory() > room:
        advice = plan.advice(room, Plan.main_memory)
        raise UserError(f"to load and save its models, {plan.stage} needs {figures}: {advice}")
    return figures


def _checked_disk(run: Run, plans: Sequence[Plan], rounds: Sequence[int]) -> str:
    disk = sum(_disk(run, plan, rounds) for plan in plans)
    if plans[0].stage == "sft":  # its points of resumption are gone before PPO begins
        begun = run.history.current(Supervised)
        disk = max(disk, 2 * plans[0].trained.saved - _written(run, [begun]))
    nearest = next(path for path in (run.folder.path, *run.folder.path.absolute().parents) if path.exists())
    free = run.ranks.on_main(lambda: shutil.disk_usage(nearest).free)
    on_disk = f"{_size(disk)} of disk, of {_size(free)} free"
    if disk > free:
        smaller = ", lower ppo.checkpoints or set ppo.lora={}" if rounds and not plans[-1].rank else ""
        raise UserError(f"this run needs {on_disk}: name another run_dir{smaller}")
    return on_disk


def _plan(run: Run, stage: Stage) -> Plan:
    config, ranks = run.config, run.ranks
    settings = config.ppo if stage == "ppo" else config.sft
    length = SHORT  # demonstrations are not read yet
    if stage == "ppo":
        longest = max(run.training_prompts, key=lambda prompt: len(str(prompt.content)))
        length = len(run.codec.encode([longest])[0]) + config.policy.max_new_tokens
    return Plan(
        stage,
        ModelSize.of(run.base_model),
        run.compute,
        ranks.size,
        sharded=ranks.sharded and stage == "ppo",
        rank=settings.lora and settings.lora.rank,
        recomputes=settings.activation_checkpointing,
        length=length,
        batch_tokens=length * settings.batch_size // ranks.size,
        rewards=_reward_bytes(run) if stage == "ppo" else 0,
        separate_critic=stage == "ppo" and config.ppo.critic == "separate",
    )


def _reward_bytes(run: Run) -> int:
    config = run.config
    own = [config.reward.backbone or config.policy.model, *config.reward.views]
    names = (*config.ppo.given_rewards, *(own if config.ppo.uses_own_ensemble else ()))
    return sum(_scorer_bytes(name, run.compute) for name in names)


def _scorer_bytes(name: str, compute: Compute) -> int:
    """A function's models are not counted."""
    if FUNCTION.fullmatch(name):
        return 0
    try:
        if folder := ensemble_folder(name):
            manifest = read_manifest(folder)
            views = [manifest["backbone"], *manifest.get("views", [])]
            return sum(_scorer_bytes(view["name"] or str(folder / CLASSIFIER), compute) for view in views)
        size = ModelSize.of(locate(name.partition("#")[0]))
    except UserError:  # a name that is wrong is refused where it is used
        return 0
    unused_head = max(0, size.embeddings - size.head)
    return size.frozen(compute) - unused_head * compute.dtype.itemsize


def _disk(run: Run, plan: Plan, rounds: Sequence[int]) -> int:
    """At its most: a point of resumption is written beside the last one, which it then replaces."""
    model = plan.size.parameters * FP32  # sft/ or policy/
    if plan.stage == "sft":
        return model
    config, trained = run.config, plan.trained
    last = min(config.ppo.checkpoints, config.ppo.steps)
    checkpoints = sum(last if plan.rank or round == config.labelling.rounds else 1 for round in rounds)
    written = _written(run, [run.history.current(Training, round) for round in rounds])
    points = 2 * trained.saved * (1 + plan.separate_critic)
    return max(0, checkpoints * trained.checkpoint + points - written) + model


def _written(run: Run, begun: Sequence[Record | None]) -> int:
    """The bytes of those that are unfinished."""
    paths = (path for record in begun if record and not record.finished for path in run.history.files(record))
    files = (file for path in paths for file in (path, *path.glob("*")) if file.is_file())
    return run.ranks.on_main(lambda: sum(file.stat().st_size for file in files))


def _room(device: torch.device) -> int:
    """On a CPU, with what this process has kept from earlier work and will use again."""
    kept = max(0, psutil.Process().memory_info().rss - LIBRARIES) if device.type == "cpu" else 0
    return free_bytes(device) + kept


def _figures(plan: Plan, room: int) -> str:
    least, usual = _size(plan.memory()), _size(plan.memory(whole_batches=True))
    needed = least if least == usual else f"{least} to {usual}"
    where = plan.compute.device.type + (" in each process" if plan.processes > 1 else "")
    return f"{plan.stage} needs {needed} of memory on {where}, of {_size(room)} free"


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
