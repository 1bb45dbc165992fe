"""recipe_steps.py RECIPE KIND... --kvstore NAME: kinds of step of a recipe, for `bursts.py`."""

import sys
from collections.abc import Callable
from typing import Any

import gluondist
from bench.programs.turns import take_turns
from gluondist import vision
from gluondist.data import load
from mxnet import autograd, gluon, nd

ENDLESS = 10**6
recipe, job, data = vision.RECIPES[sys.argv[1]], gluondist.join(sys.argv[-1]), load("cifar10")
precisions: list[str] = []  # the first kind chooses for the others


def steps_of(kind: str) -> Callable[[int], None]:
    """Each has a network of its own, and does all that a step of cifar10_dist.py does."""
    shard = gluondist.ShardSampler(len(data.train), recipe.batch_size, job.rank, job.size)
    sample, optimizer = vision.sample_of(data, recipe), recipe.make_optimizer(ENDLESS)
    net = vision.build_model(recipe.model, len(data.classes), sample, job.devices)
    if kind in ("never talking", "only waiting"):
        trainer: Any = gluon.Trainer(net.collect_params(), optimizer, kvstore=None)
    elif kind == "gluon.Trainer":  # Muon needs each weight's shape, which servers do not see
        on_workers = {"kvstore": job.store, "update_on_kvstore": False}
        trainer = gluon.Trainer(net.collect_params(), optimizer, **on_workers)
    else:
        is_sharded = kind == "shard_optimizer"
        trainer = gluondist.Trainer(net.collect_params(), optimizer, shard_optimizer=is_sharded)
    asked = "float32" if kind in ("float32", "gluon.Trainer") else [*precisions, "auto"][0]
    precisions.append(gluondist.Precision(net, trainer, sample[: len(shard.batch(0))], asked).name)
    loss_function = vision.SmoothedCrossEntropy(recipe.label_smoothing)
    batches = vision.batches(data, recipe, shard, range(ENDLESS))

    def step(_: int) -> None:
        pictures, labels = next(batches)
        with autograd.record():
            loss = loss_function(net(nd.array(pictures)), nd.array(labels))
        loss.backward()
        if kind == "only waiting":
            nd.waitall()
            job.sum(0)
        trainer.step(shard.batch_size)
        loss.asnumpy()

    return step


take_turns({kind: steps_of(kind) for kind in sys.argv[2:-2]})
