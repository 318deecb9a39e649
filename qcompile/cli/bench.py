"""`qcompile bench`: a model's speed and error beside eager float32."""

import argparse
import time
from typing import Any

import torch

from ..reports.explaining import explain
from ..reports.profile import format_profile, profile
from . import samples
from .timing import alternate


@torch.no_grad()
def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    model, fast, inputs = samples.trial(arguments)
    expected = model(**inputs)[0]

    start = time.perf_counter()
    result = fast(**inputs)[0]
    cold = time.perf_counter() - start
    metric, error = samples.error_of(model, result, expected)
    times = alternate({"eager": lambda: model(**inputs), "qcompile": lambda: fast(**inputs)})
    speedup, report = times["eager"] / times["qcompile"], explain(fast)

    data = {
        "model": arguments.model,
        "eager_ms": 1e3 * times["eager"],
        "qcompile_ms": 1e3 * times["qcompile"],
        "speedup": speedup,
        "first_call_s": cold,
        "error": error,
        "error_metric": metric,
        "report": report.to_dict(),
    }
    shape = " x ".join(map(str, inputs[model.main_input_name].shape))
    lines = [
        f"{arguments.model}, input {shape}, {torch.get_num_threads()} threads",
        f"eager float32  {data['eager_ms']:8.2f} ms",
        f"qcompile       {data['qcompile_ms']:8.2f} ms  (first call {cold:.1f} s)",
        f"speed-up       {speedup:8.2f} x",
        f"error          {error:8.4f}     ({metric} against float32)",
        "",
        str(report),
    ]
    if arguments.profile:
        rows = profile(lambda: fast(**inputs))
        data["profile"] = [row._asdict() for row in rows]
        lines += ["", *format_profile(rows)]
    return data, "\n".join(lines)
