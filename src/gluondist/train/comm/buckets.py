"""Gradient bucketing, as in PyTorch's DDP: a step's gradients are packed into a few flat arrays.

Each message to a server has a fixed cost, so small gradients are fused into one bucket. A large
gradient has a bucket to itself, and on a CPU it is sent without being copied.
"""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from numpy.typing import NDArray

from ..backend import arrays, private_api
from .compression import CODECS, Residuals
from .group import Group
from .push_pull import ShardedKey

BUCKET_SIZE = 1 << 18  # elements; a bucket is full once it has this many


class DeviceGradients:
    """One parameter's gradient on each device. Reading sums them; writing goes to the first."""

    def __init__(self, on_devices: list[nd.NDArray], dtype: Any, sums_on_cpu: bool) -> None:
        self.on_devices, self._dtype, self._sums_on_cpu = list(on_devices), dtype, sums_on_cpu
        self._first = first = arrays.as_nd(on_devices[0])
        is_viewable = len(on_devices) == 1 and arrays.is_on_cpu(first)
        self._memory = private_api.Memory(first) if is_viewable else None

    def view_like(self, flat: NDArray[Any]) -> NDArray[Any] | None:
        """The gradient's own memory, if that can take the place of `flat`."""
        if self._memory and (self._first.size, self._first.dtype) == (flat.size, flat.dtype):
            return self._memory.numbers(to_write=True)
        return None

    def read(self) -> NDArray[Any]:
        if self._memory:
            return self._memory.numbers()
        parts = [arrays.as_nd(own).astype(self._dtype, copy=False) for own in self.on_devices]
        if self._sums_on_cpu:
            parts = [part.as_in_context(mx.cpu()) for part in parts]
        return np.ravel(arrays.total(parts).asnumpy())

    def write(self, values: NDArray[Any]) -> None:
        if self._memory:
            self._memory.numbers(to_write=True)[:] = values
        else:
            source = nd.array(values, mx.cpu(), values.dtype)
            arrays.copy(source.reshape(self._first.shape), self._first)


class Bucket:
    """Several parameters' gradients, end to end in one array. The constructor is collective.

    Attributes:
        flat: the whole array.
        parts: a view of each parameter's part.
        extra: a view of the spare elements at the end, which carry the step's metadata.
        codec: compresses `flat` into a message, and back.
        sharded_key: all-reduces the message.
    """

    def __init__(
        self, group: Group, parameters: list[gluon.Parameter], compression: str, extra: int = 0
    ) -> None:
        self.parameters = parameters
        self._sums_on_cpu = group.kvstore == "dist_sync"  # as MXNet's store of that name does
        sizes = [math.prod(arrays.shape(parameter)) for parameter in parameters]
        is_double = any(np.dtype(parameter.dtype) == np.float64 for parameter in parameters)
        dtype = np.float64 if is_double else np.float32
        self._buffer = _untouched_zeros(sum(sizes) + extra, dtype)
        self.flat = self._buffer
        *self.parts, self.extra = np.split(self._buffer, np.cumsum(sizes, dtype=int))
        self.codec = CODECS[compression](group, sizes, self._buffer)
        self.sharded_key = ShardedKey(group.keys, self.codec.message.size, self.codec.message.dtype)
        self._gradients: list[DeviceGradients] = []

    def pack_gradients(self, may_overflow: bool) -> NDArray[Any]:
        """Wait for this worker's gradients, sum them over its devices, and return the message."""
        gradients = self._current_gradients()
        view = gradients[0].view_like(self._buffer) if len(gradients) == 1 else None
        self.flat = self._buffer if view is None else view
        if view is None:
            for gradient, part in zip(gradients[::-1], self.parts[::-1], strict=True):
                part[:] = gradient.read()  # last to be ready first, so that we block only once
        return self.codec.encode(self.flat, may_overflow)

    def unpack_gradients(self) -> None:
        """Once the message holds the sum, write it to the first device's gradients."""
        self.codec.decode(self.flat)
        if self.flat is self._buffer:
            with np.errstate(over="ignore"):  # the step detects a float16 overflow later
                for gradient, part in zip(self._gradients, self.parts, strict=True):
                    gradient.write(part)

    def _current_gradients(self) -> list[DeviceGradients]:
        """Casting or moving a parameter gives it new arrays."""
        now = [parameter.list_grad() for parameter in self.parameters]
        if [id(own[0]) for own in now] != [id(known.on_devices[0]) for known in self._gradients]:
            dtype = self._buffer.dtype
            self._gradients = [DeviceGradients(own, dtype, self._sums_on_cpu) for own in now]
        return self._gradients


class BucketCache:
    """A trainer's buckets. Freezing or casting a layer, or another compression, needs new ones.

    The store never frees a key, so earlier ones are kept for reuse.
    """

    def __init__(
        self, group: Group, contents: str, before_making: Callable[[], None] = lambda: None
    ) -> None:
        self.residuals = Residuals(contents, group.size)
        self._group, self._before_making = group, before_making
        self._made: dict[Any, list[Bucket]] = {}

    def of(self, parameters: list[gluon.Parameter], compression: str, extra: int) -> list[Bucket]:
        """The last bucket has `extra` more numbers, and is never compressed. Collective."""
        layout = compression, extra, *((parameter, parameter.dtype) for parameter in parameters)
        if layout not in self._made:
            self._before_making()
            *full, last = _fuse(parameters)
            if compression != "none" and last:
                full, last = [*full, last], []
            self._made[layout] = [Bucket(self._group, own, compression) for own in full]
            self._made[layout].append(Bucket(self._group, last, "none", extra))
        self.residuals.move_to(self._made[layout])
        return self._made[layout]


def _untouched_zeros(size: int, dtype: Any) -> NDArray[Any]:
    """They take no memory until written, which they never are if the gradient is sent in place."""
    pages = mmap.mmap(-1, max(1, size) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, size)


def _fuse(parameters: Sequence[gluon.Parameter]) -> Iterator[list[gluon.Parameter]]:
    """Group parameters, last layers first, so that communication overlaps the backward pass.

    The last list holds the small parameters that are left over, and may be empty.
    """
    small: list[gluon.Parameter] = []
    filled = 0
    for parameter in reversed(parameters):
        size = math.prod(arrays.shape(parameter))
        if size >= BUCKET_SIZE:
            yield [parameter]
            continue
        if filled >= BUCKET_SIZE:
            yield small
            small, filled = [], 0
        small.append(parameter)
        filled += size
    yield small
