"""A Gluon trainer that gives the right answer on a distributed kvstore."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from mxnet import gluon, nd

from . import activity, gluon_arguments
from .backend import arrays, private_api
from .backend.optimizer import LocalOptimizer, link_parameters
from .comm.buckets import Bucket
from .comm.compression import CODECS
from .consistency import hyperparameters
from .consistency.script_checks import ScriptChecks
from .context import Context
from .errors import TrainingError
from .job import Job
from .modes.asynchronous import Asynchronous
from .modes.local_sgd import LocalSGD, Round
from .modes.synchronous import Synchronous
from .sparse.parameter import PendingRows, TableParameter

COMPRESSIONS = tuple(CODECS)


def _of_context(name: str) -> Any:
    """An attribute of the trainer that is kept in its context, where the mode reads it."""

    def write(trainer: Any, value: Any) -> None:
        _refuse_what_cannot_work(replace(trainer._context, **{name: value}))
        setattr(trainer._context, name, value)

    return property(lambda trainer: getattr(trainer._context, name), write)


class Trainer(gluon.Trainer):
    """`gluon.Trainer` for any number of workers. Making one is collective.

    All workers start from the leader's weights, and from then on draw random numbers of their
    own. In the synchronous modes the store only sums gradients and each worker applies the
    optimizer, so N workers equal one worker on the same global batches. In `dist_async` the
    servers apply it. Either way schedules, `lr_mult` and `set_learning_rate` work as they do in
    one process.

    Where shapes are deferred, the first forward pass is collective too. So load or inspect the
    network before making the trainer, or do so on every worker. In `dist_async` the servers own
    the weights from the first step on, and only the learning rate may change.

    Args:
        params: the parameters, as from `net.collect_params()`, already initialized.
        optimizer: a Gluon optimizer, or its name.
        optimizer_params: its settings, if it is given by name.
        job: by default, the job that this process has joined.
        compression: "none", "fp16" or "2bit": the gradient compression.
        max_grad_norm: clip the global batch's mean gradient to this norm.
        sync_every: above 1, each worker steps alone, and their weights are averaged at every step
            whose number is a multiple of this (local SGD). `step` still takes the global batch.
        shard_optimizer: spread the optimizer's state over the servers, or with MPI over the
            workers. The weights are the same. In `dist_async` it is on the servers anyway.
        kvstore: as Gluon's. It must not contradict the mode that the job has joined with.
        compression_params: as Gluon's, if it asks for no compression. Use `compression`.
        update_on_kvstore: as Gluon's, if it fits the mode: true only in `dist_async`.

    Attributes:
        named: the parameters, by the names under which the workers match them.
        seconds_waiting: how long this worker has waited for the store, and so for other workers.
    """

    takes_local_batch = False
    compression = _of_context("compression")
    max_grad_norm = _of_context("max_grad_norm")
    seconds_waiting = _of_context("seconds_waiting")

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        job: Job | None = None,
        compression: str = "none",
        max_grad_norm: float | None = None,
        sync_every: int = 1,
        *,
        shard_optimizer: bool = False,
        kvstore: Any = None,
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        # Passed by position, Gluon's three arguments land in ours, but have other types.
        if not isinstance(job, Job | None):
            job, kvstore = None, job
        if not isinstance(compression, str):
            compression, compression_params = "none", compression
        if isinstance(max_grad_norm, bool):
            max_grad_norm, update_on_kvstore = None, max_grad_norm
        self.job = job = gluon_arguments.job_for(job, kvstore)
        gluon_arguments.refuse_unsupported(job, compression_params, update_on_kvstore)

        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        link_parameters(self)
        local_optimizer = LocalOptimizer(self)
        unnamed = {
            str(index): parameter for index, parameter in enumerate(local_optimizer.parameters)
        }
        context = Context(
            job, local_optimizer, unnamed, compression, max_grad_norm, sync_every, shard_optimizer
        )
        _refuse_what_cannot_work(context)
        hyperparameters.refuse_differences(
            job, {"sync_every": int(sync_every), "shard_optimizer": bool(shard_optimizer)}
        )

        names = job.initial_weights.of_trainer(local_optimizer, params)
        self.named = names.for_lookup()
        self._context = replace(context, named=names.named)
        self.parameters, self.tables = self._context.parameters, self._context.tables
        job.rng.start_training()
        job.frozen_bias_fix.cover(self.parameters)
        job.gluon_trainers.has_exchanged = True
        for name, parameter in self.named.items():
            if isinstance(parameter, TableParameter):
                parameter.ensure_table(name).set_optimizer(self.optimizer)

        steps_alone = bool(sync_every > 1 and job.size > 1)
        self._round = Round(self._context, steps_alone)
        self.local = LocalSGD(self._context, self._round) if steps_alone else None
        self._mode = self.local or (Asynchronous if job.is_async else Synchronous)(self._context)
        self.shards = self._mode.shards if isinstance(self._mode, Synchronous) else None
        self._checks = ScriptChecks(self._context, names)
        self._has_stepped = False

    @property
    def sync_every(self) -> int:
        """It cannot be changed, but a run may resume with another."""
        return int(self._context.sync_every)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update the weights. `batch_size` is the global one, since gradients are summed.

        A layer that any worker used is updated; `ignore_stale_grad` is for one that none did.
        """
        size = float(
            batch_size.asnumpy().item() if isinstance(batch_size, nd.NDArray) else batch_size
        )
        self._checks.before_step(size)
        if not self._has_stepped:  # the initializers' scratch arrays will not be needed again
            arrays.return_freed_memory()
            self._has_stepped = True
        self._mode.step(size, ignore_stale_grad)
        self.job.rng.start_training()  # again, in case the script has set a new seed
        activity.stepped(self.optimizer.num_update)

    def allreduce_grads(self) -> None:
        """Replace each gradient by its sum over all devices and workers. Follow with `update`."""
        self._checks.before_exchange()
        self._mode.allreduce_grads()

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The same as `step`. Neither sums a gradient again that `allreduce_grads` has summed."""
        Trainer.step(self, batch_size, ignore_stale_grad)

    def synchronize(self) -> None:
        """Make all replicas one model. Call it before validating or exporting. Collective.

        It averages BatchNorm's statistics, and then stops the job if any replica differs. That
        covers layers which the first step used but which are not the trainer's. In `dist_async`
        it first waits for all workers and fetches the servers' weights. With `sync_every` it
        first averages the weights.
        """
        self._mode.synchronize()
        self._checks.make_replicas_equal()

    def save_states(self, fname: str) -> None:
        """As Gluon's. Refused where this worker lacks some state, as in `dist_async`."""
        self._refuse_states_held_elsewhere()
        super().save_states(fname)

    def load_states(self, fname: str) -> None:
        """As Gluon's. Every worker must load the same file."""
        self._refuse_states_held_elsewhere()
        super().load_states(fname)

    def placement(self) -> str:
        """One line on where this worker computes and where parameters are updated."""
        devices = self._context.local_optimizer.parameters[0].list_ctx()
        where = "the servers" if self.job.is_async else f"each worker, on {devices[0]}"
        if self.shards:
            where = self.shards.placement()
        return (
            f"worker {self.job.rank} of {self.job.size} computes on "
            f"{', '.join(map(str, devices))}; the store is {self.job.store.type}; "
            f"parameters are updated by {where}"
            + (f", and averaged every {self.sync_every} steps" if self.local else "")
        )

    def buckets(self) -> list[Bucket]:
        """The buckets in which the gradients travel; none on a single device."""
        return self._mode.buckets()

    def parts(self) -> dict[str, Any]:
        """What has state for `Checkpoints` to save, besides what a `gluon.Trainer` has too."""
        return {"round": self._round, "rows": PendingRows(self.tables), **self._mode.parts()}

    def trainable(self) -> list[gluon.Parameter]:
        """The parameters that are not frozen, apart from tables."""
        return self._context.trainable()

    def _refuse_states_held_elsewhere(self) -> None:
        if self.job.is_async or self.tables:
            raise TrainingError(
                "in dist_async, and for a SparseEmbedding, the optimizer's state is on the "
                "servers, and cannot be saved or loaded this way. Use gluondist.Checkpoints."
            )
        if self.shards:
            raise TrainingError(
                "with shard_optimizer no worker has all of the optimizer's state, so it cannot be "
                "saved or loaded this way. Use gluondist.Checkpoints."
            )


