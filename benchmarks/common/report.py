"""Draws the docs' table and the README's chart from stored results."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
OURS = "torchframes"
DEVICES = {"cuda": "GPU", "cpu": "CPU"}
CHART_FAMILY, CHART_ROWS = "tile statistics", (0, 1, 2, 5, 8, 12)
MOST_ROWS = 40  # of a family, beyond which the table shows only its typical and worst ones

Results = dict[str, Any]


def store(device: str, results: Results) -> None:
    """With each row on a line of its own."""
    text = json.dumps(results, ensure_ascii=False).replace('{"name"', '\n{"name"')
    (RESULTS / f"{device}.json").write_text(text.replace(" \n", "\n") + "\n", encoding="utf-8")


def stored() -> dict[str, Results]:
    paths = {device: RESULTS / f"{device}.json" for device in DEVICES}
    return {device: json.loads(path.read_text("utf-8")) for device, path in paths.items()}


def _rate(row: Results, name: str) -> float:
    """In GB/s, at the median."""
    return float(row["bytes"] / row["seconds"][name][1] / 1e9)


def _share(row: Results, name: str) -> float:
    return float(100e9 * _rate(row, name) / row["ceiling_bytes_per_second"])


def _contenders(rows: Sequence[Results]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["seconds"]))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _best_peer(row: Results) -> tuple[str, float] | None:
    """Its name, and its time over ours."""
    medians = {name: times[1] for name, times in row["seconds"].items()}
    ours = medians.pop(OURS)
    return min(
        ((name, time / ours) for name, time in medians.items()), key=itemgetter(1), default=None
    )


def cells(row: Results) -> list[str]:
    seconds, peer = row["seconds"][OURS][1], _best_peer(row)
    ours = f"{_figure(1e6 * seconds)} µs" if seconds < 1e-3 else f"{_figure(1e3 * seconds)} ms"
    share = gain = ""
    if "bytes" in row:
        ours, share = f"{_figure(_rate(row, OURS))} GB/s", f"{_share(row, OURS):.1f}%"
    if peer:
        gain = f"**{peer[1]:.2f}×**" if peer[1] < 0.995 else f"{_figure(max(1, peer[1]))}×"
    return [row["name"], ours, share, peer[0] if peer else "", gain]


def _gain(row: Results) -> float:
    peer = _best_peer(row)
    return peer[1] if peer else math.inf


def _digest(rows: Sequence[Results]) -> tuple[str, list[Results]]:
    """What to say of many rows, and for each op its median and its worst."""
    large = sorted((row for row in rows if "bytes" in row), key=lambda row: _share(row, OURS))
    shown = []
    for op in dict.fromkeys(row["op"] for row in rows):
        picks = {}
        if shares := [row for row in large if row["op"] == op]:
            picks = {"median share": shares[len(shares) // 2], "lowest share": shares[0]}
        picks["least gain"] = min((row for row in rows if row["op"] == op), key=_gain)
        shown += [{**row, "name": f"{row['name']} ({why})"} for why, row in picks.items()]
    slow = sum(_share(row, OURS) < 50 for row in large)
    beaten = sum(_gain(row) < 1 / 1.05 for row in rows)
    remark = (
        f": {slow} of {len(large)} large batches are under half the ceiling, and torch is over 5% "
        f"faster in {beaten} of {len(rows)} cases"
    )
    return remark, shown


def table(runs: Mapping[str, Results]) -> str:
    machines, lines = [], [["Work", OURS, "Of the ceiling", "Fastest peer", "Its time over ours"]]
    lines.append(["---", "--:", "--:", "---", "--:"])
    for device, results in runs.items():
        versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
        machines.append(f"- {DEVICES[device]}: {results['hardware']}; {versions}.\n")
        for title, rows in results["families"].items():
            remark, rows = _digest(rows) if len(rows) > MOST_ROWS else ("", rows)
            lines += [[f"**{DEVICES[device]}, {title}**{remark}", *[""] * 4]] * bool(rows)
            lines += map(cells, rows)
    return "".join(machines) + "\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines)


def with_table(page: str) -> str:
    """The page, with the stored results between its markers."""
    before, _, after = re.split("(?s)<!-- results -->(.*)<!-- /results -->", page)
    return f"{before}<!-- results -->\n{table(stored())}\n<!-- /results -->{after}"


def _draw_chart(path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    devices = stored()
    everyone = _contenders(
        [row for run in devices.values() for row in run["families"][CHART_FAMILY]]
    )
    figure = Figure(figsize=(5.5 * len(devices), 4.6), layout="constrained")
    panels = figure.subplots(1, len(devices), squeeze=False, sharey=True)[0]
    bars = {}
    for axes, (device, results) in zip(panels, devices.items(), strict=True):
        rows = [results["families"][CHART_FAMILY][i] for i in CHART_ROWS]
        names = _contenders(rows)
        height = 0.85 / len(names)
        for i, name in enumerate(names):
            shares = [_share(row, name) if name in row["seconds"] else 0 for row in rows]
            places = [y - 0.425 + (i + 0.5) * height for y in range(len(rows))]
            bars[name] = axes.barh(places, shares, height, color=f"C{everyone.index(name)}")
        axes.bar_label(bars[OURS], fmt="%.0f%%", padding=2)
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
        axes.set(xlim=(0, 112), ylim=(len(rows) - 0.5, -0.5), xlabel="% of the memory read ceiling")
        axes.set_title(results["hardware"] + (", one thread" if device == "cpu" else ""), size=10)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def redraw() -> None:
    page = DOCS / "performance.md"
    page.write_text(with_table(page.read_text(encoding="utf-8")), encoding="utf-8")
    _draw_chart(DOCS / "speed.svg")
