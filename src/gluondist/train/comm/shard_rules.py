"""The servers' rules for a shard of a parameter, under `shard_optimizer`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxnet import nd
from mxnet.optimizer import Optimizer

from ..backend.optimizer import Update, set_next_update

_states: dict[int, dict[int, nd.NDArray]] = {}  # by key, and by place in the optimizer's state


# An optimizer's state for one parameter is None, an array, or a tuple of arrays. Its layout is the
# same with each array's place: None, 0, or a tuple such as (0, 1).
Layout = Any


def layout_of(state: Any) -> Layout:
    if isinstance(state, tuple | list):
        return tuple(range(len(state)))
    return None if state is None else 0


def arrays_in(state: Any) -> list[Any]:
    if isinstance(state, tuple | list):
        return list(state)
    return [] if state is None else [state]


def state_from(layout: Layout, array_at: Callable[[int], Any]) -> Any:
    if isinstance(layout, tuple | list):
        return tuple(map(array_at, layout))
    return None if layout is None else array_at(layout)


def write_weights(key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
    pushed.copyto(stored)


@dataclass
class UpdateShard:
    """The push is the gradient. It updates the stored weights."""

    optimizer: Optimizer
    update: Update
    layout: Layout

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        set_next_update(self.optimizer, *self.update)
        state = state_from(self.layout, lambda place: _state(key, place, stored))
        self.optimizer.update(0, stored, pushed, state)


@dataclass
class WriteState:
    """The push is one of the state's arrays."""

    place: int

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        pushed.copyto(_state(key, self.place, stored))


@dataclass
class ReadState:
    """The pull returns one of the state's arrays."""

    place: int

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        _states[key][self.place].copyto(stored)


def forget_state(key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
    _states.pop(key, None)


def _state(key: int, place: int, weights: nd.NDArray) -> nd.NDArray:
    state = _states.setdefault(key, {})
    if place not in state:
        state[place] = nd.zeros_like(weights)
    return state[place]
