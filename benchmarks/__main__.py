"""Measure, store the results and redraw the docs from them."""

import argparse
import datetime
import importlib.metadata
import pkgutil
import platform
import sys
from pathlib import Path
from types import ModuleType

import torch

from .common import report, timing

FIRST = (
    *("feeding", "tiles", "latency", "measuring", "temporal"),
    *("mode", "robust", "stacking", "streaming", "files", "reading", "exported"),
    *("packages", "first_calls"),
)
PACKAGES = (
    *("torch", "triton", "numba", "numpy", "scikit-image", "av", "pillow", "astropy"),
    *("torchvision", "torchcodec", "pynvvideocodec", "scipy"),
    *("tifffile", "mrcfile", "h5py", "zarr", "dask", "ccdproc", "onnxruntime"),
)


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), platform.system(): platform.machine()}
    for package in importlib.metadata.distributions():
        if package.name.lower() in PACKAGES or package.name.startswith(("cupy", "opencv")):
            found.setdefault(package.name, package.version)
    return dict(sorted(found.items()))


def families() -> dict[str, ModuleType]:
    """The modules with a `TITLE`. Each has `measure(device, peers)`, which gives rows."""
    found = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    names = dict.fromkeys([*FIRST, *(name for name in found if name != "__main__")])
    modules = {name: importlib.import_module(f".{name}", __package__) for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "TITLE")}


def runs_on(module: ModuleType, device: str) -> bool:
    """A family runs on every device, unless it lists its `DEVICES`."""
    return device in getattr(module, "DEVICES", report.DEVICES)


def _measure_alone(module: ModuleType, device: str, peers: bool) -> list[report.Results]:
    """In a new process, since `torch.compile` changes Triton's assembler and cache for good.

    After it, what the sweep's workers compile would miss this process's cache.
    """
    with timing.new_processes(1) as pool:
        rows: list[report.Results] = pool.submit(module.measure, device, peers).result()
    return rows


def measure(modules: list[ModuleType], device: str, peers: bool) -> report.Results:
    """A family that fails runs again without its peers, which need far more memory than we do.

    If it fails again the others go on, so that a small machine still gives what it can.
    """
    measured, failures = {}, []
    for module in (module for module in modules if runs_on(module, device)):
        for with_peers in [True, False] if peers else [False]:
            try:
                measured[module.TITLE] = _measure_alone(module, device, with_peers)
                break
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                failures.append(f"{module.TITLE}, with{'' if with_peers else 'out'} peers: {cause}")
                print(failures[-1], file=sys.stderr)
    return {
        "hardware": _hardware(device),
        "date": datetime.date.today().isoformat(),
        "versions": _versions(),
        "families": measured,
        "failures": failures,
    }


def main() -> None:
    available, modules = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"], families()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=available, help="default: all of them")
    parser.add_argument("--family", choices=modules, help="measure only this, and store nothing")
    parser.add_argument("--no-peers", action="store_true", help="a quick run that stores nothing")
    parser.add_argument("--redraw", action="store_true", help="only redraw, from stored results")
    options = parser.parse_args()

    chosen = [modules[options.family]] if options.family else list(modules.values())
    is_full = not options.family and not options.no_peers
    failures = []
    for device in [] if options.redraw else [options.device] if options.device else available:
        results = measure(chosen, device, peers=not options.no_peers)
        print(report.table({device: results}))
        failures += results["failures"]
        if is_full:
            report.store(device, results)
    if failures:
        sys.exit("\n".join(["These failed:", *failures]))
    if is_full:
        report.redraw()


if __name__ == "__main__":
    main()
