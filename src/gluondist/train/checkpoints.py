"""Saving a job's progress, and picking it up again."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import mxnet as mx
import numpy as np
from mxnet import gluon

from . import archive, engine, folder, state
from .errors import TrainingError
from .job import Job, current_job

STEPS_BETWEEN_LOOKS = 32  # at the clock: the workers must agree on it, which costs a message


class Checkpoints:
    """Keeps the latest two checkpoints of a job in a folder. All of it is collective.

    The leader writes. On `restore` the newest checkpoint that any worker can see goes to all of
    them, so hosts need share no disk.

    Args:
        path: the folder. Only one job at a time may use it.
        net: the network, initialized.
        trainer: its trainer: ours, or a `gluon.Trainer` with `update_on_kvstore=False`.
        job: by default, the job that this process has joined.
        settings: JSON data that must be the same to resume, such as the data set's name and the
            batch size. The network's shapes, the optimizer and its first rate are checked anyway.
        start_new: move the folder's run aside to `previous-N`, and start afresh.
        seconds: how often `save_if_due` saves.
        seed: for MXNet's random numbers. Their state cannot be read, so they are seeded anew from
            this, the step and the rank wherever a checkpoint may be taken. By default it is drawn
            from MXNet's generator, and so follows your `mx.random.seed`.

    Attributes:
        notes: JSON data of your own, saved and restored with the rest.
        seconds_saving: how long this worker has spent in `save`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        net: gluon.Block,
        trainer: gluon.Trainer | None = None,
        job: Job | None = None,
        settings: dict[str, Any] | None = None,
        start_new: bool = False,
        seconds: float = 180,
        seed: int | None = None,
    ) -> None:
        self.path, self.net, self.trainer = Path(path), net, trainer
        self.job = job or current_job()
        self.settings = json.loads(json.dumps(settings or {}))
        self._first_rate = float(trainer.learning_rate) if trainer else None
        if seed is None:
            seed = self.job.broadcast(int(mx.nd.random.randint(0, 2**31 - 1).asscalar()))
        self.seconds, self.seed = seconds, seed
        self.notes: dict[str, Any] = {}
        self.seconds_saving = 0.0
        self._last_saved = time.monotonic()
        self._lock: IO[str] | None = None
        if trainer and engine.updates_on_store(trainer):
            raise TrainingError(
                "this trainer keeps its optimizer's state in the kvstore, where it cannot be "
                "saved; use gluondist.Trainer, or pass update_on_kvstore=False"
            )
        self._on(self.job.leader, lambda: self._claim(start_new))
        if start_new:  # a host that once led may still hold the old run
            if not self.job.is_leader and self._steps():
                with contextlib.suppress(TrainingError), folder.lock(self.path):
                    folder.move_run_aside(self.path)
            self.job.barrier()

    def restore(self) -> int:
        """Load the newest whole checkpoint. Returns its step, or 0 if there is none."""
        found = self.job.gather(self._steps())
        places = [(step, rank) for rank, steps in enumerate(found) for step in steps]
        places.sort(key=lambda place: (-place[0], place[1] != self.job.leader))
        damaged: list[tuple[int, int]] = []
        for step, rank in places:
            data = self._on(rank, lambda: self._read(step))  # noqa: B023
            try:
                self._load(archive.unpack(data))
            except archive.Damaged as error:
                if self.job.is_leader and step not in dict(damaged):
                    print(f"warning: {self._file(step)} is damaged ({error})", file=sys.stderr)
                damaged.append((step, rank))
                continue
            except TrainingError as error:
                raise TrainingError(
                    f"cannot resume from {self._file(step)}: {error}. Choose another folder, or "
                    "start a new model (--start-new-model), which moves this run aside."
                ) from None
            for bad in (self._file(s) for s, owner in damaged if owner == self.job.rank):
                with contextlib.suppress(OSError):
                    bad.rename(bad.with_suffix(".damaged"))
            self._reseed(step)
            return int(step)
        if damaged:
            raise TrainingError(
                f"every checkpoint in {self.path} is damaged. Put back a whole one, or start a "
                "new model (--start-new-model), which moves them aside."
            )
        self._reseed(0)
        return 0

    def save(self, step: int) -> None:
        """Save now. `step` is the number of steps done; call it at the same step on all workers."""
        started = time.perf_counter()
        workers = self.job.gather(self._own_state())
        self._on(self.job.leader, lambda: self._write(step, workers))
        self._reseed(step)
        self.seconds_saving += time.perf_counter() - started

    def save_if_due(self, step: int) -> None:
        """Call it after every step. Every 32nd saves, if `seconds` have passed since the last."""
        if step % STEPS_BETWEEN_LOOKS:
            return
        is_due = self.job.is_leader and time.monotonic() - self._last_saved >= self.seconds
        if self.job.is_async:  # the leader saves alone, so that nobody waits for anybody
            if is_due:
                self._write(step, [self._own_state()])
        elif self.job.sum(is_due):
            self.save(step)
        else:
            self._reseed(step)

    def close(self) -> None:
        """Give up the folder before the process ends."""
        if self._lock:
            folder.unlock(self._lock)

    def _on(self, rank: int, work: Callable[[], bytes | None]) -> Any:
        """One worker does the work. All get its result, or its error."""
        result: bytes | str | None = None
        if self.job.rank == rank:
            try:
                result = work()
            except TrainingError as error:
                result = str(error)
        result = self.job.broadcast(result, rank)
        if isinstance(result, str):
            raise TrainingError(result)
        return result

    def _own_state(self) -> bytes:
        return archive.pack(state.worker_state_of(self.net, self.trainer))

    def _claim(self, start_new: bool) -> None:
        self._lock = folder.lock(self.path)
        if start_new and (aside := folder.move_run_aside(self.path)):
            print(f"moved the earlier run to {aside}")

    def _file(self, step: int) -> Path:
        return self.path / f"checkpoint-{step:08d}.npz"

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"checkpoint-(\d{8,})\.npz", p.name) for p in self.path.glob("*.npz"))
        return sorted(int(name[1]) for name in names if name)

    def _read(self, step: int) -> bytes:
        try:
            return self._file(step).read_bytes()
        except OSError as error:
            raise TrainingError(f"cannot read {self._file(step)}: {error.strerror}") from None

    def _write(self, step: int, workers: list[bytes]) -> None:
        if (latest := max(self._steps(), default=0)) > step:
            raise TrainingError(
                f"{self.path} holds step {latest} of another run, and this is step {step}. "
                "Call restore() to carry on from there, or pass start_new=True."
            )
        weights = state.weights_of(self.net)
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise TrainingError(f"the weights at step {step} hold NaN or infinity; not saving them")
        checkpoint = {
            "format_version": archive.FORMAT_VERSION,
            "step": step,
            "seed": self.seed,
            "first_rate": self._first_rate,
            "settings": self.settings,
            "notes": self.notes,
            "weights": weights,
            "optimizer": self.trainer and state.optimizer_of(self.trainer),
            "workers": [archive.unpack(worker) for worker in workers],
        }
        with folder.writing(self._file(step)) as path:
            path.write_bytes(archive.pack(checkpoint))
        for old in [earlier for earlier in self._steps() if earlier < step][:-1]:
            self._file(old).unlink()
        self._last_saved = time.monotonic()

    def _load(self, saved: Any) -> None:
        version = saved.get("format_version") if isinstance(saved, dict) else None
        if version != archive.FORMAT_VERSION:
            raise TrainingError(f"its format is {version}, so it needs a newer gluondist")
        changed = [
            f"{key} {saved['settings'].get(key)!r}, not {self.settings.get(key)!r}"
            for key in {**saved["settings"], **self.settings}
            if saved["settings"].get(key) != self.settings.get(key)
        ]
        if changed:
            raise TrainingError(f"it was trained with {'; '.join(changed)}")
        state.set_weights(self.net, saved["weights"])
        if self.trainer and saved["optimizer"]:
            state.set_optimizer(self.trainer, saved["optimizer"])
            if (rate := saved["first_rate"]) != self._first_rate:
                raise TrainingError(f"it began at the rate {rate}, not {self._first_rate}")
        state.set_worker_state(
            self.net, self.trainer, saved["workers"], self.job.rank, self.job.size
        )
        self.notes.update(saved["notes"])
        self.seed = saved["seed"]

    def _reseed(self, step: int) -> None:
        seed = np.random.SeedSequence([self.seed, step, self.job.rank]).generate_state(1)[0]
        mx.random.seed(int(seed >> 1))
