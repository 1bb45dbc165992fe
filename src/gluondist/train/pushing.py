"""Asynchronous training: the servers hold the weights, and apply each gradient as it arrives."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from mxnet import gluon, nd
from mxnet.optimizer import Optimizer

from .errors import TrainingError
from .job import Job
from .server_optimizer import ServerOptimizer


def ready_the_servers(job: Job, optimizer: Optimizer) -> None:
    """Have them load the optimizer now: it takes them a second, and it may fail."""
    if type(optimizer).__module__ == "__main__":
        raise TrainingError(
            f"in dist_async the servers run the optimizer, and they cannot import "
            f"{type(optimizer).__name__} from the script. Move it to a module beside the script."
        )
    if job.rank == 0:
        job.store.set_optimizer(ServerOptimizer(_without_schedule(optimizer), {}))
    job.barrier()


def _without_schedule(optimizer: Optimizer) -> Optimizer:
    bare = copy.copy(optimizer)
    bare.lr_scheduler, bare.rescale_grad, bare.begin_num_update = None, 1.0, 0
    return bare


def settings_of(parameters: Sequence[gluon.Parameter]) -> list[tuple[str, float, float]]:
    return [(parameter.name, parameter.lr_mult, parameter.wd_mult) for parameter in parameters]


class ServerWeights:
    """The servers' copy of the trainable parameters: one key each."""

    def __init__(
        self, job: Job, parameters: Sequence[gluon.Parameter], optimizer: Optimizer
    ) -> None:
        self.store, self.parameters = job.store, parameters
        self.settings = settings_of(parameters)
        self.messages = [_flat_with(parameter.list_data()[0], 0) for parameter in parameters]
        self.keys = [job.new_key(message) for message in self.messages]
        by_key = dict(zip(self.keys, parameters, strict=True))
        inner = _without_schedule(optimizer)
        inner.wd = optimizer.wd / job.size  # N pushes make one step
        # Parameters are not sent along, so their multipliers must be.
        inner.lr_mult = {key: parameter.lr_mult for key, parameter in by_key.items()}
        inner.wd_mult = {key: parameter.wd_mult for key, parameter in by_key.items()}
        if job.rank == 0:
            self.store.set_optimizer(
                ServerOptimizer(inner, {k: p.shape for k, p in by_key.items()})
            )
        job.barrier()  # a push that arrives before the optimizer aborts the server

    def collect(self, scale: float, learning_rate: float) -> list[nd.NDArray]:
        """This worker's gradients, as the messages that `exchange` will send."""
        for index, parameter in enumerate(self.parameters):
            gradients = [g.tostype("default") for g in parameter.list_grad()]
            total = nd.add_n(*(g.as_in_context(gradients[0].context) for g in gradients))
            self.messages[index] = _flat_with(total * scale, learning_rate)
        return self.messages

    def exchange(self) -> None:
        """Push the gradients, and take the weights as they then are."""
        for key, message in zip(self.keys, self.messages, strict=True):
            self.store.pushpull(key, message)
        self._adopt()

    def pull(self) -> None:
        for parameter, message in zip(self.parameters, self.messages, strict=True):
            own = parameter.list_data()[0].asnumpy().ravel()
            if not np.array_equal(own, message.asnumpy()[:-1].astype(own.dtype), equal_nan=True):
                raise TrainingError(
                    f"{parameter.name} was changed on this worker, but in dist_async the servers "
                    "own the weights. Set them before the first step or after the last synchronize."
                )
        self.store.pull(self.keys, out=self.messages)
        self._adopt()

    def _adopt(self) -> None:
        for parameter, message in zip(self.parameters, self.messages, strict=True):
            for weight in parameter.list_data():
                message[:-1].reshape(parameter.shape).copyto(weight)
        nd.waitall()


def _flat_with(array: nd.NDArray, last: float) -> nd.NDArray:
    message = nd.full(array.size + 1, last, array.context)
    array.copyto(message[:-1].reshape(array.shape))
    return message
