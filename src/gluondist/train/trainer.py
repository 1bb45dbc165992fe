"""A Gluon trainer that gives the right answer on a distributed kvstore."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from mxnet import gluon, nd

from . import engine, replicas
from .errors import TrainingError
from .job import Job, current_job
from .pushing import ServerWeights, ready_the_servers, settings_of
from .summing import Bucket, make_buckets

COMPRESSIONS = ("none", "fp16", "2bit")


class Trainer(gluon.Trainer):
    """`gluon.Trainer` for any number of workers. Making one is collective.

    All workers start from the leader's weights. In the synchronous modes the store only adds up
    gradients and each worker applies the optimizer, so N workers equal one worker on the same
    global batches. In `dist_async` the servers apply it. Either way schedules, `lr_mult` and
    `set_learning_rate` work as they do in one process.

    Where shapes are deferred, the first forward pass is collective too. So load or inspect the
    network before making the trainer, or do so on every worker. In `dist_async` the servers own
    the weights and their multipliers from the first step on, and changing them here is an error.

    Args:
        params: the parameters, as from `net.collect_params()`, already initialized.
        optimizer: a Gluon optimizer, or its name.
        optimizer_params: its settings, if it is given by name.
        job: by default, the job that this process has joined.
        compression: "none", "fp16" or "2bit": how gradients travel.
        max_grad_norm: shrink the global batch's mean gradient to this length when it is longer.

    Attributes:
        seconds_waiting: how long this worker has waited for the store, and so for other workers.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        job: Job | None = None,
        compression: str = "none",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        self.parameters = list(params.values() if hasattr(params, "values") else params)
        self.job = job or current_job()
        self.compression, self.max_grad_norm = compression, max_grad_norm
        self.seconds_waiting = 0.0
        self._trainable: list[gluon.Parameter] = []
        self._buckets: list[Bucket] = []
        self._on_servers: ServerWeights | None = None
        self._refuse_what_cannot_work()
        if self.job.is_async:
            ready_the_servers(self.job, self.optimizer)
            self.job.optimizer_on_servers = self.optimizer
        else:
            self.job.store_only_sums = True
        replicas.start_equal(self.job, self.parameters)

    def step(self, batch_size: int, ignore_stale_grad: bool = False) -> None:
        """Update the weights. `batch_size` is the global one, since gradients are summed."""
        if ignore_stale_grad:
            self._settle_stale_gradients()
        if self.job.is_async:
            self._step_on_servers(batch_size)
            return
        self.allreduce_grads()
        if self.max_grad_norm is not None:
            for gradients in zip(*(p.list_grad() for p in self._trainable), strict=True):
                gluon.utils.clip_global_norm(gradients, self.max_grad_norm * batch_size, False)
        self.update(batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Replace each gradient by its sum over all devices and workers. Follow with `update`."""
        if self.job.is_async:
            raise TrainingError("dist_async has no global gradient; call step()")
        buckets = self.buckets()
        if not buckets:
            self._check_finite([parameter.list_grad()[0] for parameter in self._trainable])
            return
        # The engine sends each bucket while the backward pass goes on. MPI and the 2-bit coder
        # work outside the engine, so for them that pass must end first.
        overlaps = self.compression != "2bit" and self.job.kvstore != "mpi"
        for bucket in buckets:
            bucket.collect()
            if overlaps:
                bucket.add_up()
        self._trainable[0].list_grad()[0].wait_to_read()  # the end of the backward pass
        started = time.perf_counter()
        for bucket in buckets:
            if not overlaps:
                bucket.add_up()
        for bucket in buckets:
            bucket.hand_back()
        self._check_finite([bucket.flat[0] for bucket in buckets])
        self.seconds_waiting += time.perf_counter() - started

    def synchronize(self) -> None:
        """Make all replicas one model. Call it before validating or exporting. Collective.

        It averages BatchNorm's statistics, and then stops the job if any replica differs. In
        `dist_async` it first waits for all workers and fetches the servers' weights.
        """
        if self._on_servers:
            self.job.barrier()
            self._on_servers.pull()
        else:
            replicas.check_same_shuffle(self.job)
        ready = [p for p in self.parameters if not engine.is_waiting_for_shape(p)]
        if ready:
            replicas.average_statistics(self.job, ready)
            replicas.check_equal(self.job, ready)

    def placement(self) -> str:
        """One line on where this worker computes and where parameters are updated."""
        devices = ", ".join(map(str, self.parameters[0].list_ctx()))
        where = "the servers" if self.job.is_async else f"each worker, on {devices}"
        return (
            f"worker {self.job.rank} of {self.job.size} computes on {devices}; the store is "
            f"{self.job.store.type}; parameters are updated by {where}"
        )

    def buckets(self) -> list[Bucket]:
        """How the gradients travel; none do on a single device."""
        trainable = self._now_trainable()
        if trainable != self._trainable:  # the first step, or a layer was frozen or thawed
            self._trainable = trainable
            if self.job.size > 1 or len(trainable[0].list_ctx()) > 1 or self.compression != "none":
                self._buckets = make_buckets(self.job, trainable, self.compression)
        return self._buckets

    def _now_trainable(self) -> list[gluon.Parameter]:
        return [parameter for parameter in self.parameters if parameter.grad_req != "null"]

    def _step_on_servers(self, batch_size: int) -> None:
        trainable = self._now_trainable()
        if self.job.optimizer_on_servers is not self.optimizer:
            raise TrainingError(
                "dist_async servers run one optimizer, and a later Trainer has replaced this "
                "one's. For two trainers at once, use a synchronous mode."
            )
        if self._on_servers is None:
            self._on_servers = ServerWeights(self.job, trainable, self.optimizer)
        elif settings_of(trainable) != self._on_servers.settings:
            raise TrainingError(
                "in dist_async, grad_req, lr_mult and wd_mult are fixed at the first step"
            )
        self.optimizer.num_update += 1
        scale = engine.gradient_scale(self) / batch_size
        self._check_finite(self._on_servers.collect(scale, self.learning_rate))
        for parameter in trainable:
            for weight in parameter.list_data():
                engine.mark_gradient(weight, False)
        started = time.perf_counter()
        self._on_servers.exchange()
        self.seconds_waiting += time.perf_counter() - started

    def _settle_stale_gradients(self) -> None:
        """A layer that this device skipped adds zero, and is updated if any device used it."""
        trainable = self._now_trainable()
        used = np.zeros(len(trainable))
        for index, parameter in enumerate(trainable):
            for weight, gradient in zip(parameter.list_data(), parameter.list_grad(), strict=True):
                if engine.has_new_gradient(weight):
                    used[index] += 1
                else:
                    gradient[:] = 0
        for parameter, count in zip(
            trainable, used if self.job.is_async else self.job.sum(used), strict=True
        ):
            for weight in parameter.list_data():
                engine.mark_gradient(weight, bool(count))

    def _check_finite(self, gradients: list[nd.NDArray]) -> None:
        # A NaN loss on one worker makes the sum NaN on all, so they all stop at this step.
        # NumPy looks at an array fifty times faster than MXNet's CPU operators do.
        looks = [g if g.context.device_type == "cpu" else (0 * g).sum() for g in gradients]
        if not all(np.isfinite(look.asnumpy()).all() for look in looks):
            raise TrainingError(
                "the loss or its gradient became NaN or infinite after "
                f"{self.optimizer.num_update} updates. Try a lower learning rate."
            )

    def _refuse_what_cannot_work(self) -> None:
        name, devices = type(self.optimizer).__name__, len(self.parameters[0].list_ctx())
        reason = None
        if self.compression not in COMPRESSIONS:
            reason = (
                f"unknown compression {self.compression!r}; choose from {', '.join(COMPRESSIONS)}"
            )
        elif any(map(engine.has_sparse_weight, self.parameters)):
            reason = "row_sparse weights live on the servers only; use gluon.Trainer for them"
        elif self.job.kvstore == "dist_async" and self.compression != "none":
            reason = "dist_async cannot use compression: its servers need whole gradients"
        elif self.job.kvstore == "dist_async" and self.max_grad_norm is not None:
            reason = "dist_async has no global gradient to clip; use the optimizer's clip_gradient"
        elif name == "SGLD" and not self.job.is_async and self.job.size * devices > 1:
            reason = "SGLD adds different noise to each replica; use dist_async, which has one copy"
        elif name == "Nadam" and not self.job.is_async and devices > 1:
            reason = "MXNet's Nadam advances its schedule once a device; use one device a worker"
        if reason:
            raise TrainingError(reason)
