"""combined.py FEATURES FOLDER [interrupt]: trains with the features of support/combinations.py."""

import json
import os
import signal
import sys

import gluondist
import gluondist.horovod as hvd
import mxnet as mx
import numpy as np
from gluondist.train.backend.optimizer import LocalOptimizer
from mxnet import autograd, gluon, nd

from support import bfloat16, jobs

use, folder, interrupts = json.loads(sys.argv[1]), sys.argv[2], "interrupt" in sys.argv
# Six devices share a batch, and BatchNorm needs more than two examples on each.
STEPS, BATCH, ACCUMULATE = 24, 48, int(use["accumulation"])
dice = np.random.RandomState(0)
X, IDS = dice.randn(7 * BATCH, 4).astype("float32"), dice.randint(20, size=7 * BATCH)
Y = X @ dice.randn(4, 1).astype("float32") + IDS[:, None] % 2


class Net(gluon.Block):
    def __init__(self):
        super().__init__()
        kind = use["embedding"]
        self.embedding = (
            gluondist.SparseEmbedding(20, 4)
            if kind == "SparseEmbedding"
            else gluon.nn.Embedding(20, 4, sparse_grad=kind == "sparse_grad")
        )
        self.body, self.head = gluon.nn.HybridSequential(), gluon.nn.HybridSequential()
        self.body.add(gluon.nn.Dense(8, use_bias=False))
        if use["normalization"] != "none":
            is_plain = use["normalization"] == "BatchNorm"
            self.body.add(gluon.nn.BatchNorm() if is_plain else gluondist.SyncBatchNorm())
        self.head.add(gluon.nn.Activation("tanh"), gluon.nn.Dense(1))
        if use["noise"] == "dropout":
            self.body.add(gluon.nn.Dropout(0.1))

    def forward(self, x, ids):
        return self.head(self.body(x + self.embedding(ids)))


class WarmUp(mx.lr_scheduler.LRScheduler):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def __call__(self, updates):
        return min(1, updates / 2) * self.after(updates)


class Record:
    """The script's own state."""

    def __init__(self):
        self.rates, self.moved = [], []

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)

    def merge_state_dicts(self, states):
        return next(states)


def make_trainer(parameters):
    inner = mx.lr_scheduler.FactorScheduler(100, base_lr=0.03)
    schedule = WarmUp(inner) if use["schedule"] == "wrapped" else None
    optimizer = mx.optimizer.SGD(momentum=0.5, learning_rate=0.03, lr_scheduler=schedule)
    options = {"compression": use["compression"], "sync_every": int(use["sync_every"])}
    options = {key: value for key, value in options.items() if value not in ("none", 1)}
    is_resumed = folder == "broken" and not interrupts
    unsharded = ["no"] + ["before the interruption"] * is_resumed
    if use["shard_optimizer"] not in unsharded + ["after the interruption"] * interrupts:
        options["shard_optimizer"] = True
    if use["Horovod"] == "no":
        return gluondist.Trainer(parameters, optimizer, **options), BATCH, inner
    hvd.init()
    if use["Horovod"] == "DistributedTrainer":
        return hvd.DistributedTrainer(parameters, optimizer, **options), BATCH / job.size, inner
    optimizer.rescale_grad = job.size / BATCH / ACCUMULATE
    wrapped = hvd.DistributedOptimizer(optimizer, **options)
    return gluon.Trainer(parameters, wrapped, update_on_kvstore=False), 1 / ACCUMULATE, inner


def loss_on(rows, device):
    x, ids, y = (nd.array(array[rows], device) for array in (X, IDS, Y))
    return (net(x, ids) - y) ** 2


job = gluondist.join(use["mode"], "cpu:0,1" if use["devices"] == "2" else "cpu")
mx.random.seed(0)
net = Net()
net.initialize(mx.init.Xavier(), job.devices)
net.hybridize()
first_loss = loss_on(slice(None), job.devices[0]).mean().asscalar()
parameters = net.collect_params()
if ACCUMULATE > 1:
    parameters.setattr("grad_req", "add")
trainer, batch_size, inner_schedule = make_trainer(parameters)
local = LocalOptimizer(trainer)
if use["precision"] == "loss scaling":  # what float16 adds, which itself needs a GPU
    local.start_loss_scaler()
    vars(local.loss_scaler).update(_loss_scale=4.0, _next_loss_scale=4.0, _scale_seq_len=2)
shard, record = gluondist.ShardSampler(len(X), BATCH, job.rank, job.size), Record()
checkpoints = gluondist.Checkpoints(folder, net, trainer, state={"data": shard, "record": record})
step = checkpoints.restore()
print(f"starts after step {step}")
precision = "bfloat16" if use["precision"] == "bfloat16" else "float32"
if not jobs.HAS_AVX512:
    bfloat16.stand_in()
gluondist.Precision(net, trainer, (X[:8], IDS[:8]), precision, checkpoints)

while step < STEPS:
    for rows in shard:
        assert rows == shard.batch(step)
        if step == 3 and use["freezing"] != "none":
            gluondist.freeze(net, "body")
        if step == 18 and use["freezing"] == "and thawing":
            gluondist.thaw(net, "body")
        if step == 3 and use["schedule"] == "by hand":
            trainer.set_learning_rate(0.02)
        if step == 3:
            inner_schedule.base_lr = 0.02
        if (
            interrupts
            and not job.is_leader
            and step == (7 if "TERM" in use["interruption"] else 13)
        ):
            os.kill(os.getpid(), getattr(signal, use["interruption"], signal.SIGKILL))
        watched = [p for p in net.body.collect_params().values() if p.grad_req == "null"]
        before = [p.list_data()[0].asnumpy() for p in watched]
        with autograd.record():
            parts = zip(np.array_split(rows, len(job.devices)), job.devices, strict=True)
            losses = [loss_on(part, device) for part, device in parts]
            if local.loss_scaler:
                trainer._scale = trainer._amp_original_scale / local.loss_scaler.loss_scale
                is_seen = use["Horovod"] != "DistributedOptimizer"  # which ignores the scale
                losses = [loss * local.loss_scaler.loss_scale**is_seen for loss in losses]
        autograd.backward(losses)
        step += 1
        if step % ACCUMULATE == 0:
            trainer.step(batch_size * ACCUMULATE)
            if ACCUMULATE > 1:
                parameters.zero_grad()
        after = [p.list_data()[0].asnumpy() for p in watched]
        record.moved.append(len(watched) + 100 * (not all(map(np.array_equal, before, after))))
        record.rates.append(trainer.learning_rate)
        checkpoints.save(step) if step % 5 == 0 else checkpoints.save_if_due(step)
        if step == STEPS:
            break

if isinstance(trainer, gluondist.Trainer):
    trainer.synchronize()
if job.is_leader:
    dense = [p for layers in (net.body, net.head) for p in layers.collect_params().values()]
    np.savez(
        folder + ".npz",
        **{p.name: p.list_data()[0].asnumpy() for p in dense},
        **vars(record),
        **{"first loss": first_loss, "loss scale": local.loss_scaler_state().get("_loss_scale", 1)},
        table=net.embedding(nd.arange(20, ctx=job.devices[0])).asnumpy(),
        updates=trainer.optimizer.num_update,
        loss=loss_on(slice(None), job.devices[0]).mean().asscalar(),
    )
