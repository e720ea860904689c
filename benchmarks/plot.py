"""Draws V1's recall against its queries a second, from the benchmark's JSON. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.report import US
from benchmarks.search import COLD, PEER, RECALL


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path, help="what --json wrote")
    parser.add_argument("out", type=Path, help="such as recall.svg")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    row = next((row for row in results["rows"] if row["row"] == "V1" and "curves" in row), None)
    if row is None:
        parser.error(f"{arguments.results} holds no measurement of V1")

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    labels = {US: f"{US}, cache a tenth", PEER: f"{PEER}, {results['cores']} cores"}
    for name, curve in row["curves"].items():
        recalls, rates = ([point[key] for point in curve] for key in ("recall", "queries_per_second"))
        axes.plot(recalls, rates, "o-" if name in labels else ".--", label=labels.get(name, f"{US}, {name}"))
    if COLD in row["contenders"]:
        axes.plot(row["notes"][f"recall, {COLD}"], 1e3 * row["contenders"][COLD]["median"], "s", label=f"{US}, {COLD}")
    axes.axvline(RECALL, color="grey", linewidth=0.8)
    axes.set(xlabel="recall@10", ylabel="queries a second", yscale="log", title=results["device"])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", fontsize="small")
    figure.savefig(arguments.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
