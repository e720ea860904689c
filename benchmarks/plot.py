"""Draws the manual's charts. It needs matplotlib."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.report import US
from benchmarks.search import COLD, PEER, RECALL


def recall(axes: Any, source: Path) -> None:
    """V1's recall against its queries a second, from the benchmark's JSON."""
    results = json.loads(source.read_text())
    row = next((row for row in results["rows"] if row["row"] == "V1" and "curves" in row), None)
    if row is None:
        raise SystemExit(f"{source} holds no measurement of V1")
    labels = {name: f"{name}, {results['cores']} cores" for name in row["curves"] if name.startswith(PEER)}
    labels[US] = f"{US}, cache a tenth"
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


def headline(axes: Any, source: Path) -> None:
    """The ratios of the README's table of jobs."""
    rows = re.findall(r"^\| (.+) \| .+ \| (.+) \| ([\d.]+) \|$", source.read_text().replace("`", ""), re.MULTILINE)
    bars = axes.barh([f"{job}\nbeside {peer}" for job, peer, _ in rows], [float(row[2]) - 1 for row in rows], left=1)
    axes.bar_label(bars, [ratio for *_, ratio in rows], padding=3)
    axes.set(xscale="log", xlim=(1, 40), xlabel="times as fast")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.tick_params(axis="y", labelsize="small", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()


def main() -> None:
    charts = {"recall": recall, "headline": headline}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("source", type=Path, help="what --json wrote, or for the headline README.md")
    parser.add_argument("out", type=Path, help="such as docs/headline.svg")
    arguments = parser.parse_args()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 5.2), layout="constrained")
    charts[arguments.chart](axes, arguments.source)
    figure.savefig(arguments.out, metadata={"Date": None} if arguments.out.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
