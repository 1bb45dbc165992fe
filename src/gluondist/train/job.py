"""Joining the job, and sharing numbers with its other workers."""

from __future__ import annotations

import itertools
import json
import os
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from numpy.typing import ArrayLike, NDArray

from . import engine
from .devices import choose_devices
from .errors import TrainingError

KVSTORES = ("dist_sync", "dist_device_sync", "dist_async", "mpi")
FIRST_KEY = 100_000  # the integer keys below are the script's own
LARGEST_MESSAGE = 1 << 22  # numbers


class Job:
    """This worker's view of the job. `join` makes it.

    `barrier`, `sum`, `mean`, `broadcast` and `gather` are collective: every worker must call
    them, in the same order. They work in every mode, and beside any trainer. Unless a synchronous
    `gluondist.Trainer` exists, each call leaves its values in the servers' memory for good, so
    call them once an epoch rather than once a step. Keys of your own in `store` must be integers
    below 100,000.

    Attributes:
        store: MXNet's kvstore; a local one when the script runs alone.
        kvstore: the mode that was asked for, such as "dist_sync".
        rank: this worker's number, from 0.
        size: how many workers there are.
        devices: the devices that this worker computes on.
        leader: the rank that writes results: the first worker on the first host.
    """

    def __init__(self, store: Any, kvstore: str, devices: list[mx.Context]) -> None:
        self.store, self.kvstore, self.devices = store, kvstore, devices
        self.rank: int = store.rank
        self.size: int = store.num_workers
        self.leader = int(os.environ.get("GLUONDIST_LEADER", 0)) if self.size > 1 else 0
        # A server applies its optimizer to every key. Our Trainer says when there is none.
        self.store_only_sums = kvstore == "mpi" or os.environ.get("DMLC_PS_VAN_TYPE") == "p3"
        self.optimizer_on_servers: Any = None
        # The engine picks a key's server from key * 9973, in a 32-bit integer that may overflow.
        self._keys = (key for key in itertools.count(FIRST_KEY) if not key * 9973 & 1 << 31)
        self._sum_keys: dict[int, int] = {}

    @property
    def is_leader(self) -> bool:
        """True on exactly one worker."""
        return self.rank == self.leader

    @property
    def is_async(self) -> bool:
        """Whether servers apply each worker's gradient as it arrives."""
        return "async" in self.store.type

    def barrier(self) -> None:
        """Wait for all workers."""
        if self.kvstore == "mpi":
            self.sum(0)
        elif self.size > 1:
            engine.barrier(self.store)

    def sum(self, values: ArrayLike | nd.NDArray) -> Any:
        """Add up a number or an array over the workers, in float64. All get the same result."""
        array = np.array(values.asnumpy() if isinstance(values, nd.NDArray) else values, np.float64)
        total = self._add_up(array.ravel(), range(self.size)).reshape(array.shape)
        return total if total.ndim else float(total)

    def mean(self, values: ArrayLike | nd.NDArray) -> Any:
        """Average a number or an array over the workers."""
        return self.sum(values) / self.size

    def broadcast(self, value: Any, root: int | None = None) -> Any:
        """The `value` of worker `root` (by default the leader): bytes, or what JSON can hold."""
        root = self.leader if root is None else root
        return self._share(value, [root])[0]

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, in order of rank: bytes, or what JSON can hold."""
        return self._share(value, list(range(self.size)))

    def new_key(self, first_value: nd.NDArray | None = None) -> int:
        """An unused key in the store, set to rank 0's `first_value` if given. Collective."""
        key = next(self._keys)
        if first_value is not None:
            self.store.broadcast(key, first_value, out=first_value)
            first_value.wait_to_read()  # or that pull could come after the first step's pushes
        return key

    def _share(self, value: Any, senders: list[int]) -> list[Any]:
        own = b""
        if self.rank in senders:
            own = b"b" + value if isinstance(value, bytes) else b"j" + json.dumps(value).encode()
        packets = [own]
        if self.size > 1:
            # Bytes travel as whole numbers in a sum to which the others add zeros, which is exact.
            lengths = self.sum(np.eye(1, self.size, self.rank)[0] * len(own)).astype(int)
            starts = np.cumsum([0, *(-(-lengths // 4))])
            words = np.zeros(starts[-1])
            padded = own + bytes(-len(own) % 4)
            words[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(padded, np.uint32)
            data = self._add_up(words, senders).astype(np.uint32).tobytes()
            packets = [data[4 * starts[rank] :][: lengths[rank]] for rank in senders]
        try:
            return [p[1:] if p.startswith(b"b") else json.loads(p[1:]) for p in packets]
        except ValueError:
            raise TrainingError(
                "the workers made different collective calls: one did something alone, such as "
                "the network's first forward pass, that all must do"
            ) from None

    def _add_up(self, numbers: NDArray[np.float64], senders: Any) -> NDArray[np.float64]:
        if self.size == 1 or not numbers.size:
            return numbers
        pieces = np.split(numbers, range(LARGEST_MESSAGE, numbers.size, LARGEST_MESSAGE))
        if self.store_only_sums:
            return np.concatenate([self._add_on_servers(piece) for piece in pieces])
        return np.concatenate([self._add_here(piece, senders) for piece in pieces])

    def _add_on_servers(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        room = max(64, 1 << (numbers.size - 1).bit_length())  # few sizes, so few keys
        if room not in self._sum_keys:
            self._sum_keys[room] = self.new_key(nd.zeros(room, dtype="float64"))
        message = nd.array(np.pad(numbers, (0, room - numbers.size)), dtype="float64")
        self.store.pushpull(self._sum_keys[room], message)
        return np.asarray(message.asnumpy()[: numbers.size])

    def _add_here(self, numbers: NDArray[np.float64], senders: Any) -> NDArray[np.float64]:
        # A server stores the first push to a key unchanged, whatever its mode or optimizer.
        keys = {rank: self.new_key() for rank in senders}
        if self.rank in keys:
            self.store.push(keys[self.rank], nd.array(numbers, dtype="float64"))
        nd.waitall()
        self.new_key(nd.zeros(1))  # a barrier, after which dist_device_sync accepts new keys too
        parts = [nd.zeros(numbers.size, dtype="float64") for _ in keys]
        self.store.pull(list(keys.values()), out=parts)
        return np.asarray(sum(part.asnumpy() for part in parts))


_joined: Job | None = None  # a second distributed store in one process would hang


def join(kvstore: str = "dist_sync", devices: str | None = None) -> Job:
    """Join the job that the launcher started. With no launcher, make a job of one.

    Args:
        kvstore: "dist_sync", "dist_device_sync", "dist_async" or "mpi".
        devices: such as "gpu:0,1" or "cpu". By default this worker's GPUs, or else the CPU.
    """
    if kvstore not in KVSTORES:
        raise TrainingError(f"unknown kvstore {kvstore!r}; choose from {', '.join(KVSTORES)}")
    global _joined
    if _joined is None or _joined.store.type in ("local", "device"):
        chosen = choose_devices(devices)
        _joined = Job(_create_store(kvstore), kvstore, chosen)
    elif _joined.kvstore != kvstore or (devices and choose_devices(devices) != _joined.devices):
        raise TrainingError(f"already joined with {_joined.kvstore} on {_joined.devices}")
    return _joined


def current_job() -> Job:
    """The job that this process has joined; it joins with the defaults if it has not."""
    return _joined or join()


def _create_store(kvstore: str) -> Any:
    if kvstore == "mpi":
        from .mpi import MPIStore

        return MPIStore()
    if "DMLC_ROLE" not in os.environ:
        if (
            int(os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS", 1)))
            > 1
        ):
            raise TrainingError(
                "each of these processes would train alone; "
                "put `gluondist launch` between mpirun or srun and the script"
            )
        return mx.kv.create("device" if "device" in kvstore else "local")
    if kvstore == "dist_async":
        if os.environ.get("DMLC_PS_VAN_TYPE") == "p3":
            raise TrainingError("--p3 cannot run an optimizer on the servers, as dist_async must")
        # Keep each array whole on one server, so that the optimizer there can see its shape.
        os.environ["MXNET_KVSTORE_BIGARRAY_BOUND"] = str(2**31 - 1)
    return mx.kv.create(kvstore)
