"""Draws the docs' table and the README's chart from stored results.

`python -m benchmarks.common.report` prints every stored row.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
OURS = "torchframes"
DEVICES = {"cuda": "GPU", "cpu": "CPU"}
CHART_FAMILY, CHART_ROWS = "tile statistics", (0, 1, 2, 5, 8, 12)
MOST_ROWS = 50  # of a family, beyond which the table shows only its typical and worst ones

_MEASURING_ROWS = (
    "Bayer means, uint8",
    "valid means, uint8",
    "differences from the frame before, uint8",
    "unpack mipi10",
    "sharpness, uint8",
    "means of 500 regions, int16",
    "100 boxes on one 1080p frame",
)
# The rows that the docs show, for each device and family. They also show the worst of the rows that
# share a "group". Of the sweep they show only a summary.
MAIN_ROWS = {
    ("cuda", "feeding a model"): (
        "1080p channels-last RGB",
        "1080p planar RGB",
        "1080p NV12",
        "256 images of 500×375, a random crop and flip each",
        "21,000 frames of H.264 1080p to 224×224",
        "21,000 frames of H.264 1080p to tile means",
    ),
    ("cuda", "tile statistics"): (
        "4096×2048",
        "1080p",
        "4096×2048 float32",
        "1080p channels-last RGB",
        "tile_stats, 4096×2048",
        "1919×1079, odd pitch",
    ),
    ("cuda", "one 4096×2048 frame"): ("In a CUDA graph, grid 32", "Eager `torchframes.tile_means`"),
    ("cuda", "measuring frames"): _MEASURING_ROWS,
    ("cuda", "accumulation"): (
        "int32 += 32 uint8",
        "int32 += 32 uint8, shifts",
        "running mean of 32 uint8",
        "stats of 64 uint16 of 4096×2048",
        "window of 64, 512 uint8 of 1080p",
    ),
    ("cuda", "mode filter of 1080p"): ("noise, uint8, radius 1", "mask, int64, radius 15"),
    ("cuda", "robust stacking"): (
        "median of 25 uint8 of 4096×2048",
        "median of 500 uint16 of 1024×512",
        "clipped mean of 25 uint16 of 4096×2048",
    ),
    ("cuda", "stacking"): (
        "sub-pixel shifts of 32 uint16 of 2048×2048",
        "sub-pixel shifts of 1 uint16 of 2048×2048",
        "bicubic shift of 32 uint16 of 4096×2048",
        "lanczos shift of 32 float32 of 4096×2048",
        "quantile of 25 uint16 of 4096×2048",
        "bins of 8, 64 uint16 of 4096×2048",
        "50 FITS lights of 4096×2048 to a stack",
    ),
    ("cuda", "streaming from the host"): (
        "`chunked_tile_means`, pinned",
        "`chunked_tile_means`, 1 GiB pinned",
        "`chunked_tile_means`, pageable",
        "8 threads on a `Pipeline`, pageable",
        "8 threads on a `Pipeline` with graphs, pageable",
        "One pinned 4096×2048 frame, `Pipeline`, median",
        "One pinned 4096×2048 frame, `Pipeline` with graphs, median",
        "One pinned 240×120 frame, `Pipeline`, median",
        "One pinned 240×120 frame, `Pipeline` with graphs, median",
    ),
    ("cuda", "files"): ("H.264, 1080p", "Raw, 4096×2048"),
    ("cpu", "feeding a model"): (
        "1080p channels-last RGB",
        "1080p planar RGB",
        "1080p NV12",
        "A clip of 16 frames of H.264 1080p, in a worker",
    ),
    ("cpu", "tile statistics"): (
        "4096×2048",
        "4096×2048 float32",
        "1080p channels-last RGB",
        "tile_stats, 4096×2048",
        "240×120",
    ),
    ("cpu", "one 4096×2048 frame"): ("`torch.set_num_threads(1)`", "`import torchframes`"),
    ("cpu", "measuring frames"): _MEASURING_ROWS,
    ("cpu", "accumulation"): (
        "float32 += uint8",
        "int32 += 32 uint8",
        "stats of 64 uint16 of 1080p",
        "window of 64, 3,600 uint8 of 240×120",
    ),
    ("cpu", "mode filter of 1080p"): ("noise, uint8, radius 1", "mask, uint8, radius 15"),
    ("cpu", "robust stacking"): (
        "median of 25 uint16 of 1024×512",
        "clipped mean of 25 uint16 of 1024×512",
    ),
    ("cpu", "stacking"): (
        "whole shifts of 4 uint16 of 2048×2048",
        "sub-pixel shifts of 4 uint16 of 2048×2048",
        "bicubic shift of 2 uint16 of 4096×2048",
        "quantile of 25 uint16 of 1024×512",
        "bins of 8, 64 uint16 of 2048×1024",
        "50 FITS lights of 4096×2048 to a stack",
    ),
    ("cpu", "files"): ("H.264, 1080p", "Raw, 4096×2048"),
    ("cpu", "first calls"): (
        "Numba's start-up, once in a process",
        "estimate_shifts, sub-pixel",
        "frame_median, uint8",
        "preprocess, NV12",
        "tile_means, uint8",
    ),
    ("cpu", "exported, in onnxruntime"): (
        "grid 8, 1080p uint8",
        "tile 8, 1080p uint8",
        "grid 8, 1080p float32",
        "bilinear, 1080p RGB uint8 to 224×224",
    ),
}

Results = dict[str, Any]


def store(device: str, results: Results) -> None:
    """Save a device's results as JSON, with each row on a line of its own."""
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
    """The fastest peer's name, and its time divided by ours."""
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
    if "peak_bytes" in row:
        ours += ", {:.0f} to {:.0f} MiB".format(*(peak / 2**20 for peak in row["peak_bytes"]))
    if peer:
        gain = f"**{peer[1]:.2f}×**" if peer[1] < 0.995 else f"{_figure(max(1, peer[1]))}×"
    return [row["name"], ours, share, peer[0] if peer else "", gain]


