"""Seconds from a loaded float model to its first result, each in a new process.

python benchmarks/startup.py [decoder] [encoder] [depth] [memory]
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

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
    # So narrow that packing takes no time.
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=512, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def measure(name, engine, layers=None, cache_dir=None):
    import torch

    model, ids = load(name, layers), torch.arange(3, 19)[None].clone()

    @torch.no_grad()
    def call():
        return model(ids) if name == ENCODER else model.generate(ids, max_new_tokens=4)

    start = time.perf_counter()
    if engine == "baseline":
        model.forward = torch.compile(model.forward, backend=lambda graph, _: graph)
    else:
        import qcompile

        qcompile.compile(model, cache_dir=cache_dir)
    call()
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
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
    compare({f"{n} layers": {"name": "", "engine": "qcompile", "layers": n} for n in (4, 40)})


def memory(folder):
    """The difference is what tracing adds. Both map the same packed weights."""
    job = {"name": SMALL_DECODER, "engine": "qcompile", "cache_dir": folder}
    traced, stored = (in_new_process(**job)["megabytes"] for _ in range(2))
    print(f"peak with a trace: {traced:.0f} MB, without: {stored:.0f} MB")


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
        for part in sys.argv[1:] or PARTS:
            print(part, end=": ", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                PARTS[part](scratch)
