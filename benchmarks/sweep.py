"""Every interface on many models and sizes, beside eager and torchao with Inductor, worst first.

Each cell runs in its own process. All of them take half an hour, most of it in Inductor.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cells
import roofs
import torch
import transformers
from speed import median_ratio

from qcompile.cli.timing import time_round
from qcompile.messages import table

PEERS = "eager", "torchao"
COMMAND = "minilm command line 4x64"


def calls_of(cell, peers):
    """Each engine's call, warmed up, and the work that the job does."""
    torch.manual_seed(0)
    model = cells.MODELS[cell.model]().eval()
    job = cell.job(model, cell.batch, cell.length)
    work = roofs.work_of(model, lambda: job(model))
    options = dict([cell.variant.split("=")] if "=" in cell.variant else [])
    fast = cells.with_qcompile(cell, copy.deepcopy(model), options)
    calls = {"qcompile": lambda: job(fast), "eager": lambda: job(model)}
    job(fast), job(fast)
    if "torchao" in peers:
        peer = cells.with_torchao(cell, copy.deepcopy(model))
        try:
            with torch._inductor.config.patch(freezing=True):
                job(peer, cache_implementation="static"), job(peer, cache_implementation="static")
            calls["torchao"] = lambda: job(peer, cache_implementation="static")
        except RuntimeError as error:
            print(f"torchao cannot run {cell}: {str(error)[:200]}", file=sys.stderr)
    return calls, work


def measure(cell, peers, rounds):
    os.dup2(2, 1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if cell.variant == "1-thread":
        torch.set_num_threads(1)
    calls, work = calls_of(cell, peers)
    times, least = {name: [] for name in calls}, []
    for _ in range(rounds):
        least.append(roofs.least_seconds(work, 0.5 if "int4" in cell.variant else 1))
        for name, call in calls.items():
            times[name].append(time_round(call, 0.3))
    own = times.pop("qcompile")
    ratios = {name: median_ratio(other, own) for name, other in times.items()}
    return {"ms": 1e3 * statistics.median(own), "roofline": median_ratio(least, own), **ratios}


def measure_command():
    """`qcompile bench` does its own timing, beside eager."""
    arguments = "-m", "qcompile", "bench", cells.MINILM, "--batch=4", "--length=64", "--json"
    found = json.loads(subprocess.check_output([sys.executable, *arguments]))
    return {"ms": found["qcompile_ms"], "eager": found["speedup"]}


def against_best(result):
    return min(result[peer] for peer in PEERS if peer in result)


def show(results):
    styles = {"ms": "{:.3g}", "eager": "{:.2f}", "torchao": "{:.2f}", "roofline": "{:.0%}"}
    rows = [
        [name, *(style.format(row[key]) if key in row else "" for key, style in styles.items())]
        for name, row in sorted(results.items(), key=lambda item: against_best(item[1]))
    ]
    print(*table([["cell", *styles], *rows]), sep="\n")
    for peer in PEERS:
        if ratios := [row[peer] for row in results.values() if peer in row]:
            print(f"geometric mean against {peer}: {statistics.geometric_mean(ratios):.2f}")
    shares = {name: row["roofline"] for name, row in results.items() if "roofline" in row}
    print("furthest from the roofline:", *sorted(shares, key=shares.get)[:5], sep="\n  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cells whose names contain one of these")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="add to the results in this file, and show all")
    arguments = parser.parse_args()

    has_earlier = arguments.json and arguments.json.exists()
    results = json.loads(arguments.json.read_text()) if has_earlier else {}
    for cell in (*cells.CELLS, COMMAND):
        if any(word in str(cell) for word in arguments.words or [""]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                task = [measure, cell, arguments.peers, arguments.rounds]
                task = [measure_command] if cell is COMMAND else task
                results[str(cell)] = pool.submit(*task).result()
            print(cell, results[str(cell)], file=sys.stderr, flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    if not results:
        parser.error(f"no cell matches; the cells are: {', '.join(map(str, cells.CELLS))}")
    show(results)


if __name__ == "__main__":
    main()
