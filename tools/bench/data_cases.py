"""What training on photographs costs, beside training on CIFAR-10's ready arrays."""

from __future__ import annotations

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gluondist.data import load
from PIL import Image

from .running import ROOT, Figures, alternately, spread, train
from .throughput_cases import BATCH

STEPS, EPOCHS = 16, 8  # steps in an epoch of the photographs
HELD_OUT = 250
WIDTH, HEIGHT = 500, 375


def _write_photographs(folder: Path, count: int) -> list[int]:
    """CIFAR-10's pictures, enlarged, with grain that makes them as heavy as real photographs."""
    pictures = load("cifar10").train
    grain = np.random.RandomState(0).randint(0, 256, (HEIGHT, WIDTH), np.uint8)
    texture = Image.fromarray(grain).convert("RGB")

    def write(index: int) -> int:
        small = Image.fromarray(pictures.picture(index).transpose(1, 2, 0))
        large = small.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
        part = "train" if index < count else "val"
        path = folder / part / str(pictures.labels[index]) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.blend(large, texture, 0.15).save(path, quality=93)
        return path.stat().st_size

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, range(count + HELD_OUT)))


def photographs(rounds: int) -> Figures:
    """Pictures a second of the quick recipe on two workers. Each run starts with an empty cache."""
    first_rates: list[float] = []

    def later_rate(epoch: float, *flags: object, **env: str) -> float:
        flags = (*flags, "--epochs", EPOCHS * epoch, "--validate-every", epoch)
        first, *later = train(2, *flags, cluster=None, limit=600, checkout=ROOT, **env)["history"]
        first_rates.append(first["images_per_second"])
        seconds = sum(line["images"] / line["images_per_second"] for line in later)
        return float(sum(line["images"] for line in later) / seconds)

    def on_photographs() -> float:
        with tempfile.TemporaryDirectory() as cache:
            own = {"GLUONDIST_DATA": cache, "GLUONDIST_DATA_DECODED_LIMIT": "1GB"}
            return later_rate(1, "--data", folder, **own)

    with tempfile.TemporaryDirectory() as folder:
        sizes = _write_photographs(Path(folder), STEPS * BATCH)
        contenders = {
            "JPEGs after the first epoch": on_photographs,
            "CIFAR-10": lambda: later_rate(STEPS / (50_000 // BATCH)),  # the same steps
        }
        figures = alternately(rounds, contenders)
    firsts = zip(first_rates[::2], first_rates[1::2], strict=True)
    return {
        **figures,
        "JPEGs in the first epoch / CIFAR-10": spread([jpegs / cifar for jpegs, cifar in firsts]),
        "kB in a JPEG": spread([size / 1000 for size in sizes]),
    }
