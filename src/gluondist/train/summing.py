"""Synchronous training: add up the gradients of all devices and workers.

Each message to a server has a fixed cost, so gradients travel fused, in a few buckets.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from mxnet import gluon, nd

from .job import Job
from .twobit import TwoBit

BUCKET_SIZE = 1 << 20  # numbers
LARGEST_HALF = 65504.0


class Bucket:
    """Some parameters' gradients, end to end in one flat array on each device."""

    def __init__(self, job: Job, parameters: list[gluon.Parameter], compression: str) -> None:
        self.job, self.parameters, self.compression = job, parameters, compression
        sizes = [int(np.prod(parameter.shape)) for parameter in parameters]
        ends = np.cumsum(sizes).tolist()
        is_double = any(np.dtype(parameter.dtype) == np.float64 for parameter in parameters)
        self.dtype = np.float64 if is_double else np.float32
        self.flat = [nd.zeros(ends[-1], device, self.dtype) for device in parameters[0].list_ctx()]
        self._views = [
            [flat[end - size : end].reshape(parameter.shape) for flat in self.flat]
            for parameter, size, end in zip(parameters, sizes, ends, strict=True)
        ]
        self.two_bit = TwoBit(job, sizes) if compression == "2bit" else None
        if self.two_bit:
            self.key = job.new_key(nd.zeros(self.two_bit.message_size, dtype="float64"))
        else:
            self.key = job.new_key(
                nd.zeros(ends[-1], dtype="float16" if compression == "fp16" else self.dtype)
            )

    def collect(self) -> None:
        # One copy each: on the CPU, nd.concat takes several times as long.
        for gradient, view in self._pairs():
            _copy(gradient, view)

    def add_up(self) -> None:
        """Ask for the sum. The engine sends this bucket as soon as its gradients exist."""
        if self.compression == "none":
            self.job.store.pushpull(self.key, self.flat)
            return
        first, *others = self.flat
        own = (
            nd.add_n(first, *(o.as_in_context(first.context) for o in others)) if others else first
        )
        if self.two_bit:
            self._message = nd.array(self.two_bit.encode(own.asnumpy()), dtype="float64")
        else:
            # Cut off what would overflow in the sum; `0 * own` keeps an infinity or NaN in sight.
            limit = LARGEST_HALF / (self.job.size + 1)
            self._message = (own.clip(-limit, limit) + 0 * own).astype("float16")
        self.job.store.pushpull(self.key, self._message)

    def hand_back(self) -> None:
        if self.compression != "none":
            total = self._message
            if self.two_bit:
                total = nd.array(self.two_bit.decode(total.asnumpy()))
            for flat in self.flat:
                total.astype(self.dtype, copy=False).copyto(flat)
        for gradient, view in self._pairs():
            _copy(view, gradient)

    def _pairs(self) -> Iterator[tuple[nd.NDArray, nd.NDArray]]:
        """Each gradient on each device, with its place in that device's flat array."""
        for parameter, views in zip(self.parameters, self._views, strict=True):
            yield from zip(parameter.list_grad(), views, strict=True)


def _copy(source: nd.NDArray, target: nd.NDArray) -> None:
    is_alike = type(source) is type(target)  # or one of them is a sparse gradient
    (source if is_alike else source.tostype(target.stype)).copyto(target)


def make_buckets(job: Job, parameters: Sequence[gluon.Parameter], compression: str) -> list[Bucket]:
    """Last layers first: they are ready first, and travel while the backward pass goes on."""
    groups: list[list[gluon.Parameter]] = []
    filled = BUCKET_SIZE
    for parameter in reversed(parameters):
        if filled >= BUCKET_SIZE:
            groups.append([])
            filled = 0
        groups[-1].append(parameter)
        filled += int(np.prod(parameter.shape))
    return [Bucket(job, group, compression) for group in groups]
