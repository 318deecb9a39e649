"""Each model's error against float32, beside that of Q8_0 simulated on the same input.

A ratio of KL divergences is given as its square root, which is on the scale of an L2 ratio.
Exits with 1 if a model's ratio is over 1.15, their geometric mean over 1, or coverage under 0.95.
"""

import argparse
import math
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode

import qcompile
from qcompile.cli import samples
from qcompile.messages import table

MODELS = [
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
]
SAMPLE_RATE = 16000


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


def babble(seconds):
    """A buzz of drifting pitch through three moving formants, four syllables to the second."""
    time = torch.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    draws = torch.rand(1, 4, 4 * seconds, generator=torch.Generator().manual_seed(0))
    pitch, *formants = F.interpolate(draws, len(time), mode="linear")[0]
    pitch, harmonics = 100 + 60 * pitch, torch.arange(1, 31)[:, None]
    gains = sum(
        1 / (1 + ((harmonics * pitch - low - width * formant) / 90) ** 2)
        for formant, low, width in zip(formants, (300, 900, 2300), (500, 1300, 700), strict=True)
    )
    phase = 2 * math.pi * pitch.cumsum(0) / SAMPLE_RATE
    wave = (gains * (harmonics * phase).sin()).sum(0) * (4 * math.pi * time).sin().abs()
    return 0.1 * wave / wave.std()


def inputs_for(model, text):
    """512 tokens, 8 images of 224 pixels, or 20 seconds of sound."""
    if model.main_input_name == "input_ids":
        return samples.sample_inputs(model, *((2, 256) if model.can_generate() else (4, 128)), text)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": samples.sample_inputs(model, 8, 0)["pixel_values"][..., :224, :224]}
    extract = transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path)
    clips = babble(20).view(1 if model.can_generate() else 4, -1).numpy()
    sound = extract(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    return (samples.sample_inputs(model, 1, 256, text) if model.can_generate() else {}) | dict(
        sound
    )


def linear_coverage(model):
    """Q8_0 leaves convolutions in float, so they count for neither side."""
    sites = [
        site
        for site in qcompile.explain(model).sites
        if site.kind == "linear" and len(site.shape) == 2
    ]
    return sum(s.bytes_before for s in sites if s.kernel) / sum(s.bytes_before for s in sites)


@torch.no_grad()
def compare(name, text, options):
    model = samples.load_model(name)
    inputs = inputs_for(model, text)
    expected = model(**inputs)[0]
    with SimulatedQ8():
        metric, theirs = samples.error_of(model, model(**inputs)[0], expected)
    torch.compiler.reset()
    fast = torch.compile(model, backend="qcompile", options=options)
    _, ours = samples.error_of(model, fast(**inputs)[0], expected)
    return metric, theirs, ours, linear_coverage(fast)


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
        ratios.append((ours / theirs) ** (0.5 if metric == "KL" else 1))
        coverages.append(coverage)
        rows.append(
            [name, metric, f"{theirs:.5f}", f"{ours:.5f}", f"{ratios[-1]:.2f}", f"{coverage:.3f}"]
        )
    mean = statistics.geometric_mean(ratios)
    print(*table(rows), f"geometric mean of the ratios: {mean:.2f}", sep="\n")
    return int(max(ratios) > 1.15 or mean > 1 or min(coverages) < 0.95)


if __name__ == "__main__":
    raise SystemExit(main())
