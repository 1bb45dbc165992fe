"""Compares kinds of step to within a few percent, on cores whose speed drifts by a third.

All contenders' jobs stay running, and take turns in bursts of a quarter of a second. Ratios are
taken within a round of bursts, which is over before the cores have changed much.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .running import ROOT

WORKERS = 2
BURST_SECONDS, WARM_UP_STEPS, START_SECONDS = 0.25, 4, 900

Rounds = dict[str, list[float]]  # each kind's steps a second, in each round


def in_bursts(rounds: int, commands: Sequence[Sequence[object]], **env: str) -> Rounds:
    """Each command starts two workers that call `take_turns`."""
    with contextlib.ExitStack() as stack:
        bursts = {}
        for command in commands:
            workers = stack.enter_context(_job(command, env))
            for name in [json.loads(worker.readline()) for worker in workers][0]:  # noqa: RUF015
                _burst(workers, name, WARM_UP_STEPS)
                steps = max(2, round(BURST_SECONDS * _burst(workers, name, WARM_UP_STEPS)))
                bursts[name] = partial(_burst, workers, name, steps)
        rates: Rounds = {name: [] for name in bursts}
        for number in range(rounds):
            for name in reversed(bursts) if number % 2 else bursts:
                rates[name].append(bursts[name]())
    return rates


def quartiles(values: Sequence[float]) -> dict[str, float]:
    """As `spread`, but with the middle half's range. One burst in many meets another process."""
    low, median, high = statistics.quantiles(values, n=4)
    return {"median": median, "min": low, "max": high, "runs": len(values)}


def ratio(over: Sequence[float], under: Sequence[float]) -> dict[str, float]:
    return quartiles([a / b for a, b in zip(over, under, strict=True)])


def _burst(workers: list[Any], name: str, steps: int) -> float:
    for worker in workers:
        print(json.dumps([name, steps]), file=worker, flush=True)
    return statistics.mean(float(worker.readline()) for worker in workers)


@contextlib.contextmanager
def _job(command: Sequence[object], env: dict[str, str]) -> Iterator[list[Any]]:
    """A line of text to each worker. They end when it is closed."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/bursts")
        listener.listen()
        listener.settimeout(START_SECONDS)
        paths = f"{ROOT / 'tools'}:{ROOT / 'src'}"
        env = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", **env}
        argv = ["timeout", "3600", *map(str, command)]
        with subprocess.Popen(argv, env={**env, "BURSTS": address}) as job:
            try:
                with contextlib.ExitStack() as stack:
                    links = [stack.enter_context(listener.accept()[0]) for _ in range(WORKERS)]
                    yield [stack.enter_context(link.makefile("rw")) for link in links]
            except BaseException:
                job.terminate()
                raise
        if job.returncode:
            raise SystemExit(f"{' '.join(argv)} failed")
