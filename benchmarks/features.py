"""The cost or gain of each feature, against qcompile without it, in alternating rounds."""

import argparse
import copy
import itertools
import math
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import engines
import roofs
import torch
import transformers
from speed import BERT, SMOL

import qcompile
from qcompile.cli import samples
from qcompile.cli.timing import alternate, seconds_of
from qcompile.weights.store import model_tensors


def compare(calls, scale=None):
    """Prints each call's time, and its speed relative to the first."""
    for call in [*calls.values()] * 2:
        call()
    times = alternate(calls)
    for name, seconds in times.items():
        speed = (scale or {}).get(name, 1) * next(iter(times.values())) / seconds
        print(f"  {name}: {1e3 * seconds:.2f} ms, {speed:.2f}x")


def batch(text):
    """Tokens per second of generate(), SmolLM2-135M."""
    model = samples.load_model(SMOL("135M"))
    ids, run = samples.sample_tokens(model, 8, 32, text), engines.qcompile(model, None, None)
    compare({"batch 1": lambda: run(ids[:1].clone()), "batch 8": lambda: run(ids)}, {"batch 8": 8})


def interfaces(text):
    """generate() on SmolLM2-135M, compiled in each way."""
    model = samples.load_model(SMOL("135M"))
    ids, named = samples.sample_tokens(model, 1, 32, text), copy.deepcopy(model)
    named.compile(backend="qcompile")
    runs = {
        "qcompile.compile": engines.qcompile(model, None, None),
        "qcompile.load": engines.caller(qcompile.load(SMOL("135M"))),
        "model.compile": engines.caller(named),
        "model.compile, static cache": engines.caller(named, cache_implementation="static"),
    }
    compare({name: lambda run=run: run(ids) for name, run in runs.items()})


def context(text):
    """One step at a context of 4,096, SmolLM2-135M in bfloat16."""
    model = qcompile.compile(samples.load_model(SMOL("135M")).bfloat16())
    ids, calls = samples.sample_tokens(model, 1, 4096, text), {}
    for dtype in ("auto", "int8", "fp8"):
        cache = qcompile.KVCache(model.config, dtype)
        model(ids, cache=cache, logits_to_keep=1)

        def step(cache=cache):
            model(ids[:, :1].clone(), cache=cache)
            cache.crop(-1)

        calls[f"{dtype} cache of {cache.nbytes / 1e6:.1f} MB"] = step
    compare(calls)


def _step_and_bytes(config):
    """One decoding step of a model with random weights, and the int8 weights that it reads."""
    model = qcompile.compile(transformers.AutoModelForCausalLM.from_config(config).eval())
    ids, cache = torch.randint(config.vocab_size, (1, 64)), qcompile.KVCache(config)
    model(ids, cache=cache, logits_to_keep=1)
    # Each token goes to other experts, as in a real text.
    tokens = itertools.cycle(ids.T[:, None].clone())

    def step():
        model(next(tokens), cache=cache)
        cache.crop(-1)

    shapes = [site.shape for site in qcompile.explain(model).sites if site.kernel and site.shape]
    chosen = getattr(config, "num_experts_per_tok", 1)
    return step, sum(math.prod(shape[-2:]) * (chosen if shape[2:] else 1) for shape in shapes)


def families(_):
    """The share of the read bandwidth that one decoding step reaches."""
    sizes = {"hidden_size": 1024, "num_hidden_layers": 12, "vocab_size": 32000, "head_dim": 64}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 3072}
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
    models = {
        "Llama": _step_and_bytes(transformers.LlamaConfig(**sizes)),
        "Gemma 3": _step_and_bytes(transformers.Gemma3TextConfig(**sizes)),
        "Qwen3-MoE": _step_and_bytes(transformers.Qwen3MoeConfig(**sizes, **experts)),
    }
    for step, _ in [*models.values()] * 3:
        step()
    times, bandwidth = (
        alternate({name: step for name, (step, _) in models.items()}),
        roofs.measure().bandwidth,
    )
    for name, (_, size) in models.items():
        print(f"  {name}: {1e3 * times[name]:.2f} ms, {size / times[name] / bandwidth:.0%}")


def formats(text):
    """Prefill of 512, then generate(), SmolLM2-360M."""
    model = samples.load_model(SMOL("360M"))
    ids, shared = samples.sample_tokens(model, 1, 512, text), {id(x): x for x in model.parameters()}
    models = {
        dtype: qcompile.compile(copy.deepcopy(model, dict(shared)), weight_dtype=dtype)
        for dtype in ("int8", "int4", "fp8")
    }
    compare({name: lambda m=m: m.model(ids, use_cache=False) for name, m in models.items()})
    compare({name: lambda m=m: engines.caller(m)(ids[:, :32]) for name, m in models.items()})


