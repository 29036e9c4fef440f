"""Two ranks train with DDP and with FSDP over gloo, and must match one process on the CPU."""

import copy

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.cuda.set_device(rank)
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(2, 5, 4)
replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model).cuda())
sharded = fully_shard(copy.deepcopy(model).cuda(), mesh=distributed.init_device_mesh("cuda", (2,)))
for net, batch in ((model, x), (replicated, x[rank].cuda()), (sharded, x[rank].cuda())):
    net(batch).square().mean().backward()
for whole, copied, shard in zip(
    model.parameters(), replicated.parameters(), sharded.parameters(), strict=True
):
    torch.testing.assert_close(copied.grad.cpu(), whole.grad)
    torch.testing.assert_close(shard.grad.to_local().cpu(), whole.grad.chunk(2)[rank])
print(f"rank {rank} matches")
distributed.destroy_process_group()
