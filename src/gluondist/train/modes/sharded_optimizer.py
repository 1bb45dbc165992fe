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
from ..comm.shard_rules import state_like
from ..consistency import hyperparameters, replicas
from ..context import Context
from ..errors import TrainingError
from .server_optimizer import ServerOptimizer


class ShardedOptimizer:
    """Attributes:
    owners: a rank for each parameter that has been updated. It saves and restores that
        parameter's state, also where the servers hold it.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._job, self._local = context, context.job, context.local_optimizer
        self.owners: dict[gluon.Parameter, int] = {}
        self.servers = ServerOptimizer(context)
        self._on_servers: set[gluon.Parameter] = set()

    def update(self, parameters: Sequence[gluon.Parameter], batch_size: float) -> None:
        """Collective."""
        self.assign(parameters)
        for_servers = list(filter(self.servers.can_update, parameters))
        self._move_states(parameters, for_servers)
        # The optimizer sees a stand-in for each that is updated elsewhere, so that its schedule and
        # its counts go on exactly as in one process.
        elsewhere = {p for p in parameters if p in self._on_servers or not self.owns(p)}
        with self._local.recording(for_servers) as updates:
            self._local.update(parameters, batch_size, stand_ins=elsewhere)
        self._refuse_shared_state()
        with self._context.waiting():
            if updates:
                self.servers.update(updates, self._local_states())
            for rank in range(self._job.size):
                owned = [p for p in parameters if self.owners[p] == rank and p not in updates]
                replicas.broadcast_weights(self._job, owned, rank)

    def own_states(self) -> dict[gluon.Parameter, Any]:
        """The state of each parameter that this worker owns. Collective."""
        states = self._local_states()
        self._job.collectives.check("checkpoints.save")
        for parameter in filter(self._on_servers.__contains__, self._context.parameters):
            is_wanted = self.owns(parameter)
            states[parameter] = self.servers.read_state(parameter, states[parameter], is_wanted)
        return {parameter: state for parameter, state in states.items() if self.owns(parameter)}

    def note_restore(self, owners: dict[gluon.Parameter, int]) -> None:
        """The owners hold all state again, until the next update."""
        self.owners, self._on_servers = owners, set()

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

    def _move_states(
        self, parameters: Sequence[gluon.Parameter], for_servers: Sequence[gluon.Parameter]
    ) -> None:
        """Between owners and servers, as at the first update and after a restore."""
        moving = self._on_servers.intersection(parameters).symmetric_difference(for_servers)
        for parameter in filter(moving.__contains__, parameters):
            state, is_owner = self._local_states().get(parameter), self.owns(parameter)
            if parameter in self._on_servers:
                whole = self.servers.read_state(parameter, state, is_owner)
                self._local.set_state(parameter, whole if is_owner else state)
            else:
                like = self._job.broadcast(state_like(state, int), self.owners[parameter])
                self.servers.write_state(parameter, like, state if is_owner else None)
                self._local.set_state(parameter, _stand_in_state(parameter, like))
        self._on_servers ^= moving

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


def _stand_in_state(parameter: gluon.Parameter, like: Any) -> Any:
    return state_like(like, lambda _: stand_in(arrays.weights(parameter)[0]))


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
