"""`qcompile doctor`: versions, CPU features, and which kernels can run here."""

import argparse
import importlib.metadata
import os
import platform
from typing import Any

import torch

from ..config import VARIABLES, Config
from ..kernels.registry import all_kernels, describe
from ..report import table


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    isa_cap = Config().isa
    cpu = describe(torch.device("cpu"), isa_cap)
    versions = {"python": platform.python_version()}
    versions |= {
        name: _version(name) or "not installed" for name in ("qcompile", "torch", "transformers")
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
