"""What a server does with each push. This module runs on the servers.

MXNet's server applies one optimizer to all keys. We send it `Dispatcher` as that optimizer, which
looks up a rule for each key: sum the pushes, update weights, or write rows of a table.
"""

from __future__ import annotations

import enum
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxnet import nd
from mxnet.optimizer import Optimizer, Updater
from numpy.typing import NDArray

from ..backend import private_api

FIRST_KEY = 100_000  # the integer keys below this are the script's own
KEYS_IN_A_RANGE = 1000  # consecutive keys of one kind, so that each kind reaches every server

Rule = Callable[[int, nd.NDArray, nd.NDArray], None]  # key, pushed value, stored value


class KeyKind(enum.IntEnum):
    """A key's number encodes its kind, so that workers and servers cannot disagree about it."""

    SCRIPT = 0  # as in plain MXNet: weights if the script has set an optimizer, or else a sum
    SUM = 1  # the sum of one push from each worker
    WEIGHTS = 2  # updated by the optimizer of one gluondist.Trainer
    ROWS = 3  # a server's shard of a table, which a push overwrites row by row
    ROW_GRADIENTS = 4  # never pulled: a push updates a table's rows

    @classmethod
    def of(cls, key: int) -> KeyKind:
        return cls(key // KEYS_IN_A_RANGE % len(cls)) if key >= FIRST_KEY else cls.SCRIPT


Rules = dict[int | KeyKind, Rule]  # for single keys, or for all keys of a kind


class Sum:
    """Stores the sum of one push from each worker.

    A synchronous server sums the pushes in C++ and calls this once, with the sum. An asynchronous
    one calls it for every push, so the sum is accumulated here.
    """

    def __init__(self, calls_per_round: int) -> None:
        self.calls_per_round = calls_per_round
        self.calls: Counter[int] = Counter()

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        if self.calls[key] % self.calls_per_round:
            stored += pushed
        else:
            pushed.copyto(stored)
        self.calls[key] += 1


@dataclass
class UpdateWeights:
    """Applies a pushed gradient to one parameter. The push ends with the learning rate.

    Sent this way, the learning rate follows `set_learning_rate`, which a server would not see, and
    a schedule does not run N times too fast by counting the pushes of N workers.
    """

    updater: Updater
    index: int
    shape: tuple[int, ...]
    gradient_stype: str  # from a row_sparse gradient, optimizers update only the rows in use

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        self.updater.optimizer.set_learning_rate(float(pushed[-1:].asscalar()))
        # Copy, because several optimizers compute wrong results on a view.
        gradient, weight = (array[:-1].reshape(self.shape).copy() for array in (pushed, stored))
        self.updater(self.index, gradient.tostype(self.gradient_stype), weight)
        stored[:-1] = weight.reshape(-1)


@dataclass
class WriteRows:
    """Overwrites the pushed rows in this server's shard of a table."""

    rows: int

    def __call__(self, key: int, pushed: nd.NDArray, stored: nd.NDArray) -> None:
        if key not in SHARDS:
            SHARDS[key] = private_api.enlarge(stored, self.rows)
        if pushed.indices.size:
            SHARDS[key][pushed.indices.asnumpy()] = pushed.data.asnumpy()


# This server's table shards and rules. Global, because each new Dispatcher replaces the last.
SHARDS: dict[int, NDArray[Any]] = {}
_rules: Rules = {}


class Dispatcher(Optimizer):
    """The optimizer that the servers run. Unpickling it adds its rules to those sent earlier."""

    def __init__(self, rules: Rules, sums: Sum) -> None:
        super().__init__()
        # MXNet sends a pickle as text, which fails if it holds a NumPy number. Hex is always text.
        self.rules, self.sums = pickle.dumps(rules).hex(), sums

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _rules.setdefault(KeyKind.SUM, self.sums)
        _rules.update(pickle.loads(bytes.fromhex(self.rules)))

    def create_state_multi_precision(self, index: int, weight: nd.NDArray) -> None:
        """The rules keep their own. MXNet's method would warn of each sum in float16."""

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: Any) -> None:
        kind = KeyKind.of(index)
        rule = _rules.get(kind) if kind in (KeyKind.SCRIPT, KeyKind.SUM) else _rules[index]
        if rule is None and self.sums.calls_per_round > 1:
            raise RuntimeError("in dist_async, call store.set_optimizer before the first push")
        (rule or _rules[KeyKind.SUM])(index, grad, weight)
        weight.wait_to_read()  # the server frees `grad` when we return
