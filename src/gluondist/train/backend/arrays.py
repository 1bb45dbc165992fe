"""Helpers for parameters' arrays that work on any device, and under `npx.set_np()`."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
import xxhash
from mxnet import autograd, gluon, nd
from numpy.typing import NDArray

from . import private_api


def as_nd(array: nd.NDArray) -> nd.NDArray:
    """An `mx.nd` view of the array, which `npx.set_np()` may have made an `mx.np` one."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def weights(parameter: gluon.Parameter) -> list[nd.NDArray]:
    """One for each device."""
    return [as_nd(array) for array in parameter.list_data()]


def gradients(parameter: gluon.Parameter) -> list[nd.NDArray]:
    """One for each device."""
    return [as_nd(array) for array in parameter.list_grad()]


def are_fresh(parameter: gluon.Parameter) -> list[bool]:
    """For each device, whether a backward pass has written the gradient since `mark_stale`."""
    return list(map(private_api.has_fresh_gradient, parameter.list_data()))


def mark_stale(parameter: gluon.Parameter) -> None:
    for weight in parameter.list_data():
        private_api.set_fresh_gradient(weight, False)


def shape(parameter: gluon.Parameter) -> tuple[int, ...]:
    """Read from the values, since the parameters of an imported model do not know their shapes."""
    return tuple(parameter.list_data()[0].shape)


def is_on_cpu(array: nd.NDArray) -> bool:
    """Whether NumPy can work directly in its memory."""
    return bool(array.context.device_type != "gpu")


def copy(source: nd.NDArray, target: nd.NDArray) -> None:
    if source.stype != target.stype:
        source = source.tostype(target.stype)
    # A copy to or from a GPU cannot change the dtype, so that is done first.
    source.astype(target.dtype, copy=False).copyto(target)


def zero(array: nd.NDArray) -> None:
    nd.zeros_like(array, out=array)


def read(array: nd.NDArray) -> NDArray[Any]:
    """As a flat NumPy array. On a CPU it is a view, valid only while the array is unchanged."""
    return private_api.Memory(array).numbers() if is_on_cpu(array) else np.ravel(array.asnumpy())


def set_weights(parameter: gluon.Parameter, values: nd.NDArray | NDArray[Any]) -> None:
    with autograd.pause():
        source = values if isinstance(values, nd.NDArray) else nd.array(values, dtype=values.dtype)
        for weight in weights(parameter):
            copy(source, weight)


def total(parts: Sequence[nd.NDArray]) -> nd.NDArray:
    """The sum of arrays from several devices, on the first of them."""
    first, *others = parts
    return nd.add_n(first, *(o.as_in_context(first.context) for o in others)) if others else first


def are_finite(arrays: Sequence[nd.NDArray]) -> bool:
    stored = [
        a if a.stype == "default" else a.data
        for a in arrays
        if a.stype == "default" or a.indices.size
    ]
    if not stored or is_on_cpu(stored[0]):  # NumPy checks fifty times faster than MXNet does
        return all(np.isfinite(read(array)).all() for array in stored)
    return bool(nd.concat(*map(nd.all_finite, stored), dim=0).asnumpy().all())


def norm(arrays: Sequence[nd.NDArray]) -> float:
    """The L2 norm of all the arrays together."""
    return math.hypot(*(float(array.astype("float64").norm().asscalar()) for array in arrays))


def clip_by_norm(arrays: Sequence[nd.NDArray], max_norm: float) -> None:
    """As Gluon's `clip_global_norm`, which takes float32 only."""
    if (current := norm(arrays)) > max_norm:
        for array in arrays:
            array *= max_norm / current


def return_freed_memory() -> None:
    """Give freed blocks back to the system. A launched worker otherwise keeps them for reuse."""
    nd.waitall()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


def local_checksum(array: nd.NDArray) -> int:
    """For comparing an array with its own earlier values. A GPU sends only two sums to the host."""
    if not is_on_cpu(array):
        wide = array.astype("float64")
        array = nd.concat(wide.sum().reshape(1), wide.square().sum().reshape(1), dim=0)
    return checksum(array)


def checksum(array: nd.NDArray) -> int:
    """A hash of the values alone, so equal arrays have equal checksums on any device."""
    return xxhash.xxh3_64_intdigest(read(array).data)
