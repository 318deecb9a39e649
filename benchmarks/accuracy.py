"""Each model's error against float32, beside that of Q8_0 simulated on the same input.

Exits with 1 if a model's ratio is over 1.5, their geometric mean over 1.1, or coverage under 0.95.
"""

import argparse
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import qcompile
from qcompile.cli import samples
from qcompile.messages import table

MODELS = [
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google/vit-base-patch16-224",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
]


def round_q8_0(x):
    """Groups of 32 along the last dimension, each with its own scale."""
    groups = F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    step = (groups.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    return ((groups / step).round() * step).flatten(-2)[..., : x.shape[-1]]


class SimulatedQ8(TorchFunctionMode):
    """Rounds both sides of every linear layer, as llama.cpp does. Attention stays in float."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            args = (round_q8_0(args[0]), round_q8_0(args[1]), *args[2:])
        elif function is torch.addmm:
            args = (args[0], round_q8_0(args[1]), round_q8_0(args[2].T).T)
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def compare(name, text, options):
    model = samples.load_model(name)
    batch, length = (2, 512) if model.can_generate() else (8, 128)
    length = min(length, getattr(model.config, "max_target_positions", length))
    inputs = samples.sample_inputs(model, batch, length, text)
    expected = model(**inputs)[0]
    with SimulatedQ8():
        metric, theirs = samples.error_of(model, model(**inputs)[0], expected)
    torch.compiler.reset()
    fast = torch.compile(model, backend="qcompile", options=options)
    _, ours = samples.error_of(model, fast(**inputs)[0], expected)
    return metric, theirs, ours, qcompile.explain(fast).coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to take the tokens from")
    parser.add_argument("-o", "--option", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    options = dict(option.split("=", 1) for option in arguments.option)

    rows, ratios, coverages = [["model", "metric", "Q8_0", "qcompile", "ratio", "coverage"]], [], []
    for name in arguments.models:
        metric, theirs, ours, coverage = compare(name, arguments.text, options)
        ratios.append(ours / theirs)
        coverages.append(coverage)
        rows.append(
            [name, metric, f"{theirs:.5f}", f"{ours:.5f}", f"{ratios[-1]:.2f}", f"{coverage:.3f}"]
        )
    mean = statistics.geometric_mean(ratios)
    print(*table(rows), f"geometric mean of the ratios: {mean:.2f}", sep="\n")
    return int(max(ratios) > 1.5 or mean > 1.1 or min(coverages) < 0.95)


if __name__ == "__main__":
    raise SystemExit(main())
