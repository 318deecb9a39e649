"""What stands in for a GPU: Triton's interpreter, and a recorder that replays by calling again."""

import contextlib

import torch
from torch.utils._pytree import tree_map_only

from qcompile.compiler import handing_over, replaying
from qcompile.formats import packing
from qcompile.kernels import registry
from qcompile.kernels.interface import Device
from qcompile.kernels.triton import KERNELS as TRITON_KERNELS
from qcompile.kernels.triton import TritonKernel
from qcompile.passes.graph.sites import LinearSite

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = {kernel.name: kernel for kernel in TRITON_KERNELS}


class CalledAgain:
    """As a CUDA graph, it does no work when recorded, and then always uses the same tensors."""

    def __init__(self, function, device):
        self._function, self.outputs = function, None

    @contextlib.contextmanager
    def turn(self):
        yield self._replay

    def _replay(self):
        results = self._function()
        self.outputs = self.outputs or results
        for output, result in zip(self.outputs, results, strict=True):
            if isinstance(output, torch.Tensor):
                output.copy_(result)


def take_the_route(monkeypatch):
    recorded = []

    class Counted(replaying.CudaGraph if DEVICE == "cuda" else CalledAgain):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.replays = 0
            recorded.append(self)

        def turn(self):
            self.replays += 1
            return super().turn()

    monkeypatch.setitem(replaying.RECORDERS, DEVICE, Counted)
    if DEVICE == "cpu":
        supported, sm90 = TritonKernel.is_supported, {"capability": (9, 0)}
        monkeypatch.setattr(TritonKernel, "device_type", "cpu")
        monkeypatch.setattr(
            TritonKernel,
            "is_supported",
            lambda self, cpu: supported(self, Device("cuda", **sm90, libraries=cpu.libraries)),
        )
        monkeypatch.setitem(handing_over.COMPILERS, "cpu", "inductor")
        monkeypatch.setattr(registry, "_KERNELS", TRITON_KERNELS)
        monkeypatch.setattr("qcompile.serving.decoding.loop.why_not_on", lambda *_: "a GPU")
        # The interpreter runs one program after another.
        monkeypatch.setattr("qcompile.kernels.triton.attention._MOST_SHARES", 1)
    return recorded


def without_code_generation(monkeypatch):
    """For tests of what surrounds Inductor, whose C++ takes long to compile."""
    if DEVICE == "cpu":
        monkeypatch.setitem(handing_over.COMPILERS, "cpu", "aot_eager")


def moved(values):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), values)


def bound_to(kernel, weight):
    """The kernel as it runs this quantized weight, and the weight's bytes."""
    site = LinearSite(weight.in_features, len(weight.codes), format=str(weight.format), stored=True)
    kernel.load()
    return kernel.bind(site), packing.pack(weight).to(DEVICE)
