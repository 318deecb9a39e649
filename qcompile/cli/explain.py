"""`qcompile explain`: the report for a model after one call."""

import argparse
from typing import Any

import torch

from ..frontend.auditing import audit
from ..reports.explaining import explain
from . import samples


@torch.no_grad()
def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    _, fast, inputs = samples.trial(arguments)
    fast(**inputs)
    report = audit(fast, **inputs) if arguments.audit else explain(fast)
    return report.to_dict(), str(report)
