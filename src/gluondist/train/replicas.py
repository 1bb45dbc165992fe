"""Keeps the copies of a model, one on each device of each worker, the same."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from mxnet import autograd, gluon, nd

from ..data.sharding import ShardSampler
from . import engine
from .errors import TrainingError
from .job import Job

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


def is_statistic(parameter: gluon.Parameter) -> bool:
    """BatchNorm's running averages come from the data that a device saw, not from gradients."""
    return bool(parameter.name.endswith(STATISTICS))


def start_equal(job: Job, parameters: Sequence[gluon.Parameter]) -> None:
    """Give every worker the leader's initial weights, before any gradient is computed from them."""
    if job.size == 1:
        return
    # One worker may have settled shapes that the others have not, as by printing a summary.
    known = job.gather([not engine.is_waiting_for_shape(p) and p.shape for p in parameters])
    if len(set(map(len, known))) > 1:
        raise TrainingError("the workers built different networks: their parameters differ")
    for parameter, shapes in zip(parameters, zip(*known, strict=True), strict=True):
        if engine.is_waiting_for_shape(parameter) and any(shapes):
            engine.finish_initializing(parameter, tuple(next(filter(None, shapes))))
    waiting = [parameter for parameter in parameters if engine.is_waiting_for_shape(parameter)]
    _copy_from_leader(job, [p for p in parameters if not engine.is_waiting_for_shape(p)])
    for parameter in waiting:
        engine.after_initializing(parameter, lambda p=parameter: _copy_from_leader(job, [p]))  # type: ignore[misc]


def _copy_from_leader(job: Job, parameters: Sequence[gluon.Parameter]) -> None:
    own = [parameter.list_data()[0].asnumpy() for parameter in parameters]
    shapes = job.gather([array.shape for array in own])
    if any(other != shapes[0] for other in shapes):
        raise TrainingError("the workers built different networks: their parameters' shapes differ")
    data, start = job.broadcast(b"".join(array.tobytes() for array in own)), 0
    with autograd.pause():
        for parameter, array in zip(parameters, own, strict=True):
            values = np.frombuffer(data, array.dtype, array.size, start).reshape(array.shape)
            parameter.set_data(nd.array(values, dtype=array.dtype))
            start += array.nbytes


def average_statistics(job: Job, parameters: Sequence[gluon.Parameter]) -> None:
    statistics = [parameter for parameter in parameters if is_statistic(parameter)]
    if not statistics:
        return
    own = [sum(copy.asnumpy().astype(np.float64) for copy in p.list_data()) for p in statistics]
    totals = job.sum(np.concatenate([*map(np.ravel, own), [len(statistics[0].list_ctx())]]))
    means = np.split(totals[:-1] / totals[-1], np.cumsum([np.size(array) for array in own])[:-1])
    for parameter, mean in zip(statistics, means, strict=True):
        parameter.set_data(nd.array(mean.reshape(parameter.shape), dtype=parameter.dtype))


def weights_sha256(parameters: Iterable[gluon.Parameter], device: int = 0) -> str:
    """The hash of the parameters' bytes, in order, on the worker's `device`-th device."""
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(parameter.list_data()[device].asnumpy().tobytes())
    return digest.hexdigest()


def check_equal(job: Job, parameters: Sequence[gluon.Parameter]) -> None:
    own = [weights_sha256(parameters, device) for device in range(len(parameters[0].list_ctx()))]
    hashes = job.gather(own)
    differing = [rank for rank, theirs in enumerate(hashes) if set(theirs) != {hashes[0][0]}]
    if differing:
        raise TrainingError(
            f"the replicas have drifted apart: those on rank {', '.join(map(str, differing))} "
            "differ from rank 0's first. Every worker must use the same optimizer "
            "settings and pass the same, global, batch size to step()."
        )


def check_same_shuffle(job: Job) -> None:
    """Workers on different shuffles overlap, which their equal weights would never show."""
    seen: dict[tuple[int, int], list[int]] = {}
    for own in job.gather(ShardSampler.positions()):
        shapes = [(length, batch_size) for length, batch_size, _ in own]
        for shape, (*_, position) in zip(shapes, own, strict=True):
            if shapes.count(shape) == 1 and seen.setdefault(shape, position) != position:
                raise TrainingError(
                    "the workers' ShardSamplers are on different shuffles. They need the same "
                    "seed, and each iteration starts a new epoch, so none may iterate alone."
                )
