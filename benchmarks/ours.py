"""prefloop's side of the training benchmarks: the `ppo` stage, on a folder's job.json."""

from prefloop.pipeline.commands.process import set_up_process

set_up_process()

import gc  # noqa: E402
from statistics import fmean  # noqa: E402

from recorder import Recorder  # noqa: E402
from torch.profiler import profile  # noqa: E402

from prefloop.pipeline.api import run  # noqa: E402
from prefloop.pipeline.ppo.trainer import Trainer  # noqa: E402

gc.freeze()
recorder, take_step = Recorder(), Trainer.step


def recorded_step(trainer: Trainer) -> dict[str, float]:
    if not recorder.rows:
        recorder.begin()
    if "profile" in recorder.job and len(recorder.rows) == recorder.job["steps"] - 1:
        with profile() as profiler:
            metrics = take_step(trainer)
        order = f"self_{'cpu' if trainer.compute.device.type == 'cpu' else 'device'}_time_total"
        (recorder.folder / "profile.txt").write_text(profiler.key_averages().table(order, row_limit=20))
    else:
        metrics = take_step(trainer)
    more = {name: metrics[name] for name in ("first_log_ratio", "rollout_seconds") if name in metrics}
    more["positive"] = fmean(float(rollout.members.mean()) > 0 for rollout in trainer.rollouts)
    recorder.step(trainer.settings.batch_size, metrics["response_tokens"], metrics["kl"], **more)
    return metrics


Trainer.step = recorded_step
unsaved = {"ppo.steps": 10_000, "ppo.save_every": 10_000, "ppo.checkpoints": 1, "data.holdout": 0}
run("default", {"run_dir": str(recorder.folder / "run"), **unsaved, **recorder.job["settings"]}, "ppo")
