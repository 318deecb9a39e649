"""`qcompile quantize`: writes a quantized model, with its tokenizer."""

import argparse
from typing import Any

from ..checkpoints.companions import copy_companions
from ..checkpoints.loading import load
from ..checkpoints.saving import save
from ..frontend.calibrating import calibrate
from ..frontend.in_place import compile
from ..messages import format_bytes
from . import samples

_CALIBRATION_BATCHES = 32


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    options, source = dict(arguments.option), arguments.model
    if arguments.text is None and arguments.format == "qcompile":
        model = load(source, **options)
    else:
        model = compile(load(source, weight_dtype="float"), **options)
    if arguments.text is not None:
        length = min(getattr(model.config, "max_position_embeddings", 512), 512)
        batches = samples.sample_tokens(model, _CALIBRATION_BATCHES, length, arguments.text)
        calibrate(model, batches.split(1), **options)
    save(model, arguments.out, arguments.format)
    out = arguments.out.expanduser()
    copy_companions(model, out, replace=True)
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    return {"folder": str(out), "bytes": size}, f"wrote {format_bytes(size)} to {out}"
