"""Runs the named checks, one after another, in a single job. Each prints "NAME ok"."""

import sys
import time
from contextlib import nullcontext

import gluondist
import mxnet as mx
import numpy as np
import pytest
from gluondist import TrainingError
from gluondist.train import job as job_module
from mxnet import autograd, gluon, nd

job = gluondist.join(sys.argv[1], "cpu:0,1")


def make_net(*layers, devices=job.devices):
    net = gluon.nn.Sequential()
    net.add(*layers or [gluon.nn.Dense(1, in_units=2, use_bias=False)])
    net.initialize(mx.init.One(), ctx=devices)
    return net


def backward(net, value, devices=job.devices):
    """With the default net, each device's gradient is `value` in every weight."""
    with autograd.record():
        losses = [net(nd.full((1, 2), value, device)) for device in devices]
    autograd.backward(losses)


def weight(net):
    return net[0].weight.list_data()[0].asnumpy()[0, 0]


def collectives():
    ranks = range(job.size)
    assert job.sum(job.rank + 0.1) == pytest.approx(sum(ranks) + 0.1 * job.size, abs=1e-12)
    assert job.mean(nd.full((2, 3), job.rank)).tolist() == [[np.mean(ranks)] * 3] * 2
    assert job.sum(2**40 + 1) == job.size * (2**40 + 1)
    assert job.gather({"é": "x" * job.rank}) == [{"é": "x" * rank} for rank in ranks]
    noise = np.random.RandomState(job.rank).bytes(1001)
    job_module.LARGEST_MESSAGE = 100
    assert job.broadcast(noise, root=1) == np.random.RandomState(1).bytes(1001)
    job_module.LARGEST_MESSAGE = 1 << 22
    assert sum(job.gather(job.is_leader)) == 1


def beside_a_plain_trainer():
    """Its optimizer runs on the servers, where it would be applied to a key of sums too."""
    net = make_net()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5}, kvstore=job.store)
    for _ in range(2):
        backward(net, 1)
        trainer.step(2 * job.size)
        collectives()
    assert weight(net) == pytest.approx(0, abs=1e-6)


def keys_past_the_overflow():
    while job.new_key() < 215_325:
        pass
    for _ in range(5):
        assert job.sum(1) == job.size


def first_pull_is_never_the_sum():
    for _ in range(200):
        value = nd.full(3, 7)
        job.store.pushpull(job.new_key(value), nd.ones(3))
        assert value.asnumpy().tolist() == [7] * 3


def async_schedule():
    """With a constant gradient, the distance covered is the sum of the rates."""
    net = make_net()
    net[0].weight.lr_mult = 2
    schedule = mx.lr_scheduler.MultiFactorScheduler([4], 0.1)
    trainer = gluondist.Trainer(
        net.collect_params(), "sgd", {"learning_rate": 0.1, "lr_scheduler": schedule}
    )
    for _ in range(8):
        time.sleep(0.02 * job.rank)
        backward(net, 1)
        trainer.step(2 * job.size)
    trainer.synchronize()
    assert weight(net) == pytest.approx(1 - 2 * (4 * 0.1 + 4 * 0.01), abs=1e-6)


def async_does_not_wait():
    net = make_net()
    trainer = gluondist.Trainer(net.collect_params(), "sgd")
    for step in range(1 + 4 * job.rank):  # in a synchronous job, this would hang
        trainer.set_learning_rate(step)
        backward(net, 0.5)
        trainer.step(1)
    trainer.synchronize()
    assert weight(net) == pytest.approx(1 - sum(sum(range(1 + 4 * r)) for r in range(job.size)))


def async_refuses_what_would_be_lost():
    net = make_net()
    trainer = gluondist.Trainer(net.collect_params(), "sgd")
    backward(net, 1)
    trainer.step(1)
    net[0].weight.set_data(nd.full((1, 2), 99))
    with pytest.raises(TrainingError, match="the servers own the weights"):
        trainer.synchronize()
    net[0].weight.lr_mult = 0
    with pytest.raises(TrainingError, match="fixed at the first step"):
        trainer.step(1)
    gluondist.Trainer(make_net().collect_params(), "sgd")
    with pytest.raises(TrainingError, match="run one optimizer"):
        trainer.step(1)


