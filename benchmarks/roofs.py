"""Measures this machine's int8 peak and read bandwidth. Needs a C compiler and x86-64."""

import ctypes
import functools
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import torch

from qcompile.kernels import roofline
from qcompile.kernels.cpu.memory import allocate
from qcompile.weights.layers import float_matrix


@functools.cache
def _probe():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "roofs.so")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", built],
            check=True,
        )
        library = ctypes.CDLL(str(built))
    library.int8_rate.restype = library.read_rate.restype = ctypes.c_double
    library.read_rate.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return library, allocate(512 << 20).fill_(1)


def measure():
    """The best of three tries. Both roofs move with the machine's load, so call this each round."""
    library, data = _probe()
    int8 = max(library.int8_rate() for _ in range(3))
    bandwidth = max(library.read_rate(data.data_ptr(), data.nbytes) for _ in range(3))
    return roofline.Roofs(int8 / 2, int8, bandwidth)


class _CountingExperts(torch.overrides.TorchFunctionMode):
    def __init__(self, work):
        self.work = work

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") == "_grouped_mm":
            tokens = torch.nn.functional.pad(kwargs["offs"], (1, 0)).diff().tolist()
            self.work.update((count, *args[1].shape[1:]) for count in tokens if count)
        return function(*args, **kwargs or {})


def work_of(model, call):
    """How often a call runs a layer or an expert of each count of tokens, inputs and outputs."""
    work = Counter()

    def count(layer, inputs, _):
        work[(inputs[0].shape[:-1].numel(), *float_matrix(layer).T.shape)] += 1

    def count_patches(layer, _, result):
        work[result[:, 0].numel(), layer.weight[0].numel(), layer.out_channels] += 1

    layers = [layer for layer in model.modules() if float_matrix(layer) is not None]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    convolutions = [x for x in model.modules() if isinstance(x, torch.nn.Conv1d | torch.nn.Conv2d)]
    hooks += [layer.register_forward_hook(count_patches) for layer in convolutions]
    with _CountingExperts(work):
        call()
    for hook in hooks:
        hook.remove()
    return work


def least_seconds(work, weight_bytes):
    """The linear layers and convolutions alone, at the roofs as they are now."""
    now = measure()
    return sum(count * roofline.seconds(now, *sizes, weight_bytes) for sizes, count in work.items())
