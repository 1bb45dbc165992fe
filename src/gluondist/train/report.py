"""What a picture-classifying run shows and writes: progress, metrics, the plot and the summary."""

from __future__ import annotations

import json
import math
import os
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mxnet import nd

from ..data import Dataset
from .checkpoints import Checkpoints
from .errors import TrainingError
from .export import export_model
from .folder import writing
from .progress import Progress
from .recipes import Recipe
from .replicas import weights_sha256
from .trainer import Trainer

LOSS_POINTS = 200


def seconds_since_process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


class Report:
    """Every worker makes one and calls it alike; only the leader prints and writes.

    Its history lives in the checkpoints' notes, so a resumed run carries it on.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        trainer: Trainer,
        data: Dataset,
        recipe: Recipe,
        steps_per_epoch: int,
        first_step: int,
    ) -> None:
        self.job, self.net, self.folder = checkpoints.job, checkpoints.net, checkpoints.path
        self.trainer, self.data, self.recipe = trainer, data, recipe
        self.steps_per_epoch, self.steps = steps_per_epoch, recipe.steps(steps_per_epoch)
        self.step, self.notes = first_step, checkpoints.notes
        self.history: list[dict[str, Any]] = self.notes.setdefault("history", [])
        self.losses: list[list[float]] = self.notes.setdefault("losses", [])
        self._checkpoints = checkpoints
        self._board: Any = None
        if first_step >= self.steps and first_step not in [line["step"] for line in self.history]:
            raise TrainingError(
                f"{self.folder} is at step {first_step}, and this run has only {self.steps}. "
                "Ask for more epochs, or pass --start-new-model."
            )
        self._earlier_seconds = self.notes.get("seconds", 0.0)
        workers = f"{self.job.size} worker{'s' * (self.job.size > 1)}"
        self.title = f"{recipe.model} on {data.name}, {workers}"
        if self.job.is_leader:
            print(f"training {self.title}: {len(data.train):,} pictures, {self.steps} steps")
            if first_step >= self.steps:
                print(f"{self.folder} has finished already; --start-new-model trains again")
            elif first_step:
                print(f"resuming from step {first_step} in {self.folder}")
        self._progress = Progress(first_step, self.steps) if self.job.is_leader else None
        self._restart_clocks()

    def _restart_clocks(self) -> None:
        self._loss, self._pictures, self._seconds = 0.0, 0, 0.0
        self._waited_before = self.trainer.seconds_waiting
        self._since = self._training_clock()

    def _training_clock(self) -> float:
        return time.perf_counter() - self._checkpoints.seconds_saving

    def stepped(self, step: int, losses: list[nd.NDArray]) -> None:
        """After each step, with every device's loss for each of its pictures."""
        loss, pictures = sum(float(part.asnumpy().sum()) for part in losses), sum(map(len, losses))
        if not math.isfinite(loss):
            raise TrainingError(
                f"the loss became {loss} at step {step}. Try a lower learning rate."
            )
        self.step = step
        self._loss, self._pictures = self._loss + loss, self._pictures + pictures
        self._seconds = self._training_clock() - self._since
        self.notes["seconds"] = self._earlier_seconds + seconds_since_process_start()
        if self._progress:
            self._progress.update(step, loss / pictures)
            if step % max(1, self.steps // LOSS_POINTS) == 0:
                self.losses.append([step, round(loss / pictures, 4)])

    def validated(self, correct: int, correct_unmirrored: int, seen: int) -> None:
        """After each validation, with this worker's counts. Collective."""
        waited = self.trainer.seconds_waiting - self._waited_before
        own = [self._loss, self._pictures, self._seconds, waited, correct, correct_unmirrored, seen]
        loss, pictures, seconds, waited, right, right_unmirrored, validated = self.job.sum(own)
        line = {
            "dataset": self.data.name,
            "epoch": round(self.step / self.steps_per_epoch, 3),
            "step": self.step,
            "loss": loss / pictures,
            "accuracy": right / validated,
            "accuracy_unmirrored": right_unmirrored / validated,
            "validated": int(validated),
            "images": int(pictures),
            "images_per_second": pictures / (seconds / self.job.size),
            "waiting": waited / seconds,
            "seconds": self._earlier_seconds + seconds_since_process_start(),
        }
        self.history.append(line)
        if self._progress:
            epoch = round(self.step / self.steps_per_epoch, 2) or line["epoch"]
            self._progress.print(
                f"epoch {epoch:g}  loss {line['loss']:.3f}  {self._accuracy(line)}  "
                f"{line['images_per_second']:,.0f} images/s  waiting {line['waiting']:.0%}"
            )
            self._write_metrics()
            self._write_tensorboard()
        self._restart_clocks()

    def finish(self) -> None:
        """Write the model, the plot and, last of all, summary.json."""
        if not self._progress:
            return
        self._progress.close()
        if self._board:
            self._board.close()
        self._write_metrics()
        export_model(self.folder, self.net, self.data, self.recipe)
        from ..plots import one_run  # Matplotlib is slow to import, and only the leader needs it

        with writing(self.folder / "accuracy.png") as path:
            one_run(self.title, self.history, self.losses).savefig(path)
        last, images = self.history[-1], sum(line["images"] for line in self.history)
        seconds = sum(line["images"] / line["images_per_second"] for line in self.history)
        summary = {
            "format_version": 1,
            "dataset": self.data.name,
            "model": self.recipe.model,
            "kvstore": self.job.kvstore,
            "compression": self.trainer.compression,
            "workers": self.job.size,
            "steps": self.step,
            "accuracy": last["accuracy"],
            "accuracy_unmirrored": last["accuracy_unmirrored"],
            "validated": last["validated"],
            "seconds": last["seconds"],
            "images_per_second": images / seconds,
            "weights_sha256": weights_sha256(self.net.collect_params().values()),
        }
        with writing(self.folder / "summary.json") as path:
            path.write_text(json.dumps(summary, indent=2) + "\n")
        print(
            f"done in {last['seconds']:.0f} s: {self._accuracy(last)} on {last['validated']:,} "
            f"{self.data.name} pictures; the plot is {self.folder / 'accuracy.png'}"
        )

    def _accuracy(self, line: dict[str, Any]) -> str:
        plain = f" ({line['accuracy_unmirrored']:.1%} unmirrored)"
        return f"accuracy {line['accuracy']:.1%}{plain * self.recipe.mirrored_validation}"

    def _write_metrics(self) -> None:
        with writing(self.folder / "metrics.jsonl") as path:
            path.write_text("".join(json.dumps(line) + "\n" for line in self.history))

    def _write_tensorboard(self) -> None:
        if not find_spec("tensorboardX"):
            return
        from tensorboardX import SummaryWriter

        # Each line goes once, except after a restart, when TensorBoard is told to drop the rest.
        folder = str(self.folder / "tensorboard")
        self._board = self._board or SummaryWriter(folder, purge_step=self.step)
        for name in ("loss", "accuracy", "images_per_second", "waiting"):
            self._board.add_scalar(name, self.history[-1][name], self.step)
        self._board.flush()
