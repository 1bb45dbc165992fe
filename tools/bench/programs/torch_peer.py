"""A recipe in PyTorch's DistributedDataParallel, for torchrun and `bursts.py`.

    torch_peer.py quick|accurate SETTINGS...      such as "float32" or "autocast, compile"

The same network, batches and optimizer. Tuned as PyTorch's guide for CPUs advises: channels
last, pinned cores, gradients as views of the bucket, a static graph, and no broadcast of
BatchNorm's buffers.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from bench.programs.turns import take_turns
from gluondist.data import load
from gluondist.data.augment import Augmenter, Scaling
from gluondist.data.sharding import ShardSampler
from torch import distributed, nn

BATCH, STEPS_TO_LEARN = 256, 50


def convolution(
    inputs: int, outputs: int, pool: bool = False, padding: int = 1, round_up: bool = False
) -> Any:
    norm = nn.BatchNorm2d(outputs, momentum=0.3)
    norm.weight.requires_grad_(False)
    pooling = [nn.MaxPool2d(2, ceil_mode=round_up)] if pool else []
    layer = nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False)
    return nn.Sequential(layer, *pooling, norm, nn.ReLU(inplace=True))


def start(stride: int) -> list[Any]:
    stem = nn.Conv2d(3, 32, 3, stride, stride - 1, bias=False).requires_grad_(False)
    return [stem, nn.ReLU(inplace=True), convolution(32, 32, pool=True, padding=0)]


class Residual(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return x + self[0](x)


def quicknet() -> Any:
    rest = [convolution(32, 64, pool=True, round_up=True), convolution(64, 64)]
    return nn.Sequential(*start(stride=2), *rest, nn.Flatten(), nn.Linear(1024, 10))


def accuratenet() -> Any:
    layers = start(stride=1)
    for inputs, width in ((32, 96), (96, 128)):
        layers += [convolution(inputs, width, pool=True), Residual(convolution(width, width))]
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(128, 10))


RECIPES = {"quick": (quicknet, 0.13, 0), "accurate": (accuratenet, 0.055, 1)}  # rate, shift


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


def steps_of(recipe: str, settings: str) -> Callable[[int], None]:
    data, scaling, (network, rate, shift) = load("cifar10").train, Scaling(), RECIPES[recipe]
    shard = ShardSampler(len(data), BATCH, distributed.get_rank(), distributed.get_world_size())
    augment = Augmenter(len(data), mirror=True, shift=shift, seed=0)
    net = network().to(memory_format=torch.channels_last)
    if "compile" in settings:
        net.compile()
    net = nn.parallel.DistributedDataParallel(
        net, forward_sync_buffers=False, gradient_as_bucket_view=True, static_graph=True
    )
    trainable = [parameter for parameter in net.parameters() if parameter.requires_grad]
    filters = [(p, torch.zeros_like(p)) for p in trainable if p.ndim == 4]
    rest = torch.optim.SGD([p for p in trainable if p.ndim < 4], 0.3 * rate, 0.85, nesterov=True)
    losses = []

    def step(number: int) -> None:
        indices = np.array(shard.batch(number))
        pictures = torch.from_numpy(scaling(augment(data.take(indices), indices, 0)))
        labels = torch.from_numpy(data.labels[indices]).long()
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in settings):
            scores = net(pictures.contiguous(memory_format=torch.channels_last))
            loss = nn.functional.cross_entropy(scores, labels, label_smoothing=0.15)
        net.zero_grad()
        loss.backward()
        rest.step()
        with torch.no_grad():
            for weight, velocity in filters:
                muon(weight, velocity, rate)
        losses.append(loss.item())
        assert number != STEPS_TO_LEARN or min(losses) < 2, "the peer must really learn"

    return step


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[distributed.get_rank() :: 2])
    take_turns({f"PyTorch, {way}": steps_of(sys.argv[1], way) for way in sys.argv[2:]})
    distributed.destroy_process_group()
