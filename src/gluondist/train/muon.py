"""Keller Jordan's Muon optimizer for convolutions, with Nesterov SGD for the other parameters.

Muon evens out the singular values of each update, so that rare directions are learnt as fast as
common ones. In short runs that is worth several points of accuracy.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import mxnet as mx
from mxnet import nd, sym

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
        rate = nd.full(1, self._get_lr(index), weight.context)
        step = _compile(index, weight.shape, self.filter_momentum, self.iterations)
        new_weight, new_state = step(state, grad, weight, rate)
        new_weight.copyto(weight)
        new_state.copyto(state)


@functools.cache
def _compile(index: int, shape: tuple[int, ...], momentum: float, iterations: int) -> Any:
    """One parameter's update as a static graph: a single call in place of thirty."""
    velocity, gradient, weight, rate = map(sym.var, ("velocity", "gradient", "weight", "rate"))
    rows, columns = shape[0], math.prod(shape[1:])
    velocity = momentum * velocity + gradient
    update = _unit(gradient + momentum * velocity).reshape((rows, columns))
    if rows > columns:
        update = update.transpose()
    a, b, c = NEWTON_SCHULZ
    for _ in range(iterations):
        gram = sym.dot(update, update, transpose_b=True)
        update = a * update + sym.dot(b * gram + c * sym.dot(gram, gram), update)
    if rows > columns:
        update = update.transpose()
    update = sym.dot(rate.reshape((1, 1)), update.reshape((1, -1)))
    weight = (math.sqrt(rows) * _unit(weight) - update).reshape(shape)
    graph = nd.CachedOp(
        sym.Group([weight, velocity]), [("static_alloc", True), ("static_shape", True)]
    )
    order = sym.Group([weight, velocity]).list_inputs()
    names = ("velocity", "gradient", "weight", "rate")
    return lambda *inputs: graph(*(inputs[names.index(name)] for name in order))


def _unit(array: sym.Symbol) -> sym.Symbol:
    """As one row of length 1."""
    return sym.L2Normalization(array.reshape((1, -1)), eps=1e-20)
