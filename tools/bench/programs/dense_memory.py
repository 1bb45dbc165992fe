"""dense_memory.py plain|whole|sharded: the peak megabytes of 268 MB of weights under Adam."""

import resource
import sys

import gluondist
from mxnet import autograd, gluon, nd

way = sys.argv[1]
job = None if way == "plain" else gluondist.join()
net = gluon.nn.Sequential()
net.add(*(gluon.nn.Dense(2048, "tanh", in_units=2048) for _ in range(16)))
net.initialize()
if job:
    trainer = gluondist.Trainer(net.collect_params(), "adam", shard_optimizer=way == "sharded")
else:
    trainer = gluon.Trainer(net.collect_params(), "adam")
for _ in range(5):
    with autograd.record():
        loss = net(nd.random.normal(shape=(16, 2048))).square().mean()
    loss.backward()
    trainer.step(1)
    loss.wait_to_read()
nd.waitall()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
print("result", max(job.gather(peak)) if job else peak)
