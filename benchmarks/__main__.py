"""Measure, store the results and redraw the docs from them."""

import argparse
import datetime
import importlib.metadata
import itertools
import json
import platform
from pathlib import Path
from typing import Any

import torch

from . import report

FAMILIES = {
    "tiles": ("cuda", "cpu"),
    "accumulation": ("cuda", "cpu"),
    "mode_filter": ("cuda", "cpu"),
    "robust": ("cuda", "cpu"),
    "streaming": ("cuda",),
    "files": ("cuda", "cpu"),
}
PACKAGES = ("torch", "triton", "numba", "numpy", "scikit-image", "av", "pillow", "astropy")


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in importlib.metadata.distributions():
        if package.name in PACKAGES or package.name.startswith(("cupy", "opencv")):
            found.setdefault(package.name, package.version)
    return dict(sorted(found.items()))


def measure(family: str, device: str, peers: bool) -> dict[str, Any]:
    from . import latency, streaming

    latencies = {"tiles": latency.measure, "streaming": streaming.measure_latency}
    throughput = importlib.import_module(f".{family}", __package__)

    return {
        "hardware": _hardware(device),
        "date": datetime.date.today().isoformat(),
        "versions": _versions(),
        "latency": latencies[family](device) if family in latencies else {},
        "throughput": throughput.measure(device, peers),
    }


def main() -> None:
    available = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=available, help="default: all of them")
    parser.add_argument("--family", choices=FAMILIES, help="default: all of them")
    parser.add_argument("--no-peers", action="store_true", help="a quick run that stores nothing")
    parser.add_argument("--redraw", action="store_true", help="only redraw, from stored results")
    options = parser.parse_args()

    families = [options.family] if options.family else list(FAMILIES)
    devices = [] if options.redraw else [options.device] if options.device else available
    for family, device in itertools.product(families, devices):
        if device not in FAMILIES[family]:
            continue
        results = measure(family, device, peers=not options.no_peers)
        print(report.tables(results))
        if not options.no_peers:
            path = report.RESULTS / f"{family}_{device}.json"
            path.write_text(json.dumps(results, indent=1) + "\n")
    if not options.no_peers:
        report.redraw()


if __name__ == "__main__":
    main()