def async_keeps_a_nan_from_the_servers():
    net = make_net()
    trainer = gluondist.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25})
    backward(net, np.nan if job.rank == 1 else 1)
    with pytest.raises(TrainingError, match="NaN") if job.rank == 1 else nullcontext():
        trainer.step(2)
    job.barrier()
    if job.rank == 0:
        backward(net, 0)
        trainer.step(2)
        assert weight(net) == 1 - 0.25 * (job.size - 1)
    job.barrier()


def the_leader_may_settle_shapes_alone():
    net = make_net(gluon.nn.Dense(1))
    if job.is_leader:
        net(nd.ones((1, 2)))
        net[0].weight.set_data(nd.full((1, 2), 5))
    gluondist.Trainer(net.collect_params(), "sgd")
    assert weight(net) == 5


def a_lone_peek_at_the_data_is_caught():
    trainer = gluondist.Trainer(make_net().collect_params(), "sgd")
    shard = gluondist.ShardSampler(100, 10, job.rank, job.size)
    trainer.synchronize()
    if job.is_leader:
        next(iter(shard))
    with pytest.raises(TrainingError, match="different shuffles"):
        trainer.synchronize()
    shard.seek(0)


def batchnorm_is_combined():
    net = make_net(gluon.nn.BatchNorm(momentum=0, in_channels=2, running_mean_initializer="zeros"))
    trainer = gluondist.Trainer(net.collect_params(), "sgd")
    with autograd.record():
        losses = [net(nd.full((2, 2), 10 * job.rank + i, d)) for i, d in enumerate(job.devices)]
    autograd.backward(losses)
    trainer.step(1)
    trainer.synchronize()
    for copy in net[0].running_mean.list_data():
        assert copy.asnumpy().tolist() == [5 * (job.size - 1) + 0.5] * 2


def drift_stops_the_job():
    net = make_net()
    trainer = gluondist.Trainer(net.collect_params(), "sgd")
    backward(net, 1)
    trainer.step(1 + job.rank)
    with pytest.raises(TrainingError, match="drifted apart: those on rank 1"):
        trainer.synchronize()


def nan_stops_every_rank():
    for compression in ("none", "fp16", "2bit"):
        net = make_net()
        trainer = gluondist.Trainer(net.collect_params(), "sgd", compression=compression)
        backward(net, np.nan if job.rank == 1 else 1)
        with pytest.raises(TrainingError, match="NaN"):
            trainer.step(1)
        assert weight(net) == 1


def compression_loses_nothing_for_good():
    gradient = np.random.RandomState(job.rank).normal(size=(1, 500)) ** 3
    exact = 100 * job.sum(gradient)
    for compression, tolerance in (("fp16", 0.001), ("2bit", 0.15)):
        net = make_net(gluon.nn.Dense(1, in_units=500, use_bias=False), devices=mx.cpu())
        trainer = gluondist.Trainer(
            net.collect_params(), "sgd", {"learning_rate": 1}, compression=compression
        )
        for _ in range(100):
            with autograd.record():
                loss = net(nd.array(gradient))
            loss.backward()
            trainer.step(1)
        trainer.synchronize()
        error = 1 - net[0].weight.data().asnumpy() - exact
        assert 0 < np.linalg.norm(error) / np.linalg.norm(exact) < tolerance


def a_layer_that_some_workers_skip():
    net = make_net(*(gluon.nn.Dense(1, in_units=2, use_bias=False) for _ in range(3)))
    trainer = gluondist.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "wd": 1e-9})
    for _ in range(2):
        backward(net[min(job.rank, 1)], 1)
        trainer.step(2, ignore_stale_grad=True)
    trainer.synchronize()
    assert [weight(net[:1]), weight(net[2:])] == pytest.approx([0.8, 1])


for name in sys.argv[2:]:
    globals()[name]()
    print(name, "ok")