def calibration(text):
    """KL against float32 on 4,096 other tokens, SmolLM2-135M, calibrated on 32 x 512."""
    model = samples.load_model(SMOL("135M"))
    seen, other = samples.sample_tokens(model, 72, 512, text).split([32, 32, 8])[::2]
    expected = model(other, use_cache=False).logits
    for name, prepare in {
        "int4, nearest": lambda: qcompile.compile(model, weight_dtype="int4"),
        "fp8": lambda: qcompile.compile(model, weight_dtype="fp8"),
        "int4, calibrated": lambda: qcompile.calibrate(model, seen.split(2)),
    }.items():
        seconds = seconds_of(prepare)
        _, kl = samples.error_of(model, model(other, use_cache=False).logits, expected)
        sites = [s for s in qcompile.explain(model).sites if s.shape and s.name != "lm_head"]
        bits = 32 * sum(s.bytes_after for s in sites) / sum(s.bytes_before for s in sites)
        print(f"  {name}: KL {kl:.4f} at {bits:.2f} bits, output layer aside; {seconds:.0f} s")


def update(text):
    """The extra time of the first call after a change of every weight, SmolLM2-135M."""
    model = qcompile.compile(samples.load_model(SMOL("135M")))
    ids, extra, peaks = samples.sample_tokens(model, 1, 8, text), [], []
    model.generate(ids, max_new_tokens=3)
    graphs = qcompile.explain(model).graphs
    for step in range(200):
        for weight in model.parameters():
            weight.mul_(1.001 ** (-1) ** step)
        first, second = (seconds_of(lambda: model.generate(ids, max_new_tokens=3)) for _ in "12")
        extra.append(first - second)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
    print(f"  median {statistics.median(extra):.3f} s, most {max(extra):.3f} s")
    print(f"  peak memory grew {peaks[-1] - peaks[9]:.0f} MB from round 10 to 200")
    print(f"  {qcompile.explain(model).graphs - graphs} more graphs")


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


FIRST_RESULT = """
import sys, time, qcompile, torch
start = time.perf_counter()
torch.export.load(sys.argv[1]).module()(torch.ones(1, 128, dtype=torch.long))
print(time.perf_counter() - start)
"""


def exported(text):
    """An exported program, BERT-base 1 x 128."""
    model = samples.load_model(BERT)
    ids, fast = samples.sample_tokens(model, 1, 128, text), torch.compile(model, backend="qcompile")
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(qcompile.export(model, (ids,)), path := Path(folder, "bert.pt2"))
        print(f"  first result {float(*python(FIRST_RESULT, path)):.1f} s after the imports")
        program = torch.export.load(path).module()
    compare({"compiled": lambda: fast(ids), "exported": lambda: program(ids)})


MEASURING = """
import gc, re, sys, time, qcompile, torch, transformers
def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3
"""
MEMORY = """
qcompile.load, transformers.LlamaForCausalLM
before = megabytes("VmRSS")
if sys.argv[2] == "load":
    model = qcompile.load(sys.argv[1])
else:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(sys.argv[1]))
    model = torch.compile(model.eval(), backend=lambda *_: lambda *_: sys.exit(), dynamic=True)
try:
    with torch.no_grad():
        model(torch.ones(1, 8, dtype=torch.long, device=model.device), use_cache=False)
finally:
    gc.collect()
    print(megabytes("VmRSS") - before, megabytes("VmHWM") - before)
"""


def memory(text):
    """What load and a first call add, beyond tracing alone, as a multiple of the packed size."""
    name = SMOL("360M")
    packed = sum({id(x): x.nbytes for _, x in model_tensors(qcompile.load(name))}.values()) / 1e6
    loaded, traced = (
        map(float, python(MEASURING + MEMORY, name, mode)) for mode in ("load", "trace")
    )
    after, peak = ((a - b) / packed for a, b in zip(loaded, traced, strict=True))
    print(f"  SmolLM2-360M, {packed:.0f} MB: {after:.2f}x once loaded, {peak:.2f}x at the peak")


GROWTH = """
layers, batch, length, new = map(int, sys.argv[1:])
config = transformers.LlamaConfig(
    hidden_size=256, intermediate_size=768, num_hidden_layers=layers, num_attention_heads=4,
    vocab_size=4096, max_position_embeddings=32768,
)
model = qcompile.compile(transformers.LlamaForCausalLM(config).eval())
def seconds(length, new):
    start = time.perf_counter()
    ids = torch.ones(batch, length).long()
    model.generate(ids, attention_mask=ids, min_new_tokens=new, max_new_tokens=new)
    return time.perf_counter() - start
cold, before = seconds(8, 4), megabytes("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
warm = min(seconds(length, new) for _ in range(3))
print(cold, warm, megabytes("VmHWM") - before)
"""


def growth(text):
    """generate() on a small Llama, with ten times as much of one thing."""
    usual = {"layers": 6, "batch": 2, "prompt": 800, "new tokens": 100}
    for name in ("nothing", *usual):
        sizes = (size * (10 if key == name else 1) for key, size in usual.items())
        cold, warm, added = map(float, python(MEASURING + GROWTH, *sizes))
        print(f"  {name}: tracing {cold:.1f} s, a call {warm:.2f} s and {added:.0f} MB")


FEATURES = {
    f.__name__: f
    for f in (
        batch,
        interfaces,
        context,
        families,
        formats,
        calibration,
        update,
        exported,
        memory,
        growth,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--text", type=Path, help="a UTF-8 file to take the tokens from")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for feature in arguments.features or FEATURES:
        print(f"{feature}: {FEATURES[feature].__doc__}", flush=True)
        FEATURES[feature](arguments.text)
