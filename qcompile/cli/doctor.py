"""`qcompile doctor`: versions, CPU features, and which kernels can run here."""

import argparse
import os
import platform
from typing import Any

import torch

from ..config import VARIABLES, Config
from ..kernels.libraries import LIBRARIES, version_of
from ..kernels.registry import all_kernels, describe
from ..messages import table


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    isa_cap = Config().isa
    cpu = describe(torch.device("cpu"), isa_cap)
    versions = {"python": platform.python_version()}
    versions |= {
        name: version_of(name) or "not installed"
        for name in ("qcompile", "transformers", *LIBRARIES)
    }
    refusals = {
        kernel.name: kernel.is_supported(describe(torch.device(kernel.device_type), isa_cap))
        for kernel in all_kernels()
    }
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    data = {
        "versions": versions,
        "cpu": {
            "machine": platform.machine(),
            "instruction_sets": cpu.instruction_sets,
            "threads": torch.get_num_threads(),
        },
        "variables": variables,
        "kernels": [
            {"name": name, "available": why is None, "reason": why}
            for name, why in refusals.items()
        ],
    }
    rows = [[name, "no" if why else "yes", why or ""] for name, why in refusals.items()]
    lines = [
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        f"CPU: {platform.machine()}, {torch.get_num_threads()} threads",
        f"instruction sets: {', '.join(cpu.instruction_sets)}",
        *(f"{name}={value}" for name, value in variables.items()),
        "",
        *table([["kernel", "available", "reason"], *rows]),
    ]
    return data, "\n".join(lines)
