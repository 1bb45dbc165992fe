"""Train a picture classifier with Gluon, in one process or in many.

    python cifar10_dist.py                                  # alone
    gluondist launch -n 2 cifar10_dist.py                   # two workers on this host
    gluondist launch -n 4 -H hosts cifar10_dist.py          # four workers over ssh

Every worker runs this whole script. Run the same command again to resume.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import gluondist
import mxnet as mx
import numpy as np
from gluondist.data import DataError, Dataset, load
from gluondist.data.augment import Augmenter, prefetch
from gluondist.train.job import KVSTORES
from gluondist.train.models import SmoothedCrossEntropy, build_model
from gluondist.train.recipes import RECIPES, Recipe, choose_recipe
from gluondist.train.report import Report
from gluondist.train.trainer import COMPRESSIONS
from mxnet import autograd, gluon, nd


def train(flags: argparse.Namespace) -> None:
    # Create the key-value store. This waits until every worker and server has arrived.
    job = gluondist.join(flags.kvstore, flags.devices)
    store = job.store

    data = load(flags.data, flags.picture_size)
    recipe = choose_recipe(
        flags.recipe,
        model=flags.model,
        optimizer=flags.optimizer,
        lr=flags.lr,
        epochs=flags.epochs,
        batch_size=flags.batch_size,
    )
    if not data.can_mirror:  # a mirrored digit is not that digit
        recipe = replace(recipe, mirror=False, mirrored_validation=False)
    check_the_split(job, data, recipe)

    # Split the data: each worker takes its own part of every global batch.
    shard = gluondist.ShardSampler(
        len(data.train), recipe.batch_size, store.rank, store.num_workers, flags.seed
    )
    steps = recipe.steps(shard.steps_per_epoch)
    augment = Augmenter(len(data.train), recipe.mirror, recipe.shift, flags.seed)

    def read_batch(step: int) -> tuple[Any, Any]:
        indices = np.array(shard.batch(step))
        pictures = augment(data.train.take(indices), indices, step // shard.steps_per_epoch)
        return recipe.scaling(pictures), data.train.labels[indices]

    mx.random.seed(flags.seed)
    sample = data.train.take(np.linspace(0, len(data.train) - 1, 200, dtype=int))
    net = build_model(recipe.model, len(data.classes), recipe.scaling(sample), job.devices)
    loss_function = SmoothedCrossEntropy(recipe.label_smoothing)
    trainer = gluondist.Trainer(
        net.collect_params(), recipe.make_optimizer(steps), job=job, compression=flags.compression
    )
    if flags.log_device_placement:
        print(trainer.placement())

    checkpoints = gluondist.Checkpoints(
        flags.train_dir or Path("runs", f"{data.name}-{flags.recipe}"),
        net,
        trainer,
        job,
        settings={
            "data": f"{data.name} {data.fingerprint}",
            "seed": flags.seed,
            **{key: getattr(recipe, key) for key in ("model", "optimizer", "lr", "batch_size")},
        },
        start_new=flags.start_new_model,
        seconds=flags.checkpoint_seconds,
        seed=flags.seed,
    )
    first_step = checkpoints.restore()
    report = Report(checkpoints, trainer, data, recipe, shard.steps_per_epoch, first_step)
    steps_between_validations = max(1, round(flags.validate_every * shard.steps_per_epoch))

    batches = prefetch(read_batch, range(first_step, steps))
    for step, (pictures, labels) in enumerate(batches, start=first_step + 1):
        # Split this worker's part again, across its devices.
        parts = zip(split(pictures, job.devices), split(labels, job.devices), strict=True)
        with autograd.record():
            losses = [loss_function(net(x), y) for x, y in parts]
        autograd.backward(losses)
        # The store adds up the gradients of all devices and workers, so divide by the global batch.
        trainer.step(shard.batch_size)
        report.stepped(step, losses)

        if step % steps_between_validations == 0 or step == steps:
            trainer.synchronize()
            report.validated(*validate(net, data, recipe, job))
            checkpoints.save(step)
        else:
            checkpoints.save_if_due(step)
    report.finish()


def split(array: Any, devices: list[mx.Context]) -> list[nd.NDArray]:
    """One slice on each device. Four GPUs and `--devices cpu:0,1` take the same path."""
    slices = np.array_split(array, len(devices))
    return [
        nd.array(part, device) for part, device in zip(slices, devices, strict=True) if len(part)
    ]


def validate(
    net: gluon.Block, data: Dataset, recipe: Recipe, job: gluondist.Job
) -> tuple[int, int, int]:
    """In this worker's share: how many it gets right, how many unmirrored, and of how many."""
    share = gluondist.ValidationSampler(len(data.validation), 125, job.rank, job.size)

    def predict(pictures: Any) -> Any:
        scores = [net(part) for part in split(pictures, job.devices)]
        return np.concatenate([part.asnumpy() for part in scores])

    correct = correct_unmirrored = seen = 0
    for indices in map(np.array, share):
        pictures = recipe.scaling(data.validation.take(indices))
        labels = data.validation.labels[indices]
        scores = predict(pictures)
        correct_unmirrored += np.sum(scores.argmax(axis=1) == labels)
        if recipe.mirrored_validation:
            scores += predict(pictures[..., ::-1])
        correct += np.sum(scores.argmax(axis=1) == labels)
        seen += len(indices)
    return correct, correct_unmirrored, seen


def check_the_split(job: gluondist.Job, data: Dataset, recipe: Recipe) -> None:
    workers = job.gather([data.fingerprint, len(job.devices)])
    if len({fingerprint for fingerprint, _ in workers}) > 1:
        raise gluondist.TrainingError(f"the hosts hold different copies of {data.name}")
    batch, least = min(recipe.batch_size, len(data.train)), job.size * max(n for _, n in workers)
    if batch < least:
        raise gluondist.TrainingError(f"a global batch of {batch} is too small for {least} devices")


def positive(kind: type) -> Any:
    def number(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", default="cifar10", help="cifar10 (default), digits, or a path")
    add("--picture-size", type=positive(int), default=32, help="pixels a side (default 32)")
    add("--recipe", choices=RECIPES, default="quick", help="(default quick)")
    add("--model", help="a name from Gluon's model zoo, or one of GluonCV's cifar_ models")
    add("--optimizer", help="one of Gluon's, or muon")
    add("--lr", type=positive(float), help="the highest learning rate")
    add("--epochs", type=positive(float), help="may be a fraction")
    add("--batch-size", type=positive(int), help="of all workers together")
    add("--kvstore", choices=KVSTORES, default="dist_sync", help="(default dist_sync)")
    add("--compression", choices=COMPRESSIONS, default="none", help="of gradients (default none)")
    add("--devices", help="such as gpu:0,1 or cpu (default: this worker's GPUs, else the CPU)")
    add("--train-dir", type=Path, help="for results and checkpoints (default runs/DATA-RECIPE)")
    add("--start-new-model", action="store_true", help="move the folder's run aside; do not resume")
    add("--validate-every", type=positive(float), default=1, metavar="EPOCHS", help="(default 1)")
    add("--checkpoint-seconds", type=float, default=180, help="within an epoch (default 180)")
    add("--seed", type=lambda text: int(text) % 2**31, default=0)
    add("--log-device-placement", action="store_true", help="say what runs where")
    return parser


if __name__ == "__main__":
    try:
        train(build_parser().parse_args())
    except (gluondist.TrainingError, DataError) as error:
        sys.exit(f"error: {error}")
