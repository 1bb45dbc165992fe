"""Runs and times commands, and sums up repeated measurements."""

from __future__ import annotations

import functools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from testcluster import Cluster

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")
LAUNCHER = ROOT / "tools" / "launch.py"
LAUNCH: list[object] = [sys.executable, LAUNCHER]
EXAMPLE = ROOT / "examples" / "distributed_training" / "cifar10_dist.py"
PEERS = {"torch": "torch==2.13.0", "timm": "timm"}  # timm chooses a PyTorch to suit its torchvision

Figures = dict[str, Any]


def run(command: Sequence[object], limit: float = 600, **env: str) -> tuple[float, str]:
    """The command's wall time and output. It must succeed."""
    # timeout(1) sends SIGTERM, which lets a launcher clean up.
    argv = ["timeout", str(limit), *map(str, command)]
    started = time.perf_counter()
    done = subprocess.run(argv, env={**os.environ, **env}, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode != 0:
        sys.exit(f"{' '.join(argv)} failed:\n{done.stdout}{done.stderr}")
    return seconds, done.stdout


def result_of(output: str) -> Any:
    return json.loads(re.findall(r"result ([\[\d][\d.e, \]-]*)", output)[0])


def train(
    workers: int,
    *flags: object,
    cluster: Cluster | None = None,
    limit: float = 600,
    cores: str = "",
    checkout: Path = ROOT,
    **env: str,
) -> Figures:
    """One run of the example: its summary, its history and the whole command's wall time."""
    with tempfile.TemporaryDirectory() as folder:
        hosts = ["-H", cluster.hostfile] if cluster else []
        pinning = ["taskset", "-c", cores] if cores else []
        launcher, example = (checkout / path.relative_to(ROOT) for path in (LAUNCHER, EXAMPLE))
        command = [*pinning, sys.executable, launcher, "-n", workers, *hosts, example]
        command += ["--train-dir", folder, *flags]
        env["PYTHONPATH"] = str(checkout / "src")
        seconds, _ = run(cluster.command(command) if cluster else command, limit, **env)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        summary = json.loads(Path(folder, "summary.json").read_text())
    return {**summary, "wall": seconds, "history": [json.loads(line) for line in lines]}


def has_bfloat16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def spread(values: Sequence[float]) -> Figures:
    return {
        "median": statistics.median(values),
        "min": min(values),
        "max": max(values),
        "runs": len(values),
    }


def accuracies(runs: Sequence[Figures]) -> Figures:
    """Over the seeds: with all views of a picture, and with the plain one."""
    by_key = {key: [one[key] for one in runs] for key in ("accuracy", "accuracy_unmirrored")}
    return {key: {**spread(own), "mean": statistics.mean(own)} for key, own in by_key.items()}


def alternately(rounds: int, contenders: Mapping[str, Callable[[], float]]) -> Figures:
    """One measurement of each in turn, so that the machine's moods fall on all alike.

    The first contender is ours. Its ratio to each other one is taken within a round.
    """
    rows = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    ours, *peers = contenders
    return {
        **{name: spread([row[name] for row in rows]) for name in contenders},
        **{f"{ours} / {peer}": spread([row[ours] / row[peer] for row in rows]) for peer in peers},
    }


@functools.cache
def install(name: str) -> Path:
    """In an environment of its own, since GluonCV refuses to import beside PyTorch."""
    folder = ROOT / "build" / f"{name}-env"
    if not folder.exists():
        print(f"installing {PEERS[name]} in {folder}", flush=True)
        run([sys.executable, "-m", "venv", folder])
    for_our_data = ["numpy", "pillow", "xxhash"]
    run([folder / "bin" / "pip", "install", PEERS[name], *for_our_data], limit=3600)
    return folder


def torchrun(peer: str = "torch") -> list[object]:
    return [
        install(peer) / "bin" / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
