"""The `quick` recipe in PyTorch's DistributedDataParallel, for torchrun. Prints pictures a second.

The same network, batches and optimizer. Tuned as PyTorch's guide for CPUs advises: channels
last, pinned cores, gradients as views of the bucket, a static graph, and no broadcast of
BatchNorm's buffers.
"""

import os
import sys
import time
from typing import Any

import numpy as np
import torch
from gluondist.data import load
from gluondist.data.augment import Augmenter, Scaling
from gluondist.data.sharding import ShardSampler
from torch import distributed, nn


def quicknet() -> Any:
    stem = nn.Conv2d(3, 32, 3, 2, 1, bias=False).requires_grad_(False)
    layers = [stem, nn.ReLU(inplace=True)]
    for inputs, outputs, padding, pools in ((32, 32, 0, 1), (32, 64, 1, 1), (64, 64, 1, 0)):
        norm = nn.BatchNorm2d(outputs, momentum=0.3)
        norm.weight.requires_grad_(False)
        layers += [nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False)]
        layers += [nn.MaxPool2d(2, ceil_mode=True)] * pools
        layers += [norm, nn.ReLU(inplace=True)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    return net.to(memory_format=torch.channels_last)


def muon(weight: Any, velocity: Any, rate: float) -> None:
    velocity.mul_(0.6).add_(weight.grad)
    update = weight.grad.add(velocity, alpha=0.6).reshape(len(weight), -1)
    update /= update.norm()
    for _ in range(3):
        gram = update @ update.T
        update = torch.addmm(
            update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445
        )
    weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.view(weight.shape), alpha=rate)


def main(batch_size: int) -> None:
    distributed.init_process_group("gloo")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[distributed.get_rank() :: 2])
    data, scaling = load("cifar10").train, Scaling()
    shard = ShardSampler(
        len(data), batch_size, distributed.get_rank(), distributed.get_world_size()
    )
    augment = Augmenter(len(data), mirror=True, shift=0, seed=0)
    net = nn.parallel.DistributedDataParallel(
        quicknet(), forward_sync_buffers=False, gradient_as_bucket_view=True, static_graph=True
    )
    trainable = [parameter for parameter in net.parameters() if parameter.requires_grad]
    filters = [(p, torch.zeros_like(p)) for p in trainable if p.ndim == 4]
    rest = torch.optim.SGD([p for p in trainable if p.ndim < 4], 0.1, 0.85, nesterov=True)
    started = time.perf_counter()
    for step, indices in enumerate(map(np.array, shard)):
        pictures = torch.from_numpy(scaling(augment(data.take(indices), indices, 0)))
        scores = net(pictures.contiguous(memory_format=torch.channels_last))
        labels = torch.from_numpy(data.labels[indices]).long()
        loss = nn.functional.cross_entropy(scores, labels, label_smoothing=0.15)
        net.zero_grad()
        loss.backward()
        rate = 0.13 * min(1, (1 - step / len(shard)) / 0.7)
        rest.param_groups[0]["lr"] = 0.3 * rate
        rest.step()
        with torch.no_grad():
            for weight, velocity in filters:
                muon(weight, velocity, rate)
    assert loss.item() < 1.8, "the peer must really learn"
    if distributed.get_rank() == 0:  # torchrun does not keep two ranks' lines apart
        print("result", len(shard) * batch_size / (time.perf_counter() - started))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
