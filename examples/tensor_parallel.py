"""Each process packs and runs its own shard: torchrun --nproc-per-node 2 tensor_parallel.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qcompile

torch.manual_seed(0)
torch.set_grad_enabled(False)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).eval()
x = torch.randn(16, 512)
expected = model(x)

qcompile.compile(parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))
error = (model(x) - expected).norm() / expected.norm()
if dist.get_rank() == 0:
    print(qcompile.explain(model))
    print(f"error against float: {error:.1%}")
dist.destroy_process_group()
