"""Runs under torchrun, on two processes. Each check raises if it fails."""

import copy
import sys

import torch
import torch.distributed as dist
import transformers
from support import compiled, error, mlp, rewritten, tiny
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import qcompile


def packed_bytes(model):
    return sum(site.bytes_after for site in rewritten(model))


def assert_like_one_process(run, fast, model):
    """`fast` is a sharded and compiled copy of `model`."""
    expected, alone = run(model), compiled(model)
    assert 0 < error(run(fast), expected) <= 1.2 * error(run(alone), expected)
    assert qcompile.explain(fast).coverage == 1
    assert 0.45 < packed_bytes(fast) / packed_bytes(alone) < 0.6


@torch.no_grad()
def parallelize_module(mesh, folder):
    for speed_up in (compiled, qcompile.compile):
        model, x = mlp(256, 640), torch.randn(3, 20, 256)
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fast = speed_up(parallel.parallelize_module(copy.deepcopy(model), mesh, plan))
        assert_like_one_process(lambda m, x=x: m(x), fast, model)
        for weight in (*model.parameters(), *fast.parameters()):
            weight.mul_(-2)
        assert_like_one_process(lambda m, x=x: m(x[:2, :7]), fast, model)


@torch.no_grad()
def tp_plan(mesh, folder):
    model = tiny(transformers.LlamaForCausalLM, hidden_size=256, intermediate_size=512)
    model.save_pretrained(folder)
    dist.barrier()
    sharded = transformers.LlamaForCausalLM.from_pretrained(
        folder, distributed_config=transformers.DistributedConfig(tp_plan="auto")
    )
    ids = torch.randint(256, (2, 20))
    assert_like_one_process(lambda m: m(ids).logits, qcompile.compile(sharded), model)
    assert sharded.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 23)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(256, 1024)

    def forward(self, x):
        return self.body(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def assert_follows_training(wrap, speed_up):
    model = Stack()
    reference, x = copy.deepcopy(model), torch.randn(9, 256)
    fast = speed_up(wrap(model))
    optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (fast, reference)]
    for _ in range(3):
        for trained, optimizer in zip((fast, reference), optimizers, strict=True):
            optimizer.zero_grad()
            (trained.train()(x) - 1).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            found = error(fast.eval()(x), reference(x))
        assert 1e-5 < found < 0.03, f"{found} with {qcompile.explain(fast)}"
        assert qcompile.explain(fast).coverage == 1, qcompile.explain(fast)


def ddp(mesh, folder):
    for speed_up in (compiled, qcompile.compile):
        torch.compiler.reset()
        assert_follows_training(
            lambda m: nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1), speed_up
        )


def fsdp(mesh, folder):
    def wrap(model):
        for block in model.blocks:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for speed_up in (compiled, qcompile.compile):
        torch.compiler.reset()
        assert_follows_training(wrap, speed_up)


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](init_device_mesh("cpu", (2,)), sys.argv[2])
    dist.barrier()
    dist.destroy_process_group()
    print("passed")
