"""sharded_optimizer.py KVSTORE: every optimizer gives the same weights, sharded or not."""

import sys
from functools import partial

import gluondist
import mxnet as mx
import numpy as np
import pytest
from gluondist.train.backend.optimizer import LocalOptimizer
from gluondist.train.modes.server_optimizer import ELEMENTWISE
from gluondist.vision.muon import Muon
from mxnet import autograd, gluon, nd

job = gluondist.join(sys.argv[-1], "cpu:0,1")


class SignOfMean(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return nd.zeros_like(weight)

    def update(self, index, weight, grad, state):
        self._update_count(index)
        state += grad * self.rescale_grad
        weight -= self._get_lr(index) * state / state.norm()


class LearnsFromAll(SignOfMean):
    def update(self, index, weight, grad, state):
        self.largest = nd.maximum(getattr(self, "largest", 0), grad.norm())
        super().update(index, weight, grad, state)


def train(make_optimizer, shard_optimizer, width=6, meddle=lambda *_: None, **options):
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(width, "tanh", in_units=4), gluon.nn.Dense(3, in_units=width))
    net.initialize(ctx=job.devices)
    dice = np.random.RandomState(0)
    for parameter in net.collect_params().values():
        parameter.set_data(nd.array(dice.randn(*parameter.shape) / width**0.5))
    trainer = gluondist.Trainer(
        net.collect_params(), make_optimizer(), shard_optimizer=shard_optimizer, **options
    )
    for step in range(4):
        x = nd.array(np.random.RandomState([step, job.rank]).randn(5, 4))
        with autograd.record():
            losses = [net(x.as_in_context(device)) ** 2 for device in job.devices]
        autograd.backward(losses)
        trainer.step(10 * job.size)
        meddle(step, net, trainer)
        net(x)  # inference may put the weights in another layout
    trainer.synchronize()
    weights = [p.list_data()[1].asnumpy().ravel() for p in net.collect_params().values()]
    return trainer, np.concatenate(weights)


def scheduled(kind, **settings):
    schedule = mx.lr_scheduler.FactorScheduler
    return lambda: kind(learning_rate=0.01, lr_scheduler=schedule(1, 0.5), wd=0.01, **settings)


optimizers = mx.optimizer
for kind in (
    *ELEMENTWISE,
    partial(optimizers.SGD, momentum=0.9),
    partial(optimizers.RMSProp, centered=True),
    *(optimizers.Nadam, optimizers.LAMB, optimizers.LARS, optimizers.DCASGD, Muon, SignOfMean),
):
    whole, sharded = (train(scheduled(kind), shard, max_grad_norm=1)[1] for shard in (False, True))
    np.testing.assert_array_equal(sharded, whole, err_msg=kind)


def clip_weights(step, net, trainer):
    net[0].weight.set_data(net[0].weight.data(job.devices[0]).clip(-0.3, 0.3))


def change_settings(step, net, trainer):
    trainer.optimizer.momentum -= 0.1
    net[1].bias.lr_mult *= 2
    net[1].weight.grad_req = "null" if step == 0 else "write"  # its count falls behind


def replace_the_update(step, net, trainer):
    if step == 1:
        update = trainer.optimizer.update_multi_precision
        trainer.optimizer.update_multi_precision = lambda *given: (update(*given), update(*given))


def go_back(step, net, trainer):
    if step == 0:
        trainer.saves = gluondist.Checkpoints(f"run {bool(trainer.shards)}", net, trainer)
        trainer.saves.save(1)
    if step == 2:
        assert trainer.saves.restore() == 1


def load_weights_alone(step, net, trainer):
    if step == 1:
        saves = gluondist.Checkpoints(f"weights {bool(trainer.shards)}", net)
        saves.save(1)
        saves.close()
        gluondist.Checkpoints(saves.path, net, trainer).restore()


for meddle in (clip_weights, change_settings, replace_the_update, go_back, load_weights_alone):
    momentum = scheduled(optimizers.SGD, momentum=0.9)
    whole, sharded = (train(momentum, shard, meddle=meddle)[1] for shard in (False, True))
    np.testing.assert_array_equal(sharded, whole, err_msg=meddle)

for kind in (optimizers.Adam, optimizers.LAMB):
    whole, (trainer, sharded) = (train(kind, shard, 400_000) for shard in (False, True))
    np.testing.assert_array_equal(sharded, whole[1])
    states = LocalOptimizer(trainer).states()[0].values()
    held = job.gather(sum(mean.size for mean, _ in states if mean.size > 1))
    if kind is optimizers.Adam and job.kvstore != "mpi":
        assert held == [0, 0] and trainer.placement().endswith("the servers")
    else:
        assert sum(held) == sharded.size and max(held) < 0.6 * sharded.size

with pytest.raises(gluondist.TrainingError, match="no worker has all"):
    trainer.save_states("states")
with pytest.raises(gluondist.TrainingError, match="attribute largest depends"):
    train(LearnsFromAll, True)
print("ok")
