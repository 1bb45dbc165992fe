"""The servers' rules for a shard of a parameter, under `shard_optimizer`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxnet import nd
from mxnet.optimizer import Optimizer

from ..backend.optimizer import Update, set_next_update

_states: dict[int, dict[int, nd.NDArray]] = {}  # by key, and by place in the optimizer's state


def state_like(like: Any, array_at: Callable[[int], Any]) -> Any:
    """A state of the same form, which is None, one array or a tuple of them."""
    if isinstance(like, tuple | list):
        return tuple(map(array_at, range(len(like))))
    return None if like is None else array_at(0)


@dataclass
class UpdateShard:
    """The push is the gradient. It updates the stored weights."""

    optimizer: Optimizer
    update: Update
    like: Any

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        set_next_update(self.optimizer, *self.update)
        state = state_like(self.like, lambda place: _state(key, place, stored))
        self.optimizer.update(0, stored, pushed, state)


@dataclass
class WriteState:
    """The push is a state array, from a checkpoint."""

    place: int

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        pushed.copyto(_state(key, self.place, stored))


@dataclass
class ReadState:
    """The pull returns a state array, for a checkpoint."""

    place: int

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        _state(key, self.place, stored).copyto(stored)


def forget_state(key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
    _states.pop(key, None)


def _state(key: int, place: int, weights: nd.NDArray) -> nd.NDArray:
    state = _states.setdefault(key, {})
    if place not in state:
        state[place] = nd.zeros_like(weights)
    return state[place]
