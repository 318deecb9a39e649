"""qcompile beside its peers, each in its own process, in alternating rounds.

llama.cpp joins in when --llama-bench names that program, built with GGML_NATIVE=ON, and --gguf a
folder with files such as SmolLM2-135M-Instruct-Q8_0.gguf.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import engines
import roofs
import torch

from qcompile.cli.timing import time_round
from qcompile.messages import table


class Workload(NamedTuple):
    model: str
    batch: int
    length: int
    peers: tuple[str, ...]
    generates: bool = False
    bits: int = 8


BERT, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct".format
ENCODER_PEERS = "eager_bfloat16", "torchao", "onnxruntime", "openvino"
WORKLOADS = {
    "bert-1x128": Workload(BERT, 1, 128, ENCODER_PEERS),
    "minilm-32x128": Workload(MINILM, 32, 128, ENCODER_PEERS),
    "minilm-1x16": Workload(MINILM, 1, 16, ENCODER_PEERS),
    "smol135-prefill": Workload(SMOL("135M"), 1, 512, ("torchao", "llama.cpp")),
    "smol135-decode": Workload(SMOL("135M"), 1, 32, ("torchao", "llama.cpp"), generates=True),
    "smol360-decode": Workload(SMOL("360M"), 1, 32, ("llama.cpp",), generates=True),
    "smol360-int4": Workload(SMOL("360M"), 1, 32, ("llama.cpp",), generates=True, bits=4),
}
_running = {}
"""In an engine's process: its call, and the folder that it may write to."""


def start(workload, engine, text):
    """Returns the seconds to the first result, the error, and the linear layers' work."""
    os.dup2(2, 1)
    _running["folder"] = tempfile.TemporaryDirectory()
    folder = Path(_running["folder"].name)
    # An empty Inductor cache makes the start a cold one. CI turns OpenVINO's telemetry off.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder), CI="true", ORT_DISABLE_TELEMETRY="1")
    os.environ["TORCHINDUCTOR_FREEZING"] = "1" if engine == "torchao" else "0"
    os.environ["QCOMPILE_WEIGHT_DTYPE"] = f"int{workload.bits}"
    from qcompile.cli import samples

    torch.set_grad_enabled(False)
    model = samples.load_model(workload.model)
    ids = samples.sample_tokens(model, workload.batch, workload.length, text)
    if not workload.generates:
        model = engines.LastHiddenState(model.base_model).eval()
    work = (
        roofs.work_of(model, lambda: engines.caller(model)(ids)) if engine == "qcompile" else None
    )
    expected = None if workload.generates else model(ids)

    begin = time.perf_counter()
    run = engines.ENGINES[engine](model, ids, folder)
    result = run(ids)
    cold = time.perf_counter() - begin
    run(ids)
    _running["call"] = lambda: run(ids)
    error = (
        None if expected is None else float((result.float() - expected).norm() / expected.norm())
    )
    return cold, error, work


def one_round():
    return time_round(_running["call"], 0.6)


def llama_round(workload, arguments):
    """Its decoding has no prompt, which flatters it."""
    prompt, new = (0, engines.NEW_TOKENS) if workload.generates else (workload.length, 0)
    weights = arguments.gguf / f"{Path(workload.model).name}-Q{workload.bits}_0.gguf"
    settings = {
        "-m": weights,
        "-p": prompt,
        "-n": new,
        "-t": torch.get_num_threads(),
        "-r": 2,
        "-o": "json",
    }
    command = [arguments.llama_bench, *(str(word) for pair in settings.items() for word in pair)]
    return (
        json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ns"]
        / 1e9
    )


def median_ratio(above, below):
    """Round by round, so that each time is set against the one taken beside it."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def compare(workload, arguments):
    names = ["qcompile", *(arguments.peers or workload.peers)]
    names = [name for name in names if name != "llama.cpp" or arguments.llama_bench]
    spawn = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, spawn) for name in names if name != "llama.cpp"}
    started = {
        name: pool.submit(start, workload, name, arguments.text).result()
        for name, pool in pools.items()
    }
    times, limits = {name: [] for name in names}, []
    for _ in range(arguments.rounds):
        limits.append(roofs.least_seconds(started["qcompile"][2], workload.bits / 8))
        for name in names:
            # The last engine's threads spin for a while before they sleep.
            time.sleep(0.3)
            times[name].append(
                pools[name].submit(one_round).result()
                if name in pools
                else llama_round(workload, arguments)
            )
    for pool in pools.values():
        pool.shutdown()

    return {
        name: {
            "ms": 1e3 * statistics.median(times[name]),
            "speedup": median_ratio(times[name], times["qcompile"]),
            "roofline": median_ratio(limits, times[name]),
            "cold_s": started.get(name, [None])[0],
            "error": started.get(name, [None, None])[1],
        }
        for name in names
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=[*engines.ENGINES, "llama.cpp"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to take the tokens from")
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--gguf", type=Path, default=Path())
    parser.add_argument("--json", type=Path, help="add the results to this file, for chart.py")
    arguments = parser.parse_args()

    formats = {
        "ms": "{:.2f}",
        "speedup": "{:.2f}x",
        "roofline": "{:.0%}",
        "error": "{:.3f}",
        "cold_s": "{:.1f}",
    }
    for name in arguments.workloads or WORKLOADS:
        results = compare(WORKLOADS[name], arguments)
        rows = [
            [
                engine,
                *(
                    "" if row[key] is None else style.format(row[key])
                    for key, style in formats.items()
                ),
            ]
            for engine, row in results.items()
        ]
        header = [name, "ms", "qcompile is", "of roofline", "error", "cold start, s"]
        print(*table([header, *rows]), "", sep="\n", flush=True)
        if arguments.json:
            earlier = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
            arguments.json.write_text(json.dumps(earlier | {name: results}, indent=1))


if __name__ == "__main__":
    main()
