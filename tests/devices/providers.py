"""Each provider's kernels, bound to a weight, on whatever stands in for its device here."""

import pytest
import torch

from qcompile.formats import packing
from qcompile.kernels.registry import all_kernels, describe
from qcompile.passes.graph.sites import LinearSite

KERNELS = {kernel.name: kernel for kernel in all_kernels()}


def device_for(kernel):
    if kernel.device_type == "xla":
        import torch_xla

        return torch_xla.device()
    return "cpu"


def skip_unless_this_cpu_runs(kernel):
    """No emulator stands in for a CPU that oneDNN needs."""
    cpu = describe(torch.device("cpu"), None)
    if kernel.name.startswith("onednn") and (refusal := kernel.is_supported(cpu)):
        pytest.skip(str(refusal))


def multiply(kernel, x, weight, bias):
    skip_unless_this_cpu_runs(kernel)
    site = LinearSite(weight.in_features, len(weight.codes), format=str(weight.format), stored=True)
    kernel.load()
    bound, device = kernel.bind(site), device_for(kernel)
    constant = bound.prepare(packing.pack(weight).to(device))
    return bound(x.to(device), constant, None if bias is None else bias.to(device)).cpu()
