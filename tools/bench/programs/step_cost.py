"""Times a synchronous step that computes next to nothing, for models of the given sizes."""

import json
import statistics
import sys
import time

import gluondist
from mxnet import autograd, gluon, init


def seconds_a_step(job: gluondist.Job, size: int) -> float:
    weight = gluon.Parameter("weight", shape=(size,))
    weight.initialize(init.Zero())
    trainer, times = gluondist.Trainer([weight], "sgd", job=job), []
    with autograd.record():
        loss = weight.data()[:1]
    loss.backward()
    for _ in range(min(100, max(6, 10_000_000 // size))):
        started = time.perf_counter()
        trainer.allreduce_grads()
        weight.grad()[:] = 0
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    joined = gluondist.join()
    print("result", json.dumps([seconds_a_step(joined, int(size)) for size in sys.argv[1:]]))
