"""How fast, how accurate and how large training is."""

from __future__ import annotations

import os
import re
import statistics
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from shutil import which

from testcluster import Cluster

from .running import (
    EXAMPLE,
    LAUNCH,
    PROGRAMS,
    ROOT,
    Figures,
    alternately,
    result_of,
    run,
    spread,
    torchrun,
    train,
)

BATCH = 256  # the quick and the accurate recipe's
PEAK_MEMORY = (
    "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__'); "
    "print(open('/proc/self/status').read())"
)


def _together(recipe: str, epochs: float, *flags: object) -> float:
    return float(train(2, "--recipe", recipe, "--epochs", epochs, *flags)["images_per_second"])


def _side_by_side(recipe: str, epochs: float) -> float:
    """Two jobs that never talk, each with one worker's batches, steps and cores."""

    def half(which: int) -> float:
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[which::2]))
        flags = ["--recipe", recipe, "--epochs", epochs / 2, "--batch-size", BATCH // 2]
        return float(train(1, *flags, cores=cores)["images_per_second"])

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(half, range(2)))


def larger_network(rounds: int) -> Figures:
    """Pictures a second over 39 steps of the accurate recipe, where a step computes for longer."""
    contenders = {
        "gluondist": lambda: _together("accurate", 0.2),
        "two one-worker jobs side by side": lambda: _side_by_side("accurate", 0.2),
    }
    return alternately(rounds, contenders)


def throughput(rounds: int) -> Figures:
    """Pictures a second over an epoch of the quick recipe, on two workers."""

    def pytorch() -> float:
        command = [*torchrun(), PROGRAMS / "torch_peer.py", BATCH]
        return float(
            result_of(run(command, PYTHONPATH=str(ROOT / "src"), GLOO_SOCKET_IFNAME="lo")[1])
        )

    contenders = {
        "gluondist": lambda: _together("quick", 1),
        "two one-worker jobs side by side": lambda: _side_by_side("quick", 1),
        "plain gluon.Trainer": lambda: result_of(
            run([*LAUNCH, "-n", 2, PROGRAMS / "gluon_peer.py"])[1]
        ),
        "PyTorch DDP": pytorch,
    }
    if which("mpirun"):
        contenders["gluondist, mpi"] = lambda: _together("quick", 1, "--kvstore", "mpi")
    return alternately(rounds, contenders)


def recipes(seeds: Mapping[str, int]) -> dict[str, Figures]:
    """The whole command with two workers, for each recipe and so many seeds.

    Each recipe's runs are spread evenly over the whole time, so that none has the calm to itself.
    """
    turns = [((seed + 0.5) / n, name, seed) for name, n in seeds.items() for seed in range(n)]
    runs: dict[str, list[Figures]] = {name: [] for name in seeds}
    for _, name, seed in sorted(turns):
        runs[name].append(train(2, "--recipe", name, "--seed", seed, limit=36_000))
    return {name: _sum_up(own) for name, own in runs.items()}


def _sum_up(runs: list[Figures]) -> Figures:
    figures = {"wall": spread([one["wall"] for one in runs]), "history": runs[0]["history"]}
    for key in ("accuracy", "accuracy_unmirrored"):
        values = [one[key] for one in runs]
        figures[key] = {**spread(values), "mean": statistics.mean(values)}
    return figures


def memory() -> Figures:
    """The larger worker's peak resident memory in MB, the mapped data set included."""

    def peak(epochs: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            example = [EXAMPLE, "--train-dir", folder, "--epochs", epochs]
            _, output = run([*LAUNCH, "-n", 2, sys.executable, "-c", PEAK_MEMORY, *example])
        return max(map(int, re.findall(r"VmHWM:\s*(\d+) kB", output))) * 1024 / 1e6

    return {"1 epoch": spread([peak(1)]), "10 epochs": spread([peak(10)])}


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


def slow_link(rounds: int) -> Figures:
    """Pictures a second on two hosts at 100 Mbit/s, and on one, where no link sets a limit."""
    figures = {}
    with Cluster(2, rate="100mbit") as cluster:
        for model, batch, steps in (("cifar_resnet20_v1", 16, 30), ("resnet18_v1", 64, 2)):
            rate = partial(_settled_rate, model, batch, steps)
            contenders = {
                **{way: partial(rate, way, cluster) for way in ("2bit", "fp16", "none")},
                "none, on one host": partial(rate, "none", None),
            }
            for name, figure in alternately(rounds, contenders).items():
                figures[f"{model}, batch {batch}, {name}"] = figure
    return figures


def _settled_rate(
    model: str, batch: int, steps: int, compression: str, cluster: Cluster | None
) -> float:
    """Over so many steps, after as many again in which the keys are set up."""
    part = steps * batch / 1438  # of an epoch of the digits, which are the same size
    flags: list[object] = ["--data", "digits", "--recipe", "classic", "--model", model]
    flags += ["--batch-size", batch, "--epochs", 2 * part, "--validate-every", part]
    history = train(2, *flags, "--compression", compression, cluster=cluster)["history"]
    return float(history[1]["images_per_second"])


def step_cost() -> Figures:
    """Milliseconds to add up the gradients, over loopback."""
    sizes, figures = (100_000, 1_000_000, 10_000_000), {}
    for workers, servers in ((2, 1), (2, 2), (4, 1), (4, 4), (8, 1), (8, 4)):
        _, output = run([*LAUNCH, "-n", workers, "-s", servers, PROGRAMS / "step_cost.py", *sizes])
        for size, seconds in zip(sizes, result_of(output), strict=True):
            figures[f"{workers} workers, {servers} servers, {size:,} weights"] = spread(
                [1000 * seconds]
            )
    return figures
