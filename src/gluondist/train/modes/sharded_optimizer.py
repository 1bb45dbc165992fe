"""`shard_optimizer`: no worker keeps all of the optimizer's state (ZeRO's first stage).

Where it can, it leaves the state and the update to the servers: see `server_optimizer.py`. That
takes servers, and an optimizer that allows a parameter to be cut up. Otherwise each parameter has
an owner among the workers, which updates it whole and broadcasts the new weights.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from mxnet import gluon, nd
from mxnet.optimizer import Optimizer

from ..backend import arrays
from ..backend.optimizer import stand_in
from ..comm.shard_rules import layout_of, state_from
from ..consistency import hyperparameters, replicas
from ..context import Context
from ..errors import TrainingError
from .server_optimizer import ServerOptimizer


class ShardedOptimizer:
    """For a parameter that is updated elsewhere, this worker's optimizer updates a *stand-in* of
    one number. So its schedule and its counts go on exactly as in one process.

    Attributes:
        owners: a rank for each parameter that has been updated. It saves and restores that
            parameter's state, also where the servers hold it.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._job, self._local = context, context.job, context.local_optimizer
        self.owners: dict[gluon.Parameter, int] = {}
        self._servers = ServerOptimizer(context)
        self._on_servers: set[gluon.Parameter] = set()  # those whose state they hold now

    def update(self, parameters: Sequence[gluon.Parameter], batch_size: float) -> None:
        """Collective."""
        self.assign(parameters)
        for_servers = set(self._servers.can_update(parameters))
        for parameter in parameters:
            if parameter in for_servers and parameter not in self._on_servers:
                self._move_to_servers(parameter)
            elif parameter in self._on_servers and parameter not in for_servers:
                self._move_to_owner(parameter)

        elsewhere = {p for p in parameters if p in for_servers or not self.owns(p)}
        if for_servers:
            updates = self._local.update_and_record(parameters, batch_size, stand_ins=elsewhere)
            layouts = {p: layout_of(state) for p, state in self._local_states().items()}
            with self._context.waiting():
                self._servers.update({p: updates[p] for p in updates if p in for_servers}, layouts)
        else:
            self._local.update(parameters, batch_size, stand_ins=elsewhere)
            self._refuse_shared_state()
        with self._context.waiting():
            for rank in range(self._job.size):
                owned = [p for p in parameters if self.owners[p] == rank and p not in for_servers]
                replicas.broadcast_weights(self._job, owned, rank)

    def own_states(self) -> dict[gluon.Parameter, Any]:
        """The state of each parameter that this worker owns. Collective."""
        states = self._local_states()
        for parameter in self._context.parameters:
            if parameter in self._on_servers:
                layout, is_owner = layout_of(states[parameter]), self.owns(parameter)
                states[parameter] = self._servers.read_state(parameter, layout, is_owner)
        return {parameter: state for parameter, state in states.items() if self.owns(parameter)}

    def forget_servers_state(self) -> None:
        """Before a restore, which gives the state to the owners."""
        self._on_servers.clear()

    def placement(self) -> str:
        trainable, workers = self._context.trainable(), "the workers, each its own share"
        on_servers = self._servers.can_update(trainable)
        if len(on_servers) == len(trainable):
            return "the servers"
        return f"the servers in part, and in part {workers}" if on_servers else workers

    def owns(self, parameter: gluon.Parameter) -> bool:
        return self.owners.get(parameter) == self._job.rank

    def assign(self, parameters: Iterable[gluon.Parameter]) -> None:
        """Give each that has no owner, largest first, to the worker that holds least."""
        new = set(parameters) - self.owners.keys()
        if not new:
            return
        loads = [0] * self._job.size
        for parameter, rank in self.owners.items():
            loads[rank] += _size(parameter)
        in_agreed_order = [p for p in self._context.parameters if p in new]
        for parameter in sorted(in_agreed_order, key=_size, reverse=True):
            rank = self.owners[parameter] = loads.index(min(loads))
            loads[rank] += _size(parameter)

    def _local_states(self) -> dict[gluon.Parameter, Any]:
        indexed = self._local.parameters
        return {indexed[index]: state for index, state in self._local.states()[0].items()}

    def _move_to_servers(self, parameter: gluon.Parameter) -> None:
        """At its first update, and after a restore."""
        state = self._local_states().get(parameter) if self.owns(parameter) else None
        layout = self._job.broadcast(layout_of(state), self.owners[parameter])
        self._servers.take_over(parameter, layout, state)
        weight = arrays.weights(parameter)[0]
        self._local.set_state(parameter, state_from(layout, lambda _: stand_in(weight)))
        self._on_servers.add(parameter)

    def _move_to_owner(self, parameter: gluon.Parameter) -> None:
        """If the script has since cast it, or replaced a method of the optimizer."""
        layout = layout_of(self._local_states()[parameter])
        state = self._servers.read_state(parameter, layout, self.owns(parameter))
        if self.owns(parameter):
            self._local.set_state(parameter, state)
        self._on_servers.remove(parameter)

    def _refuse_shared_state(self) -> None:
        """What an optimizer learns from one parameter and uses on another would now be wrong."""
        optimizer = self._context.optimizer
        if type(optimizer).__module__.startswith(("mxnet.", "gluondist.")):
            return
        own = {name: str(list(_leaves(value))) for name, value in _attributes(optimizer).items()}
        if self._job.collectives.all_equal([hyperparameters.digest(own)], "trainer.step")[0]:
            return
        first, *others = self._job.gather(own)
        names = [name for other in others for name in hyperparameters.changed(first, other)]
        raise TrainingError(
            f"{type(optimizer).__name__} cannot be sharded: its attribute {names[0]} depends on "
            "which parameters it has updated. Keep such state in what create_state returns, or "
            "leave out shard_optimizer."
        )


def _size(parameter: gluon.Parameter) -> int:
    return math.prod(arrays.shape(parameter))


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    names = sorted(vars(optimizer).keys() - hyperparameters.MXNETS_OWN)
    return {name: vars(optimizer)[name] for name in names if "index_update_count" not in name}


def _leaves(value: Any) -> Iterator[Any]:
    """The numbers in a value, and a checksum for each array. Hosts may round floats differently."""
    if isinstance(value, Optimizer):
        value = _attributes(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, nd.NDArray | np.ndarray):
        yield arrays.checksum(nd.array(value) if isinstance(value, np.ndarray) else value)
    elif isinstance(value, int | float | np.number):
        yield f"{value:.6g}"
