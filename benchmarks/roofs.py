"""Measures this machine's int8 peak and read bandwidth. Needs a C compiler and x86-64."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from qcompile.kernels.cpu.memory import allocate
from qcompile.roofline import Roofs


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
    return Roofs(int8 / 2, int8, bandwidth)
