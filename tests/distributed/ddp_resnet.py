"""For torchrun: ResNet-18 under DDP. Rank 0 also runs each whole batch alone, and reports the distance."""

import json
import os

import torch
from torch import distributed, nn

from binpool import layers
from binpool.tools import sim
from binpool.tools.models import resnet18

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.backends.cudnn.conv.fp32_precision = "ieee"
distributed.init_process_group("gloo")
layers.configure(tuning_seconds=2)
torch.manual_seed(0)
model = layers.convert(resnet18(10), sync=True).to("cuda", memory_format=torch.channels_last)
wrapped, optimiser = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.01)
images, labels = torch.randn(8, 3, 48, 48), torch.randint(10, (8,))
images[4:] += 1  # so that a rank's own statistics would be far off
alone = resnet18(10).double() if rank == 0 else None


def distance(actual, expected):
    pairs = [(a.detach().cpu().double(), e.detach().double()) for a, e in zip(actual, expected, strict=True)]
    return max(((a - e).norm() / e.norm()).nan_to_num(9.0).item() for a, e in pairs)


steps = []
for _ in range(2):
    if alone is not None:
        alone.load_state_dict(model.state_dict())  # two correct runs drift apart, so each step starts level
    optimiser.zero_grad()
    output = wrapped(images.chunk(2)[rank].to("cuda", memory_format=torch.channels_last))
    nn.functional.cross_entropy(output, labels.chunk(2)[rank].cuda()).backward()
    if alone is not None:
        alone.zero_grad()
        expected = alone(images.double())
        loss = nn.functional.cross_entropy(expected, labels)
        loss.backward()
        gradients = ([parameter.grad for parameter in each.parameters()] for each in (model, alone))
        found = {"output": distance([output], [expected[:4]]), "gradients": distance(*gradients)}
        steps.append(found | {"buffers": distance(model.buffers(), alone.buffers()), "loss": loss.item()})
    optimiser.step()

assert not sim.active() or sim.memory(1 - rank).peak == 0 < sim.memory(rank).peak
if rank == 0:
    print(json.dumps(steps))
distributed.destroy_process_group()