def _refuse_what_cannot_work(context: Context) -> None:
    compression, max_grad_norm = context.compression, context.max_grad_norm
    sync_every, parameters = context.sync_every, context.parameters
    is_async, has_tables = context.job.kvstore == "dist_async", bool(context.tables)
    if compression not in COMPRESSIONS:
        reason = f"unknown compression {compression!r}; choose from {', '.join(COMPRESSIONS)}"
    elif not isinstance(sync_every, Integral) or sync_every < 1:
        reason = f"sync_every must be a whole number from 1 up, not {sync_every!r}"
    elif sync_every > 1 and is_async:
        reason = "dist_async cannot use sync_every: its servers update the weights at each step"
    elif sync_every > 1 and context.shard_optimizer:
        reason = "shard_optimizer cannot use sync_every: a worker that steps alone needs all state"
    elif sync_every > 1 and has_tables:
        reason = "a SparseEmbedding cannot use sync_every: no worker has a copy to train alone"
    elif any(map(private_api.has_sparse_weight, parameters)):
        reason = "row_sparse weights are not supported; use gluondist.SparseEmbedding(rows, width)"
    elif has_tables and max_grad_norm is not None:
        reason = "a SparseEmbedding's gradient cannot be clipped by norm; use clip_gradient"
    elif is_async and compression != "none":
        reason = "dist_async cannot use compression: its servers need whole gradients"
    elif is_async and max_grad_norm is not None:
        reason = "dist_async has no global gradient to clip; use the optimizer's clip_gradient"
    else:
        return
    raise TrainingError(reason)
