"""Keller Jordan's Muon optimizer for convolutions, with Nesterov SGD for the other parameters.

Muon evens out the singular values of each update, so that rare directions are learnt as fast as
common ones. In short runs that is worth several points of accuracy.
"""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from numpy.typing import NDArray

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients


@mx.optimizer.register
class Muon(mx.optimizer.NAG):
    """Filters are held at a fixed length, so they need a BatchNorm after them and no decay."""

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
        # In NumPy: on matrices this small it takes a third of the time of MXNet's operators.
        filters, gradient = weight.asnumpy(), grad.asnumpy()
        velocity = self.filter_momentum * state.asnumpy() + gradient
        update = orthogonalize(
            (gradient + self.filter_momentum * velocity).reshape(len(filters), -1), self.iterations
        )
        filters *= math.sqrt(len(filters)) / (np.linalg.norm(filters) + 1e-20)
        weight[:] = filters - self._get_lr(index) * update.reshape(filters.shape)
        state[:] = velocity


def orthogonalize(matrix: NDArray[Any], iterations: int) -> NDArray[Any]:
    """Push all singular values towards 1, with matrix products alone."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / np.float32(np.linalg.norm(matrix) + 1e-20)
    for _ in range(iterations):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return np.asarray(matrix)
