"""How long, how accurate and how large whole runs are."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Mapping

from testcluster import Cluster

from .running import (
    EXAMPLE,
    LAUNCH,
    PROGRAMS,
    Figures,
    accuracies,
    result_of,
    run,
    spread,
    train,
)

PEAK_MEMORY = (
    "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__'); "
    "print(open('/proc/self/status').read())"
)


def recipes(seeds: Mapping[str, int]) -> dict[str, Figures]:
    """The whole command with two workers, for each recipe and so many seeds.

    Each recipe's runs are spread evenly over the whole time, so that none has the calm to itself.
    """
    turns = [((seed + 0.5) / n, name, seed) for name, n in seeds.items() for seed in range(n)]
    runs: dict[str, list[Figures]] = {name: [] for name in seeds}
    for _, name, seed in sorted(turns):
        flags = ["--precision", "float32"] if name == "classic" else []  # the yardstick, as in 2018
        runs[name].append(train(2, "--recipe", name, "--seed", seed, *flags, limit=36_000))
    figures = {name: _sum_up(own) for name, own in runs.items()}
    for slower, faster in (("classic", "quick"), ("best", "classic")):
        if slower in figures and faster in figures:
            ratio = figures[slower]["wall"]["median"] / figures[faster]["wall"]["median"]
            figures[slower][f"wall / {faster}'s"] = spread([ratio])
    return figures


def _sum_up(runs: list[Figures]) -> Figures:
    wall = spread([one["wall"] for one in runs])
    return {"wall": wall, "history": runs[0]["history"], **accuracies(runs)}


def memory() -> Figures:
    """The larger worker's peak resident memory in MB: in `quick`, and with many weights."""

    def peak(epochs: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            example = [EXAMPLE, "--train-dir", folder, "--epochs", epochs]
            _, output = run([*LAUNCH, "-n", 2, sys.executable, "-c", PEAK_MEMORY, *example])
        return max(map(int, re.findall(r"VmHWM:\s*(\d+) kB", output))) * 1024 / 1e6

    peaks, dense = {"1 epoch": peak(1), "10 epochs": peak(10)}, PROGRAMS / "dense_memory.py"
    peaks["dense, plain"] = result_of(run([sys.executable, dense, "plain"])[1])
    for way in ("whole", "sharded"):
        peaks[f"dense, {way}"] = result_of(run([*LAUNCH, "-n", 2, dense, way])[1])
        peaks[f"dense, {way} / plain"] = peaks[f"dense, {way}"] / peaks["dense, plain"]
    return {name: spread([figure]) for name, figure in peaks.items()}


def curves() -> Figures:
    """Accuracy against time, with one core a worker, as if each had a machine of its own."""
    flags, cores = ["--validate-every", 0.16], list(map(str, sorted(os.sched_getaffinity(0))))
    found = {
        f"{n} worker{'s' * (n > 1)}": train(n, *flags, cores=",".join(cores[:n])) for n in (1, 2)
    }
    with Cluster(2) as cluster:
        found.update(
            {f"{n} host{'s' * (n > 1)}": train(n, *flags, cluster=cluster) for n in (1, 2)}
        )
    return {name: one["history"] for name, one in found.items()}
