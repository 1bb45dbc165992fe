"""All-reduce on a parameter server: each worker pushes an array, and pulls the sum.

The addition itself runs on the servers: in MXNet's C++, or in `server_rules.Sum` in `dist_async`.
The array is cut into shards, each under a key of its own. That spreads the work over the servers,
and lets one shard be sent while another is being summed and a third comes back.
"""

import math
from typing import Any

import numpy as np
from mxnet import nd
from numpy.typing import DTypeLike, NDArray

from ..backend import private_api
from .keys import Keys
from .server_rules import KeyKind

LARGEST_SHARD = 1 << 20  # bytes; small enough for the CPU cache
SMALLEST_SHARD = 1 << 16  # bytes; below this, the cost per message dominates


class ShardedKey:
    """In-place all-reduce of flat arrays of one size and dtype. The constructor is collective.

    With another `kind` of key, the pull returns what the servers' rule has made of the sum.
    """

    def __init__(
        self, keys: Keys, size: int, dtype: DTypeLike, kind: KeyKind = KeyKind.SUM
    ) -> None:
        self._store, self._is_async, self._barrier = keys.store, keys.is_async, keys.barrier
        self._lock = keys.lock
        self.dtype = np.dtype(dtype)
        itemsize = self.dtype.itemsize
        count = count_shards(size * itemsize, keys.servers) if keys.store.num_workers > 1 else 0
        self._ends = [size * shard // count for shard in range(1, count + 1)]
        self._values: NDArray[Any] = np.empty(0)
        self._shards: list[nd.NDArray] = []
        self.keys: list[int] = []
        for length in np.diff([0, *self._ends]).tolist():
            server = keys.least_loaded_server(length * itemsize)
            self.keys.append(keys.new_zeros(kind, length, dtype, server))

    def push_pull(self, values: NDArray[Any]) -> None:
        """Start the all-reduce. Do not touch `values` until `wait` returns; then it is the sum."""
        if not self.keys:  # one worker's values are their own sum
            return
        if values.ctypes.data != self._values.ctypes.data:
            # One zero-copy array per shard: MXNet would send slices of one array one at a time.
            self._shards = list(map(private_api.array_at, np.split(values, self._ends[:-1])))
        self._values = values
        if self._is_async:  # async servers answer a pull at once, so wait for everyone's push
            self._store.push(self.keys, self._shards)
            self._barrier()
            self._store.pull(self.keys, out=self._shards)
        else:
            with self._lock:
                for key, shard in zip(self.keys, self._shards, strict=True):
                    self._store.pushpull(key, shard)  # `push`, then `pull`, in one round trip

    def wait(self) -> None:
        for shard in reversed(self._shards):  # last shard first, so that we block only once
            shard.wait_to_read()

    def release(self) -> None:
        """Let go of the last values, which are otherwise kept in case they are sent again."""
        self._values, self._shards = np.empty(0), []


def count_shards(size_in_bytes: int, servers: int) -> int:
    """A multiple of the number of servers, unless the shards would then be too small."""
    if not servers:
        return 1
    even = servers * math.ceil(size_in_bytes / (servers * LARGEST_SHARD))
    return max(1, min(even, size_in_bytes // SMALLEST_SHARD))
