"""Keller Jordan's Muon optimizer for convolutions, with Nesterov SGD for the other parameters.

Muon evens out the singular values of each update, so that rare directions are learnt as fast as
common ones. In short runs that is worth several points of accuracy.
"""

import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd

from ..train.backend import arrays
from ..train.backend.private_api import Memory

Matrix = Any  # NumPy's on a CPU, and MXNet's on a GPU, where it stays
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients


@mx.optimizer.register
class Muon(mx.optimizer.NAG):
    """Filters are held at a fixed norm, so they need a BatchNorm after them and no decay."""

    def __init__(
        self,
        momentum: float = 0.85,
        filter_momentum: float = 0.6,
        iterations: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(momentum=momentum, **kwargs)
        self.filter_momentum, self.iterations = filter_momentum, iterations

    def create_state(self, index: int, weight: nd.NDArray) -> Any:
        return nd.zeros_like(weight) if weight.ndim == 4 else super().create_state(index, weight)

    def update_multi_precision(self, index: int, weight: Any, grad: Any, state: Any) -> None:
        self.update(index, weight, grad, state)

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        if weight.ndim != 4:
            super().update(index, weight, grad, state)
            return
        self._update_count(index)
        filters, gradient, velocity = (_as_matrix(array) for array in (weight, grad, state))
        velocity *= self.filter_momentum
        velocity += gradient
        update = orthogonalize(gradient + self.filter_momentum * velocity, self.iterations)
        update *= self._get_lr(index)
        filters *= math.sqrt(len(filters)) / _norm(filters)
        filters -= update
        if isinstance(filters, nd.NDArray):  # then they are copies
            arrays.copy(filters.reshape(weight.shape), weight)
            arrays.copy(velocity.reshape(state.shape), state)


def orthogonalize(matrix: Matrix, iterations: int) -> Matrix:
    """Newton-Schulz iteration: moves all singular values towards 1, with matrix products alone."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    dot = nd.dot if isinstance(matrix, nd.NDArray) else np.matmul
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / _norm(matrix)
    for _ in range(iterations):
        gram = dot(matrix, matrix.T)
        factor = dot(c * gram, gram)
        factor += b * gram
        product = dot(factor, matrix)
        matrix *= a
        matrix += product
    return matrix


def _as_matrix(array: nd.NDArray) -> Matrix:
    """A row for each filter. On a CPU a view for NumPy, which is faster; otherwise a copy."""
    rows = array.shape[0]
    if arrays.is_on_cpu(array) and array.dtype != np.float16:
        return Memory(array).numbers(to_write=True).reshape(rows, -1)
    return array.astype("float32").reshape(rows, -1)


def _norm(matrix: Matrix) -> Any:
    return (matrix.norm() if isinstance(matrix, nd.NDArray) else np.linalg.norm(matrix)) + 1e-20
