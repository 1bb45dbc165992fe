"""Learn y = 5x + 13 from noisy points, with workers that wait for each other or do not.

    gluondist launch -n 2 linear_regression.py --mode sync --slow-worker 1
    gluondist launch -n 2 linear_regression.py --mode async --slow-worker 1

Each run adds its curve to runs/linear_regression/estimates.png.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

import gluondist
import numpy as np
from mxnet import autograd, gluon, init, nd

SLOPE, INTERCEPT = 5, 13
POINTS, BATCH_SIZE = 4096, 64


def train(flags: argparse.Namespace) -> None:
    job = gluondist.join(f"dist_{flags.mode}", devices="cpu")
    if flags.slow_worker not in (None, *range(job.size)):
        raise SystemExit(f"error: --slow-worker must be a rank from 0 to {job.size - 1}")
    random = np.random.RandomState(0)  # every worker makes the same points, and uses its part
    x = random.normal(size=(POINTS, 1))
    y = SLOPE * x + INTERCEPT + random.normal(size=x.shape)
    shard = gluondist.ShardSampler(POINTS, BATCH_SIZE, job.rank, job.size)

    line = gluon.nn.Dense(1, in_units=1)
    line.initialize(init.Zero())
    trainer = gluondist.Trainer(line.collect_params(), "sgd", {"learning_rate": 0.1})
    squared_error = gluon.loss.L2Loss()
    started, curve = time.perf_counter(), []

    def note_estimate() -> str:
        slope, intercept = float(line.weight.data().asscalar()), float(line.bias.data().asscalar())
        curve.append((time.perf_counter() - started, slope, intercept))
        return f"{curve[-1][0]:5.2f} s  slope {slope:5.2f}  intercept {intercept:5.2f}"

    note_estimate()
    for step in range(1, flags.steps + 1):
        indices = shard.batch(step - 1)
        with autograd.record():
            loss = squared_error(line(nd.array(x[indices])), nd.array(y[indices]))
        loss.backward()
        if job.rank == flags.slow_worker:
            time.sleep(
                flags.delay
            )  # in async mode the weights move on, and this gradient goes stale
        trainer.step(BATCH_SIZE)
        estimate = note_estimate()
        if step % 20 == 0:
            print(f"step {step:3}  {estimate}")

    trainer.synchronize()
    estimate = note_estimate()
    curves = job.gather(curve)
    if job.is_leader:
        print(f"final     {estimate}")
        plot(flags.train_dir, flags.mode, sorted(point for own in curves for point in own))


def plot(folder: Path, mode: str, curve: list[list[float]]) -> None:
    """Keep this mode's estimates, and draw them with those of the other mode."""
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{mode}.json").write_text(json.dumps(curve))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for column, (name, truth) in enumerate([("slope", SLOPE), ("intercept", INTERCEPT)], start=1):
        axes = figure.add_subplot(1, 2, column, xlabel="seconds", ylabel=name)
        axes.axhline(truth, color="grey", linestyle=":", label="truth")
        for label, color in (("sync", "C0"), ("async", "C1")):
            if (folder / f"{label}.json").exists():
                points = np.array(json.loads((folder / f"{label}.json").read_text()))
                axes.plot(points[:, 0], points[:, column], color, label=label)
        axes.legend(loc="lower right")
    figure.savefig(folder / "estimates.png")
    print(f"the plot is {folder / 'estimates.png'}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=("sync", "async"), default="sync")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--slow-worker", type=int, metavar="RANK", help="make this worker slow")
    parser.add_argument("--delay", type=float, default=0.02, help="its extra seconds a step")
    parser.add_argument("--train-dir", type=Path, default=Path("runs/linear_regression"))
    return parser


if __name__ == "__main__":
    train(build_parser().parse_args())
