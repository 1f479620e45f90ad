"""Draws what `run.py --json` wrote: python chart.py results.json chart.svg"""

import json
import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

MARKERS = {"torch": "o", "torch-compile": "s", "torch-tuned": "D", "jax": "^", "tinygrad": "x"}


def main(source: str, destination: str) -> None:
    table = json.loads(Path(source).read_text())
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for peer, marker in MARKERS.items():
        points = [
            (np.median(np.divide(results[peer]["steps"], results["weftgrad"]["steps"])), row)
            for row, results in enumerate(table.values())
            if "error" not in results.get(peer, {"error": "absent"}) | results["weftgrad"]
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=peer, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log", xlabel="The peer's time over weftgrad's. Right of the line, weftgrad leads"
    )
    axes.set_yticks(range(len(table)), list(table))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(MARKERS))
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
