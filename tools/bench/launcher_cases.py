"""How long the launcher takes to start and to end a job."""

from __future__ import annotations

import os
import subprocess
import sys
import time

from .running import LAUNCH, Figures, alternately, free_port, install, run, spread, torchrun

EMPTY = "import gluondist, mxnet; store = mxnet.kv.create('dist_sync')"
EMPTY_TORCH = (
    "import torch.distributed as d; d.init_process_group('gloo'); d.destroy_process_group()"
)
FAILING = (
    f"{EMPTY}; import sys, time; store.init(0, one := mxnet.nd.ones(1)); "
    "store.rank or time.sleep(60); store.push(0, one); print(time.time()); sys.exit(3)"
)


def startup(rounds: int) -> Figures:
    """Seconds from start to exit."""
    peer = ["--no-python", install("torch") / "bin" / "python", "-c", EMPTY_TORCH]
    empty_jobs = alternately(
        rounds,
        {
            "empty job, our launcher": lambda: run([*LAUNCH, "-n", 2, "python", "-c", EMPTY])[0],
            "empty job, by hand": _by_hand,
            "empty job, torchrun": lambda: run([*torchrun(), *peer])[0],
        },
    )
    hundred = [*LAUNCH, "-n", 100, "-s", 0, "true"]
    return {
        **empty_jobs,
        "100 trivial processes": spread([run(hundred)[0] for _ in range(rounds)]),
        "from a failure to the exit": spread([_time_to_end() for _ in range(rounds)]),
    }


def _by_hand() -> float:
    shared = {
        **os.environ,
        "DMLC_NUM_WORKER": "2",
        "DMLC_NUM_SERVER": "1",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NODE_HOST": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "MXNET_USE_OPERATOR_TUNING": "0",
    }
    started = time.perf_counter()
    processes = [
        subprocess.Popen(
            ["timeout", "60", sys.executable, "-c", EMPTY], env={**shared, "DMLC_ROLE": role}
        )
        for role in ("scheduler", "server", "worker", "worker")
    ]
    if any(list(map(subprocess.Popen.wait, processes))):
        sys.exit("the job started by hand failed")
    return time.perf_counter() - started


def _time_to_end() -> float:
    """The slowest kind: a worker that fails with a push pending."""
    _, output = run(
        ["sh", "-c", '"$@"; [ $? = 3 ]', "sh", *LAUNCH, "-n", 2, "python", "-c", FAILING]
    )
    return time.time() - float(output.split()[-1])
