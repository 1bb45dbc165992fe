"""timm_peer.py FOLDER: the `finetune` recipe in timm, for torchrun. Prints the accuracy.

The same weights, batches, rates and views, with channels last, pinned cores and a fused Adam. On a
CPU with bfloat16 it trains and validates under `autocast`.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from gluondist.data import load
from gluondist.data.augment import Augmenter, Scaling
from gluondist.data.sharding import ShardSampler, ValidationSampler
from torch import distributed, nn

RATE, EPOCHS, BATCH, SIZE, SHIFT = 0.001, 8, 64, 128, 13
SCALING = Scaling(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def scores_of(net: nn.Module, pictures: Any) -> Any:
    x = torch.from_numpy(SCALING(pictures)).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16):
        return net(x).float()


distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank::size])
data = load(sys.argv[1], SIZE)
net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(data.classes))
net = net.to(memory_format=torch.channels_last)
groups = []
for name, weight in net.named_parameters():
    factor = weight.std().item() / 0.25 if weight.ndim > 1 else 1
    if name.startswith("fc."):
        factor = 4
        nn.init.zeros_(weight)
    groups.append({"params": [weight], "lr": RATE * factor})
optimizer = torch.optim.Adam(groups, fused=True)
shard = ShardSampler(len(data.train), BATCH, rank, size)
steps, augment = EPOCHS * len(shard), Augmenter(len(data.train), True, SHIFT, seed=0)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: np.interp(step / steps, [0, 0.2, 1], [0.02, 1, 0])
)

replicated = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
for step in range(steps):
    indices = np.array(shard.batch(step))
    scores = scores_of(replicated, augment(data.train.take(indices), indices, step // len(shard)))
    labels = torch.from_numpy(data.train.labels[indices]).long()
    optimizer.zero_grad()
    nn.functional.cross_entropy(scores, labels, label_smoothing=0.1).backward()
    optimizer.step()
    schedule.step()

correct = torch.zeros(1)
with torch.no_grad():
    for indices in map(np.array, ValidationSampler(len(data.validation), 125, rank, size)):
        pictures = data.validation.take(indices)
        scores = scores_of(net.eval(), pictures) + scores_of(net, pictures[..., ::-1])
        correct += np.sum(scores.argmax(1).numpy() == data.validation.labels[indices])
distributed.all_reduce(correct)
if rank == 0:
    print("result", correct.item() / len(data.validation))
distributed.destroy_process_group()
