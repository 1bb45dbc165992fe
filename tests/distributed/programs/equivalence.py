"""Trains small networks on all workers, and again with plain Gluon on whole batches.

The leader prints each case's largest difference in any weight, as JSON.
"""

import argparse
import json

import gluondist
import mxnet as mx
import numpy as np
from gluondist.train import replicas, summing
from mxnet import autograd, gluon, nd

parser = argparse.ArgumentParser()
parser.add_argument("--kvstore", default="dist_sync")
parser.add_argument("--devices", default="cpu")
parser.add_argument("--without-the-cure", action="store_true")
flags = parser.parse_args()
if flags.without_the_cure:
    replicas.start_equal = lambda *_: None
summing.BUCKET_SIZE = 50  # several buckets, on several servers

job = gluondist.join(flags.kvstore, flags.devices)
random = np.random.RandomState(0)
X, Y, BATCH = random.randint(9, size=(100, 4)), random.randint(3, size=100), 23


class Net(gluon.nn.Block):
    def __init__(self, sparse):
        super().__init__()
        self.embed = gluon.nn.Embedding(9, 4, sparse_grad=sparse)
        self.convolve = gluon.nn.Conv2D(3, 2, activation="tanh")  # its shape is deferred
        self.hidden, self.out = gluon.nn.Dense(8, "tanh"), gluon.nn.Dense(3)
        self.hidden.weight.lr_mult, self.out.bias.wd_mult = 0.3, 0

    def forward(self, x):
        return self.out(self.hidden(self.convolve(self.embed(x).expand_dims(1))))


def backward(net, indices, devices):
    with autograd.record():
        parts = zip(np.array_split(indices, len(devices)), devices, strict=True)
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        losses = [loss(net(nd.array(X[i], d)), nd.array(Y[i], d)) for i, d in parts]
    autograd.backward(losses)


def difference(optimizer, settings, clip=None, sparse=False):
    def with_schedule():
        if optimizer == "adam":
            return settings
        return {**settings, "lr_scheduler": mx.lr_scheduler.FactorScheduler(3, 0.5)}

    mx.random.seed(job.rank)  # so each worker would start from weights of its own
    net, alone = Net(sparse), Net(sparse)
    net.initialize(mx.init.Xavier(), ctx=job.devices)
    alone.initialize()
    trainer = gluondist.Trainer(
        net.collect_params(), optimizer, with_schedule(), max_grad_norm=clip
    )
    plain = gluon.Trainer(alone.collect_params(), optimizer, with_schedule(), kvstore=None)
    pairs = list(zip(net.collect_params().values(), alone.collect_params().values(), strict=True))
    shard = gluondist.ShardSampler(len(X), BATCH, job.rank, job.size)
    for step in range(10):
        backward(net, shard.batch(step), job.devices)
        if step == 0:
            for ours, theirs in pairs:
                theirs.set_data(ours.list_data()[0].copy())
        if step == 5 and optimizer == "adam":
            trainer.set_learning_rate(0.001)
            plain.set_learning_rate(0.001)
        trainer.step(BATCH)
        backward(alone, gluondist.ShardSampler(len(X), BATCH).batch(step), [mx.cpu()])
        if clip:
            length = gluon.utils.clip_global_norm([p.grad() for _, p in pairs], clip * BATCH)
            assert length > clip * BATCH, "the clipping must bite"
        plain.step(BATCH)
    return max(
        float(abs(c.asnumpy() - b.data().asnumpy()).max()) for a, b in pairs for c in a.list_data()
    )


momentum = {"learning_rate": 0.2, "momentum": 0.9, "wd": 0.01}
cases = {
    "momentum, decay, schedule, lr_mult": difference("sgd", momentum),
    "adam, set_learning_rate": difference("adam", {"learning_rate": 0.01, "epsilon": 1e-3}),
    "clipped": difference("nag", momentum, clip=0.02),
    "sparse gradients": difference("sgd", {**momentum, "lazy_update": False}, sparse=True),
}
worst = {name: max(job.gather(value)) for name, value in cases.items()}
if job.is_leader:
    print(json.dumps(worst))
