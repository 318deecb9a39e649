"""Seconds from a loaded float model to its first result, each in a new process.

python benchmarks/startup.py [decoder] [encoder] [depth] [memory]
"""

import compileall
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DECODER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "google-bert/bert-base-uncased"
ROUNDS = 3


def load(name, layers):
    import transformers

    if name == ENCODER:
        return transformers.AutoModel.from_pretrained(name)
    if layers is None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    # Narrow, so that packing is short and its noise hides nothing.
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=512, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def timed_packing():
    """A list that gains the seconds that each weight takes to checksum and pack."""
    from qcompile.weights.store import Folded

    seconds, update = [], Folded.update

    def timed(*args):
        start = time.perf_counter()
        update(*args)
        seconds.append(time.perf_counter() - start)

    Folded.update = timed
    return seconds


def peak_megabytes():
    """Since the last call."""
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024 / 1e6


def measure(name, engine, layers=None, cache_dir=None, drops_plans=False):
    import torch

    for plan in Path(cache_dir).glob("*.qplan") if drops_plans else ():
        plan.unlink()
    model, ids, packing = load(name, layers), torch.arange(3, 19)[None].clone(), []

    @torch.no_grad()
    def call():
        return model(ids) if name == ENCODER else model.generate(ids, max_new_tokens=4)

    # Loading has a peak of its own, which would hide a part of what follows.
    peak_megabytes()
    loaded, start = peak_megabytes(), time.perf_counter()
    if engine == "baseline":
        model.forward = torch.compile(model.forward, backend=lambda graph, _: graph)
    else:
        import qcompile

        qcompile.compile(model, cache_dir=cache_dir)
        packing = timed_packing()
    call()
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "seconds without packing": seconds - sum(packing),
        "MB at the peak over the loaded model": peak_megabytes() - loaded,
    }


def in_new_process(**job):
    command = [sys.executable, __file__, "--job", json.dumps(job)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def compare(jobs, figure="seconds"):
    """The median of each job, over alternating rounds."""
    rounds = [[in_new_process(**job)[figure] for job in jobs.values()] for _ in range(ROUNDS)]
    medians = dict(zip(jobs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(", ".join(f"{label}: {median:.2f} {figure}" for label, median in medians.items()))


def starts(name, folder):
    in_new_process(name=name, engine="qcompile", cache_dir=folder)
    jobs = {
        "torch.compile": {"name": name, "engine": "baseline"},
        "first start": {"name": name, "engine": "qcompile"},
        "restart": {"name": name, "engine": "qcompile", "cache_dir": folder},
    }
    compare(jobs)


def depths(_):
    jobs = {f"{n} layers": {"name": "", "engine": "qcompile", "layers": n} for n in (4, 40)}
    compare(jobs, "seconds without packing")


def memory(folder):
    """The difference is what tracing adds, since both map the weights that a first start packed."""
    job = {"name": SMALL_DECODER, "engine": "qcompile", "cache_dir": folder}
    in_new_process(**job)
    jobs = {"with a trace": job | {"drops_plans": True}, "without": job}
    compare(jobs, "MB at the peak over the loaded model")


def write_bytecode():
    """As installing does for torch. A checkout may have none, and compile itself at each start."""
    for package in ("qcompile", "qcompile.passes"):
        compileall.compile_dir(Path(importlib.util.find_spec(package).origin).parent, quiet=1)


PARTS = {
    "decoder": lambda folder: starts(DECODER, folder),
    "encoder": lambda folder: starts(ENCODER, folder),
    "depth": depths,
    "memory": memory,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(measure(**json.loads(sys.argv[2]))))
    else:
        write_bytecode()
        for part in sys.argv[1:] or PARTS:
            print(part, end=": ", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                PARTS[part](scratch)