def _gain(row: Results) -> float:
    peer = _best_peer(row)
    return peer[1] if peer else math.inf


def _digest(rows: Sequence[Results]) -> tuple[str, list[Results]]:
    """Summarise a large family in a remark, and pick the median and worst rows of each op."""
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


def _memory_remark(rows: Sequence[Results]) -> str:
    """The rows that the docs show are the slowest, which need not be those that grow the most."""
    growth = [row["peak_bytes"][1] - row["peak_bytes"][0] for row in rows if "peak_bytes" in row]
    if not growth:
        return ""
    return f": ten times the length takes at most {max(0, *growth) / 2**20:.0f} MiB more memory"


def _main_rows(device: str, title: str, rows: Sequence[Results]) -> list[Results]:
    """A group's worst row has the lowest share of a GPU's ceiling, or else the least gain."""
    shown = []
    for group in dict.fromkeys(row["group"] for row in rows if "group" in row):
        members = [row for row in rows if row.get("group") == group]
        by_share = device == "cuda" and "bytes" in members[0]
        worst = min(members, key=lambda row: _share(row, OURS) if by_share else _gain(row))
        shown.append({**worst, "name": f"{worst['name']} (the worst of {len(members)})"})
    return shown + [row for row in rows if row["name"] in MAIN_ROWS.get((device, title), ())]


def table(runs: Mapping[str, Results], show: Literal["main", "digest", "all"] = "digest") -> str:
    """A Markdown table of `MAIN_ROWS`, of all rows, or of all with large families digested."""
    machines, lines = [], [["Work", OURS, "Of the ceiling", "Fastest peer", "Its time over ours"]]
    lines.append(["---", "--:", "--:", "---", "--:"])
    for device, results in runs.items():
        versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
        machines.append(f"- {DEVICES[device]}: {results['hardware']}; {versions}.\n")
        for title, rows in results["families"].items():
            remark, rows = _digest(rows) if len(rows) > MOST_ROWS and show != "all" else ("", rows)
            remark += _memory_remark(rows)
            if show == "main":
                rows = _main_rows(device, title, rows)
            if rows or remark:
                lines.append([f"**{DEVICES[device]}, {title}**{remark}", *[""] * 4])
            lines += map(cells, rows)
    return "".join(machines) + "\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines)


def with_table(page: str) -> str:
    """The page, with the stored results between its markers."""
    before, _, after = re.split("(?s)<!-- results -->(.*)<!-- /results -->", page)
    return f"{before}<!-- results -->\n{table(stored(), 'main')}\n<!-- /results -->{after}"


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


if __name__ == "__main__":
    print(table(stored(), "all"))
