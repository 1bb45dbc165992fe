"""The optimizer that the servers run in asynchronous training. They import this module."""

from __future__ import annotations

from typing import Any

from mxnet import nd
from mxnet.optimizer import Optimizer


class ServerOptimizer(Optimizer):
    """Runs a Gluon optimizer on flat arrays whose last number is the sender's learning rate.

    A rate that travels with its gradient cannot be missed, as `set_learning_rate` otherwise is.
    Nor can it run N times too fast, as a schedule does that counts the pushes of N workers.
    """

    def __init__(self, inner: Optimizer, shapes: dict[int, tuple[int, ...]]) -> None:
        super().__init__()
        self.inner, self.shapes = inner, shapes

    def create_state(self, index: int, weight: nd.NDArray) -> Any:
        return self.inner.create_state(index, weight[:-1].reshape(self.shapes[index]))

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        shape = self.shapes[index]
        self.inner.set_learning_rate(float(grad[-1:].asscalar()))
        # On a copy: several optimizers go wrong on a view.
        updated = weight[:-1].reshape(shape).copy()
        self.inner.update(index, updated, grad[:-1].reshape(shape).copy(), state)
        weight[:-1] = updated.reshape(-1)
        weight.wait_to_read()  # the server frees `grad` when we return
