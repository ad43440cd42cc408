"""Draws the docs' tables and the README's chart from stored results."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
OURS = "torchframes"
CHART_ROWS = (0, 1, 2, 5, 8, 12)

Results = dict[str, Any]


def stored() -> dict[str, Results]:
    paths = sorted(RESULTS.glob("*.json"), reverse=True)
    return {path.stem: json.loads(path.read_text()) for path in paths}


def _rate(row: Results, name: str) -> float:
    """In GB/s, at the median."""
    return float(row["bytes"] / row["seconds"][name][1] / 1e9)


def _share(row: Results, name: str) -> float:
    return float(100e9 * _rate(row, name) / row["ceiling_bytes_per_second"])


def _contenders(rows: Sequence[Results]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["seconds"]))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (head, rule, *rows))


def _rates_table(rows: Sequence[Results], names: Sequence[str]) -> str:
    cells = [
        [
            row["name"],
            f"{_share(row, OURS):.1f}%",
            _figure(row["ceiling_bytes_per_second"] / 1e9),
            *(_figure(_rate(row, name)) if name in row["seconds"] else "" for name in names),
        ]
        for row in rows
    ]
    return _table(["Frames (GB/s)", "Share of ceiling", "Ceiling", *names], cells)


def _times_table(rows: Sequence[Results], names: Sequence[str]) -> str:
    def cell(seconds: Results, name: str) -> str:
        time = f"{float(f'{1000 * seconds[name][1]:.3g}'):,g}"
        return time if name == OURS else f"{time} ({seconds[name][1] / seconds[OURS][1]:,.0f}×)"

    cells = [
        [row["name"], *(cell(row["seconds"], n) if n in row["seconds"] else "" for n in names)]
        for row in rows
    ]
    return _table(["Work (ms)", *names], cells)


def tables(results: Results) -> str:
    rows = results["throughput"]
    draw = _rates_table if "bytes" in rows[0] else _times_table
    latency = [[name, _figure(1e6 * times[1])] for name, times in results["latency"].items()]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"{results['hardware']}; {versions}.", draw(rows, _contenders(rows))]
    if latency:
        parts.append(_table(["One 4096×2048 frame", "µs"], latency))
    return "\n\n".join(parts)


def with_tables(page: str) -> str:
    """The page, with each stored file's tables between its pair of markers."""
    for name, results in stored().items():
        before, _, after = re.split(f"(?s)<!-- {name} -->(.*)<!-- /{name} -->", page)
        page = f"{before}<!-- {name} -->\n{tables(results)}\n<!-- /{name} -->{after}"
    return page


def _draw_chart(path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    devices = {device: stored()[f"tiles_{device}"] for device in ("cuda", "cpu")}
    everyone = _contenders([row for results in devices.values() for row in results["throughput"]])
    figure = Figure(figsize=(5.5 * len(devices), 4.6), layout="constrained")
    panels = figure.subplots(1, len(devices), squeeze=False, sharey=True)[0]
    bars = {}
    for axes, (device, results) in zip(panels, devices.items(), strict=True):
        rows = [results["throughput"][i] for i in CHART_ROWS]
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
    page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    _draw_chart(DOCS / "speed.svg")
