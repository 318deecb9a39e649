"""`qcompile explain`: the report for a model after one call."""

import argparse
from typing import Any

import torch

from ..auditing import audit
from ..config import Config
from ..explaining import explain
from . import samples


@torch.no_grad()
def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    options = dict(arguments.option)
    Config(**options)
    model = samples.load_model(arguments.model)
    inputs = samples.sample_inputs(model, arguments.batch, arguments.length, arguments.text)
    fast = torch.compile(model, backend="qcompile", options=options)
    fast(**inputs)
    report = audit(fast, **inputs) if arguments.audit else explain(fast)
    return report.to_dict(), str(report)
