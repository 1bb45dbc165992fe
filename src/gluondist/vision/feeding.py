"""Feeds a network its pictures: a worker's training batches, and its share of the validation."""

import socket
from collections.abc import Iterator
from typing import Any

import numpy as np
from mxnet import gluon
from numpy.typing import NDArray

from ..data import Dataset
from ..data.augment import Augmenter, prefetch
from ..data.sharding import ShardSampler, ValidationSampler
from ..train.errors import TrainingError, warn
from ..train.job import Job
from .guesses import Guesses
from .recipes import Recipe
from .validation import evaluate

VALIDATION_BATCH = 125

FEWEST_USEFUL_STEPS = 10


def check_the_split(job: Job, data: Dataset, recipe: Recipe) -> None:
    """Refuse hosts with different data, and a batch too small to share out. Collective.

    It warns of a run that is too short to learn anything.
    """
    workers = job.gather([data.fingerprint, socket.gethostname(), len(job.devices)])
    copies: dict[str, list[str]] = {}
    for rank, (fingerprint, host, _) in enumerate(workers):
        copies.setdefault(fingerprint, []).append(f"rank {rank} on {host}")
    if len(copies) > 1:
        holders = "; another for ".join(", ".join(ranks) for ranks in copies.values())
        raise TrainingError(f"the hosts hold different copies of {data.name}: one for {holders}")
    batch, least = min(recipe.batch_size, len(data.train)), job.size * max(n for *_, n in workers)
    if batch < least:
        raise TrainingError(f"a global batch of {batch} is too small for {least} devices")
    steps, left_out = recipe.steps(len(data.train) // batch), len(data.train) % batch
    if job.is_leader and steps < FEWEST_USEFUL_STEPS:
        unused = f", and each epoch leaves out {left_out} of its {len(data.train):,} pictures"
        warn(
            f"this run has only {steps} step{'s' * (steps > 1)}"
            f"{unused * (left_out > len(data.train) / 10)}. "
            "To learn from so little, lower --batch-size, or raise --epochs or leave it out."
        )


def sample_of(data: Dataset, recipe: Recipe) -> NDArray[np.float32]:
    """A few hundred training pictures, scaled, for `build_model`."""
    return recipe.scaling(data.train.take(np.linspace(0, len(data.train) - 1, 200, dtype=int)))


def batches(
    data: Dataset, recipe: Recipe, shard: ShardSampler, steps: range
) -> Iterator[tuple[NDArray[np.float32], NDArray[Any]]]:
    """This worker's pictures and labels for each of the steps, counted from 0."""
    augment = Augmenter(len(data.train), recipe.mirror, recipe.shift, shard.seed)

    def read(step: int) -> tuple[NDArray[np.float32], NDArray[Any]]:
        indices = np.array(shard.batch(step))
        pictures = augment(data.train.take(indices), indices, step // shard.steps_per_epoch)
        return recipe.scaling(pictures), data.train.labels[indices]

    return prefetch(read, steps)


def validate(
    net: gluon.Block, data: Dataset, recipe: Recipe, job: Job
) -> tuple[int, int, int, Guesses]:
    """`evaluate`, on this worker's share of the validation set."""
    share = ValidationSampler(len(data.validation), VALIDATION_BATCH, job.rank, job.size)
    return evaluate(net, data, recipe, share, job.devices)
