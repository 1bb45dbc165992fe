"""`shard_optimizer` on the kvstore: the servers keep the optimizer's state, and update the weights.

Each parameter is cut into shards, each under a key. A push brings a shard's gradient to its server,
and the pull brings back the new weights. A synchronous server adds up one push from each worker,
so one worker pushes the values and the others push zeros.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mxnet import gluon, nd, optimizer
from numpy.typing import NDArray

from ..backend import arrays, private_api
from ..backend.optimizer import Update, bare_copy
from ..comm.push_pull import ShardedKey
from ..comm.server_rules import KeyKind, Rule, Sum
from ..comm.shard_rules import ReadState, UpdateShard, WriteState, forget_state, state_like
from ..consistency import replicas
from ..context import Context

# These treat each number by itself, so that it does not matter where a parameter is cut.
ELEMENTWISE = (
    *(optimizer.SGD, optimizer.NAG, optimizer.Signum, optimizer.Adam, optimizer.Adamax),
    *(optimizer.AdaGrad, optimizer.AdaDelta, optimizer.RMSProp, optimizer.Ftrl, optimizer.FTML),
)


class ServerOptimizer:
    """All its methods but `can_update` are collective."""

    def __init__(self, context: Context) -> None:
        self._context, self._job = context, context.job
        self._keys: dict[tuple[gluon.Parameter, Any], ShardedKey] = {}
        self._checksums: dict[gluon.Parameter, int] = {}  # of the weights that the servers have

    def can_update(self, parameter: gluon.Parameter) -> bool:
        chosen = self._context.optimizer
        # The servers would not see a method that the script has replaced.
        methods = chosen.update, chosen.update_multi_precision, chosen.create_state
        homes = {getattr(method, "__globals__", {}).get("__name__") for method in methods}
        return (
            bool(self._job.keys.servers)
            and os.environ.get("DMLC_PS_VAN_TYPE") != "p3"
            and type(chosen) in ELEMENTWISE
            and homes == {optimizer.SGD.__module__}
            and np.dtype(parameter.dtype).itemsize >= 4
            and not private_api.has_sparse_gradient(parameter)
        )

    def update(self, updates: Mapping[gluon.Parameter, Update], states: Mapping[Any, Any]) -> None:
        """`states` show only which arrays the optimizer keeps for each parameter."""
        self._send_changed_weights(list(updates))
        bare = bare_copy(self._context.optimizer)
        likes = {parameter: state_like(states[parameter], int) for parameter in updates}
        self._set_rules({p: UpdateShard(bare, updates[p], likes[p]) for p in updates})
        # The message lies in the weights' own memory, so that no copy of the model is made.
        messages = {parameter: _message_in(parameter) for parameter in updates}
        for parameter, message in messages.items():
            message[:] = arrays.read(arrays.gradients(parameter)[0]) if self._job.is_leader else 0
            self._key(parameter).push_pull(message)
        for parameter, message in messages.items():
            self._key(parameter).wait()
            weight = arrays.weights(parameter)[0]
            if not arrays.is_on_cpu(weight):
                private_api.overwrite(weight, message.reshape(weight.shape))
            self._checksums[parameter] = arrays.checksum(weight)

    def write_state(self, parameter: gluon.Parameter, like: Any, own: Any) -> None:
        """Set the parameter's state. One worker passes it, and the others None.

        If `like` is None too, the state starts from zero.
        """
        if any(known is parameter for known, _ in self._keys):
            self._exchange(parameter, forget_state, None)

        def write(place: int) -> None:
            array = own[place] if isinstance(own, tuple | list) else own
            self._exchange(parameter, WriteState(place), array)

        state_like(like, write)

    def read_state(self, parameter: gluon.Parameter, like: Any, is_wanted: bool) -> Any:
        """The parameter's state, on the workers that want it."""
        weight = arrays.weights(parameter)[0]

        def read(place: int) -> nd.NDArray | None:
            values = self._exchange(parameter, ReadState(place), None).reshape(weight.shape)
            return nd.array(values, weight.context, weight.dtype) if is_wanted else None

        return state_like(like, read)

    def _send_changed_weights(self, parameters: Sequence[gluon.Parameter]) -> None:
        """At first, and whenever the script has loaded or clipped them."""
        job, now = self._job, replicas.checksums(parameters)
        own = [
            self._checksums.get(p) != checksum for p, checksum in zip(parameters, now, strict=True)
        ]
        votes = job.collectives.all_reduce(np.array(own, np.float64), "trainer.step")
        if changed := [parameters[place] for place in np.flatnonzero(votes)]:
            replicas.repair_rounding(job, self._context.named, replicas.differing(job, changed))
            self._set_rules(dict.fromkeys(changed, Sum(1)))
        for parameter in changed:
            self._push_pull(parameter, arrays.weights(parameter)[0] if job.is_leader else None)

    def _exchange(self, parameter: gluon.Parameter, rule: Rule, own: Any) -> NDArray[Any]:
        self._checksums.pop(parameter, None)  # the answer takes the place of the servers' weights
        self._set_rules({parameter: rule})
        return self._push_pull(parameter, own)

    def _push_pull(self, parameter: gluon.Parameter, own: nd.NDArray | None) -> NDArray[Any]:
        weight, key = arrays.weights(parameter)[0], self._key(parameter)
        message = np.zeros(weight.size, weight.dtype) if own is None else own.asnumpy().ravel()
        key.push_pull(message)
        key.wait()
        key.release()
        return message

    def _set_rules(self, rules: Mapping[gluon.Parameter, Rule]) -> None:
        """No barrier is needed, since a server waits for rank 0's push, which comes after this."""
        by_key: Any = {key: rule for p, rule in rules.items() for key in self._key(p).keys}
        if self._job.rank == 0:
            self._job.keys.send_rules(by_key)

    def _key(self, parameter: gluon.Parameter) -> ShardedKey:
        weight = arrays.weights(parameter)[0]
        if (spec := (parameter, weight.dtype)) not in self._keys:
            self._keys[spec] = ShardedKey(
                self._job.keys, weight.size, weight.dtype, KeyKind.WEIGHTS
            )
        return self._keys[spec]


def _message_in(parameter: gluon.Parameter) -> NDArray[Any]:
    """The weights' memory as a flat array, or for a GPU's weights a new array."""
    weight = arrays.weights(parameter)[0]
    if arrays.is_on_cpu(weight):
        return private_api.Memory(weight).numbers(to_write=True)
    return np.empty(weight.size, weight.dtype)
