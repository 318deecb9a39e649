"""Draws the results of `speed.py --json FILE`: chart.py FILE PICTURE."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results = json.loads(Path(sys.argv[1]).read_text())
heights = [len(engines) + 1 for engines in results.values()]
figure, axes = plt.subplots(
    len(results), figsize=(7, 0.26 * sum(heights)), height_ratios=heights, layout="constrained",
    squeeze=False,
)  # fmt: skip
for (axis,), (workload, engines) in zip(axes, results.items(), strict=True):
    colours = ["#1f6feb" if name == "qcompile" else "#9aa4af" for name in engines]
    bars = axis.barh(list(engines), [1 / row["speedup"] for row in engines.values()], color=colours)
    axis.bar_label(
        bars,
        [
            f"{row['ms']:.3g} ms" if row["ms"] < 1000 else f"{row['ms']:.0f} ms"
            for row in engines.values()
        ],
        padding=3,
    )
    axis.set(xlim=(0, 2), xticks=[], frame_on=False)
    axis.set_title(workload, loc="left", fontsize=10, fontweight="bold")
    axis.tick_params(length=0)
    axis.invert_yaxis()
figure.supxlabel("speed against qcompile; longer is faster", fontsize=10)
figure.savefig(sys.argv[2], dpi=90)
