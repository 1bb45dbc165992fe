"""Saving a job's progress, and picking it up again."""

import contextlib
import itertools
import json
import os
import sys
import time
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mxnet import gluon

from .. import activity
from ..backend.optimizer import updates_on_store
from ..comm.group import failing_together, run_on
from ..consistency.rng import draw_seed
from ..errors import TrainingError
from ..job import Job, current_job
from . import archive, folder, format1, format2, parts
from .encoding import Encoder
from .model import Model
from .settings import refuse_changes
from .worker_state import GlobalGenerators
from .writer import CheckpointWriter

STEPS_BETWEEN_CLOCK_CHECKS = 32  # the workers must agree on the time, which costs a message


class Checkpoints:
    """Keeps the latest two checkpoints of a job in a folder. All of it is collective.

    Every host keeps a copy. On `restore` the newest checkpoint that any worker can see goes to all
    of them, so hosts need share no disk, and any of them may be lost. After SIGTERM, the next
    `save_if_due` or `save` saves and exits with code 143; so does a barrier in dist_async.

    Args:
        path: the folder. Only one job at a time may use it.
        net: the network, initialized; or a list or dictionary of them, as a GAN has.
        trainer: its trainer, or a list or dictionary of them: ours, or a `gluon.Trainer` with
            `update_on_kvstore=False`.
        job: by default, the job that this process has joined.
        settings: JSON data that must be the same to resume, such as the data set's name and the
            batch size. The network's shapes, the optimizer and its first learning rate are always
            checked.
        start_new: move the folder's run aside to `previous-N`, and start afresh.
        seconds: how often `save_if_due` saves.
        seed: for MXNet's random numbers. Their state cannot be read, so they are seeded anew from
            this, the step and the rank wherever a checkpoint may be taken. By default it is drawn
            from MXNet's generator at the first such step, and so follows your `mx.random.seed`.
            Two `Checkpoints` of one run share it.
        state: your own objects that have state, by name, such as an average of the weights. Each
            needs `state_dict()` and `load_state_dict(state)`. Every worker gets its own back.

    Attributes:
        notes: JSON data of your own. The leader's is saved, and restored on all workers.
        began: when the run began. It tells this run's files from those of others.
        seconds_saving: how long this worker has spent in `save`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        net: gluon.Block | Sequence[gluon.Block] | Mapping[str, gluon.Block],
        trainer: gluon.Trainer
        | Sequence[gluon.Trainer]
        | Mapping[str, gluon.Trainer]
        | None = None,
        job: Job | None = None,
        settings: dict[str, Any] | None = None,
        start_new: bool = False,
        seconds: float = 180,
        seed: int | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self.path, self.net, self.trainer = Path(path), net, trainer
        self.job = job or current_job()
        self.settings = json.loads(json.dumps(settings or {}))
        self.seconds, self.seed = seconds, seed
        self.notes: dict[str, Any] = {}
        self.seconds_saving = 0.0
        self._model = Model(self.job, net, trainer, state or {})
        self.job.rng.note_run(self._model.trainers.values())
        self._last_saved = time.monotonic()
        self._restored_step = 0
        self._saved_step: int | None = None
        # The step and the updates done when the script last offered to save.
        self._last_chance: tuple[int, int] | None = None
        if any(map(updates_on_store, self._model.trainers.values())):
            raise TrainingError(
                "this trainer keeps its optimizer's state in the kvstore, where it cannot be "
                "saved; use gluondist.Trainer, or pass update_on_kvstore=False"
            )
        self._writer = CheckpointWriter(self.job, self.path, start_new)
        self.began: float = self.job.broadcast(time.time())
        self._preemption = self.job.preemption
        self._preemption.add_saver(self._writer)
        self.job.keys.while_waiting.append(self._save_if_preempted_while_waiting)

    @property
    def writes(self) -> bool:
        """Whether this worker is the one that writes its host's folder."""
        return self._writer.writes

    def restore(self) -> int:
        """Load the newest whole checkpoint. Returns its step, or 0 if there is none."""
        self._model.note_restore()
        step = self._restored_step = self._restore_newest()
        self.job.resumes.add(self._model, step)
        return step

    def _restore_newest(self) -> int:
        found = self._writer.steps_of_the_latest_run()
        places = [(step, rank) for rank, steps in enumerate(found) for step in steps]
        places.sort(key=lambda place: (-place[0], place[1] != self.job.leader))
        damaged: list[tuple[int, int]] = []
        for step, rank in places:
            file = folder.checkpoint_file(self.path, step)
            outline, damage = run_on(self.job, rank, lambda: _outline(file))  # noqa: B023
            if damage:
                if self.job.is_leader and step not in dict(damaged):
                    print(f"warning: {file} is damaged ({damage})", file=sys.stderr)
                damaged.append((step, rank))
                continue
            self._load(file, rank, archive.parse(outline))
            if self.job.is_leader and step not in found[self.job.leader]:
                print(f"{file} is not on this host; rank {rank}'s host had a copy")
            for bad in (s for s, owner in damaged if owner == self.job.rank):
                folder.mark_damaged(folder.checkpoint_file(self.path, bad))
            self._reseed(step)
            return int(step)
        if damaged:
            raise TrainingError(
                f"every checkpoint in {self.path} is damaged. Put back a whole one, or start a "
                "new model (--start-new-model), which moves them aside."
            )
        if self.seed is not None:
            self._reseed(0)
        return 0

    @activity.doing("saving")
    def save(self, step: int) -> None:
        """Save now. `step` is the number of steps done; call it at the same step on all workers."""
        started, job = time.perf_counter(), self.job
        if job.is_async:
            self._last_chance = step, self._model.updates()
            job.barrier()  # SIGTERM may end this wait, but none of those that follow
            self._last_chance = None
        job.resumes.check(job.is_leader)
        job.resumes.check_late_rate(self._model, step, job.is_leader)
        self._reseed(step)
        self._model.fetch_shares()
        with failing_together(job):
            own, encoder = self._model.encode_parts()
            notes = archive.pack(self.notes) if job.is_leader else None
        notes = job.broadcast(notes)
        workers, others_arrays = parts.exchange(job, own, encoder, self.writes)
        with failing_together(job):
            try:
                if self.writes:
                    self._write(step, archive.unpack(notes), workers, encoder, others_arrays)
            finally:
                deque(others_arrays, maxlen=0)  # read to the end: every worker helps to send them
        self._last_chance = step, self._model.updates()
        self.seconds_saving += time.perf_counter() - started
        if job.sum(bool(self._preemption.signalled_at)):
            self._stop()

    def save_if_due(self, step: int) -> None:
        """Call it after every step. Every 32nd saves, if `seconds` have passed since the last."""
        self.job.resumes.note_offer(self._model, step)
        checks_clock = step % STEPS_BETWEEN_CLOCK_CHECKS == 0
        is_due = checks_clock and time.monotonic() - self._last_saved >= self.seconds
        is_awaited = self._preemption.is_waiting_for(self._writer)
        if self.job.is_async:  # each host saves alone, so that nobody waits for anybody
            if names := self._parts_that_cannot_merge():
                raise TrainingError(
                    f"in dist_async, save_if_due can save only one worker's {names[0]}. Use save, "
                    "or give it a method merge_state_dicts, to make every worker's from that one"
                )
            self._last_chance = step, self._model.updates()
            if is_due and self.writes:
                self._save_alone(step)
            self._save_alone_if_preempted(step)
        elif is_awaited and self._preemption.is_agreed:
            self.save(step)
        elif checks_clock:
            is_preempted = is_awaited and self._preemption.signalled_at
            if self.job.sum(bool((is_due and self.job.is_leader) or is_preempted)):
                self.save(step)
            else:
                self._reseed(step)

    def close(self) -> None:
        """Give up the folder before the process ends."""
        self._writer.close()
        self._model.close()
        self._preemption.remove_saver(self._writer)
        with contextlib.suppress(ValueError):
            self.job.keys.while_waiting.remove(self._save_if_preempted_while_waiting)

    def add_part(self, kind: str, trainer: gluon.Trainer, part: parts.Part) -> None:
        """For a trainer's part that is made after `restore`, such as its `Precision`.

        It gets any state that was saved, which must be plain JSON: this worker's, or else
        the first's, if the number of workers has changed.
        """
        labels = (label for label, own in self._model.trainers.items() if own is trainer)
        name = f"{kind} {next(labels, 'of another trainer')}"
        if name in self._model.unclaimed:
            part.load_state_dict(self._model.unclaimed[name])
        self._model.parts[name] = part

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """For work that follows `restore`, and that an unbroken run does not do at that step."""
        generators = GlobalGenerators()
        before = generators.state_dict()
        yield
        if self._restored_step:
            generators.load_state_dict(before)
            self._reseed(self._restored_step)

    def _parts_that_cannot_merge(self) -> list[str]:
        return [n for n, part in self._model.scripts_parts.items() if not parts.can_merge(part)]

    def _save_alone(self, step: int) -> None:
        own, encoder = self._model.encode_parts()
        self._write(step, self.notes, [own], encoder)

    def _save_alone_if_preempted(self, step: int | None) -> None:
        """In dist_async no message joins the workers, so they leave word in the folder.

        `step` is None if this worker cannot save now.
        """
        writer = self._writer
        if not self._preemption.is_waiting_for(writer):
            return
        if self._preemption.signalled_at:
            writer.announce("preempted")
        if writer.is_announced("preempted") and self.writes and step is not None:
            if step != self._saved_step:
                self._save_alone(step)
            writer.announce("saved")
        if writer.is_announced("saved"):
            self._stop()

    def _save_if_preempted_while_waiting(self) -> None:
        """At a barrier in dist_async, which a slower worker may take minutes to reach."""
        step, updates = self._last_chance or (None, 0)
        # The script may not have told us the number of its last step. That one is then repeated.
        is_recent = self._model.updates() - updates <= len(self._model.trainers)
        can_save = step == self._saved_step or not self._parts_that_cannot_merge()
        self._save_alone_if_preempted(step if is_recent and can_save else None)

    def _stop(self) -> None:
        if self.job.is_leader and self._saved_step is not None:
            print(f"saved step {self._saved_step} in {self.path}, on SIGTERM", flush=True)
        self._preemption.mark_saved(self._writer)

    @activity.doing("saving")
    def _write(
        self,
        step: int,
        notes: dict[str, Any],
        workers: list[Any],
        encoder: Encoder,
        others_arrays: Iterable[Any] = (),
    ) -> None:
        checkpoint = {
            "format_version": archive.FORMAT_VERSION,
            "step": step,
            "began": self.began,
            "seed": self.seed,
            "settings": self.settings,
            "notes": notes,
            **self._model.shared_state(encoder),
            "workers": workers,
        }
        self._writer.write(step, checkpoint, itertools.chain(encoder.arrays.items(), others_arrays))
        self._last_saved, self._saved_step = time.monotonic(), step

    def _load(self, file: Path, owner: int, saved: Any) -> None:
        """Only worker `owner` has the file. It broadcasts the arrays one at a time."""
        with (
            zipfile.ZipFile(file) if self.job.rank == owner else contextlib.nullcontext() as opened
        ):
            source = archive.Source(self.job, owner, opened)
            try:
                version = saved.get("format_version") if isinstance(saved, dict) else None
                if version not in range(1, archive.FORMAT_VERSION + 1):
                    raise TrainingError(f"its format is {version}, so it needs a newer gluondist")
                refuse_changes(self.job, saved["settings"], self.settings, version == 1)
                model = self._model if version == 1 else self._model.named_like(saved)
                if version == 1:
                    saved = format1.as_format_2(saved, model, source.fetch)
                if version in (1, 2):
                    saved = format2.as_format_3(saved, model)
                model.restore(saved, source)
            except TrainingError as error:
                raise TrainingError(
                    f"cannot resume from {file}: {error}. Choose another folder, or start a new "
                    "model (--start-new-model), which moves this run aside."
                ) from None
        self.notes.update(saved["notes"])
        self.began = saved.get("began", 0)
        self.seed = saved["seed"]  # None if the leader saved alone, before one was drawn

    def _reseed(self, step: int) -> None:
        if self.seed is None:
            shared = self.job.rng.run_seed
            self.seed = int(self.job.broadcast(draw_seed())) if shared is None else shared
        self.job.rng.reseed(self.seed, step)


def _outline(file: Path) -> tuple[str, str]:
    """What the file holds, or else what is wrong with it."""
    try:
        return archive.outline(file), ""
    except archive.Damaged as error:
        return "", str(error)
    except OSError as error:
        raise TrainingError(f"cannot read {file}: {error.strerror}") from None
