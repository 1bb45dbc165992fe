"""All-reduce over Open MPI, as a kvstore plug-in. There are no servers."""

from __future__ import annotations

import os
import time
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd

from .errors import TrainingError

SECONDS_TO_SPIN = 0.1


@mx.kv.KVStoreBase.register
class MPIStore(mx.kv.KVStoreBase):
    """Give a plain `gluon.Trainer` an instance: by name, it is ignored on a single device."""

    type = "mpi"

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise TrainingError(
                "--kvstore mpi needs Open MPI (sudo apt-get install openmpi-bin) and mpi4py "
                f'(pip install ".[mpi]"): {error}'
            ) from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        launched = int(os.environ.get("DMLC_NUM_WORKER", self.num_workers))
        if launched != self.num_workers:
            raise TrainingError(
                f"{launched} workers were launched, but MPI connects {self.num_workers}; "
                "start the job with --launcher mpi"
            )

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def num_workers(self) -> int:
        return self._world.size

    @staticmethod
    def is_capable(capability: str) -> bool:
        return False  # of running an optimizer, which is all that MXNet asks about

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        numbers = _as_list(value)[0].asnumpy()
        self._wait(self._world.Ibcast([numbers, self._mpi.BYTE], root=0))
        for array in _as_list(out):
            array[:] = numbers

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        first, *others = _as_list(value)
        if others:
            first = nd.add_n(first, *(other.as_in_context(first.context) for other in others))
        numbers = first.asnumpy()
        if numbers.dtype == np.float16:
            # MPI cannot add half floats, so each worker gets all of them and adds them itself.
            parts = np.empty((self.num_workers, *numbers.shape), np.float16)
            self._wait(self._world.Iallgather([numbers, self._mpi.BYTE], [parts, self._mpi.BYTE]))
            numbers = parts.sum(axis=0, dtype=np.float32).astype(np.float16)
        else:
            self._wait(self._world.Iallreduce(self._mpi.IN_PLACE, numbers))
        for array in _as_list(value if out is None else out):
            array[:] = numbers

    @staticmethod
    def _wait(request: Any) -> None:
        # MPI's own wait spins for ever, so the launcher would take a hang for hard work.
        started = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - started
            if waited < SECONDS_TO_SPIN:
                os.sched_yield()
            else:
                time.sleep(min(waited / 200, 0.02))


def _as_list(arrays: Any) -> list[nd.NDArray]:
    return list(arrays) if isinstance(arrays, (list, tuple)) else [arrays]
