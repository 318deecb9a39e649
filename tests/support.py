"""What tests of every kind need: small models, and measures of a result."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import qcompile
from qcompile.kernels.cpu.native import targets
from qcompile.weights.records import Record

ISAS = list(targets())
"""The instruction sets that this CPU can run."""

FLOAT = {"weight_dtype": "float", "attention_dtype": "float"}
"""Options under which every rewrite happens and nothing is rounded."""

INT8_ERROR = 0.03
"""Rounding both sides of a product to int8 costs about 1%, and a few layers add up."""


def error(result, expected):
    """The relative L2 error."""
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def mlp(width=64, hidden=128):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval()


def tiny(model_class, **settings):
    """A transformers model of two layers with random weights."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 256,
    }
    return model_class(model_class.config_class(**sizes | settings)).eval()


def rewritten(model, kind="linear"):
    """The sites of one kind that have a kernel."""
    return [site for site in qcompile.explain(model).sites if site.kind == kind and site.kernel]


def programs(model):
    """Those of the graph that ran last."""
    return Record.of(model)[-1].plan.lowered.outline.programs


class Apply(nn.Module):
    """A module whose forward is `function(self, *inputs)`, with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="qcompile", dynamic=dynamic, options=options)


def as_written(model, *args, **kwargs):
    with torch.compiler.set_stance("force_eager"):
        return model(*args, **kwargs)


def run_process(*arguments, **environment):
    """Runs Python with these arguments, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def run_python(code, *arguments, **environment):
    return run_process("-c", textwrap.dedent(code), *arguments, **environment)


def run_ranks(script, *arguments):
    """Two processes under torchrun, on loopback."""
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    return run_process(
        *torchrun.split(), *meeting.split(), script, *arguments, GLOO_SOCKET_IFNAME="lo"
    )


@contextlib.contextmanager
def serving(model, x):
    """Two other threads call the model meanwhile. An error in either is raised at the end."""
    done = threading.Event()

    @torch.no_grad()
    def serve():
        while not done.is_set():
            model(x)

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    for server in servers:
        server.result()
