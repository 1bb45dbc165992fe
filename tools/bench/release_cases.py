"""A recipe's whole command, in turn with the same command of an earlier release."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from gluondist.data import load
from PIL import Image

from .running import PROGRAMS, ROOT, Figures, accuracies, result_of, run, spread, torchrun, train

RELEASE = "f46bef8"  # it must be in the clone's history


def gain(recipe: str, *flags: object, rounds: int, **env: str) -> Figures:
    """Each round has a seed of its own."""
    with tempfile.TemporaryDirectory() as folder:
        run(["git", "-C", ROOT, "archive", "--output", f"{folder}/release.tar", RELEASE])
        run(["tar", "-xf", f"{folder}/release.tar", "-C", folder])
        run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "src"])
        checkouts = {"today": ROOT, RELEASE: Path(folder)}
        runs: dict[str, list[Figures]] = {name: [] for name in checkouts}
        for seed in range(rounds):
            for name in reversed(checkouts) if seed % 2 else checkouts:
                command = "--recipe", recipe, "--seed", seed, *flags
                where: Any = {"checkout": checkouts[name], **env}
                runs[name].append(train(2, *command, limit=36_000, **where))
    figures = {}
    for name, own in runs.items():
        figures[f"{name}, seconds"] = spread([one["wall"] for one in own])
        figures |= {f"{name}, {key}": figure for key, figure in accuracies(own).items()}
    ratios = [now["wall"] / then["wall"] for now, then in zip(*runs.values(), strict=True)]
    return {**figures, f"today / {RELEASE}": spread(ratios)}


def finetune(rounds: int) -> Figures:
    """On 100 pictures of each class, and judged on all the test pictures. timm does the same."""
    data = load("cifar10")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        for part, pictures, each in ("train", data.train, 100), ("val", data.validation, 1000):
            for label, name in enumerate(data.classes):
                Path(folder, part, name).mkdir(parents=True)
                for index in np.flatnonzero(pictures.labels == label)[:each]:
                    picture = Image.fromarray(pictures.picture(index).transpose(1, 2, 0))
                    picture.save(Path(folder, part, name, f"{index}.png"))
        # No run gains from the pictures that another has decoded.
        env = {"GLUONDIST_DATA": cache, "GLUONDIST_DATA_DECODED_LIMIT": "off"}
        figures = gain("finetune", "--data", folder, rounds=rounds, **env)
        peer = [*torchrun("timm"), PROGRAMS / "timm_peer.py", folder]
        seconds, output = run(
            peer, 3600, PYTHONPATH=str(ROOT / "src"), GLOO_SOCKET_IFNAME="lo", **env
        )
    return {
        **figures,
        "timm, seconds": spread([seconds]),
        "timm, accuracy": spread([result_of(output)]),
    }
