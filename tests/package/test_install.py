"""The package as a stranger gets it: an sdist, the wheel from it, and a bare install of that.

Nothing is downloaded. The new environment borrows this one's copies of what the wheel requires.
"""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from processes import ROOT, run_python

pytestmark = pytest.mark.slow

PACKAGE, KERNELS = ROOT / "torchframes", ROOT / "torchframes" / "triton_kernels"
# Root ignores permission bits, unless it gives up this capability.
OBEY_PERMISSIONS = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {p.as_posix() for p in found if not any(n.startswith((".", "__pyc")) for n in p.parts)}


def package_files():
    names = files_in(PACKAGE) | {f"triton_kernels/{name}" for name in files_in(KERNELS)}
    return {f"torchframes/{name}" for name in names if name.endswith((".py", "py.typed"))}


def wheel_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return sorted(name for name in archive.namelist() if ".dist-info/" not in name)


def copy_of_source(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


def build(kind, source, folder):
    code = "import os, sys, setuptools.build_meta as b; os.chdir(sys.argv[1]); b.{}(sys.argv[2])"
    run_python(code.format(f"build_{kind}"), source, folder / kind, PYTHONPATH="")
    (built,) = (folder / kind).iterdir()
    return built


def core_requirements(distribution):
    requirements = map(Requirement, distribution.requires or [])
    return {r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})}


def borrow_requirements(distribution, site, seen):
    for name in core_requirements(distribution) - seen:
        seen.add(name)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            required = importlib.metadata.distribution(name)
            for top in {file.parts[0] for file in required.files} - {"..", "__pycache__"}:
                if not os.path.lexists(site / top):
                    (site / top).symlink_to(required.locate_file(top))
            borrow_requirements(required, site, seen)


def set_folder_modes(root, mode):
    for folder, _, _ in os.walk(root):  # which does not follow the borrowed links
        os.chmod(folder, mode)


class Install:
    """A new environment with the wheel and its core dependencies, but not torch's Triton."""

    def __init__(self, wheel, root):
        self.root, self.home = root, root / "home"
        venv.create(root, symlinks=True)
        self.home.mkdir()
        self.site = next(root.glob("lib/python*/site-packages"))
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", root / "bin" / "python"]
        # With the checkout on its path, pip would take torchframes for installed.
        outside = {**os.environ, "PYTHONPATH": ""}
        subprocess.run([*pip, "install", "--no-index", "--no-deps", wheel], env=outside, check=True)
        (self.distribution,) = importlib.metadata.distributions(path=[str(self.site)])
        borrow_requirements(self.distribution, self.site, seen={"triton"})
        (self.site / "triton_kernels").mkdir()
        (self.site / "triton_kernels" / "__init__.py").write_text("raise SystemExit('the decoy')")

        self.prefix = []
        if os.geteuid() == 0 and shutil.which("setpriv"):
            can_drop = subprocess.run([*OBEY_PERMISSIONS, "true"]).returncode == 0
            self.prefix = OBEY_PERMISSIONS if can_drop else []

    def run(self, program, *arguments, cwd, status=0):
        kept = {key: os.environ[key] for key in os.environ.keys() & {"PATH", "LD_LIBRARY_PATH"}}
        done = subprocess.run(
            [*self.prefix, self.root / "bin" / program, *arguments],
            cwd=cwd,
            env={**kept, "HOME": str(self.home), "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("sdist")
    shutil.unpack_archive(build("sdist", copy_of_source(folder), folder), folder / "unpacked")
    (unpacked,) = (folder / "unpacked").iterdir()
    return unpacked


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return build("wheel", shutil.copytree(sdist, folder / "source"), folder)


@pytest.fixture(scope="module")
def install(wheel, tmp_path_factory):
    if os.name != "posix":
        pytest.skip("needs symlinks and permission bits")
    made = Install(wheel, tmp_path_factory.mktemp("install"))
    set_folder_modes(made.root, 0o555)
    yield made
    set_folder_modes(made.root, 0o755)


def test_the_sdist_holds_what_the_tests_need_and_the_kernels_once(sdist):
    held = files_in(sdist)
    assert not any(path.is_symlink() for path in sdist.rglob("*"))
    assert {name for name in held if name.startswith(("torchframes/", "triton"))} == package_files()
    assert {"LICENSE", "Makefile", "README.md"} <= held
    for folder in "benchmarks", "docs", "examples", "tests":
        assert files_in(sdist / folder) == files_in(ROOT / folder)


def test_the_wheel_holds_every_module_and_nothing_else(wheel):
    assert wheel_files(wheel) == sorted(package_files())


def test_a_checkout_that_lost_its_symlink_builds_with_a_new_package(tmp_path):
    source = copy_of_source(tmp_path)
    link = source / "torchframes" / "triton_kernels"
    if not link.is_symlink():
        pytest.skip("needs a checkout, not an sdist")
    link.unlink()
    link.write_text("../triton_kernels")  # as git leaves it
    (source / "torchframes" / "new").mkdir()
    (source / "torchframes" / "new" / "__init__.py").touch()
    expected = package_files() | {"torchframes/new/__init__.py"}
    assert wheel_files(build("wheel", source, tmp_path)) == sorted(expected)


def test_the_install_and_its_home_are_read_only(install, tmp_path):
    if os.geteuid() == 0 and not install.prefix:
        pytest.skip("root needs setpriv to obey permissions, so the other tests could write")
    for folder in install.home, install.site / "torchframes" / "cpu_kernels":
        code = "import os, sys; os.mkdir(sys.argv[1])"
        done = install.run("python", "-c", code, folder / "new", cwd=tmp_path, status=1)
        assert "PermissionError" in done.stderr


def test_the_main_job(install, tmp_path):
    job = shutil.copy(ROOT / "tests" / "support" / "installed_job.py", tmp_path)
    done = install.run("python", job, cwd=tmp_path)
    assert Path(done.stdout.strip()).parents[1].samefile(install.site)
    assert done.stderr == ""

    install.run("torchframes", "stack", "frames.npy", "--stat=sum", "-o", "sum.npy", cwd=tmp_path)
    expected = np.load(tmp_path / "frames.npy").sum(0)
    np.testing.assert_array_equal(np.load(tmp_path / "sum.npy"), expected)


def test_what_is_missing_names_its_install_command(install, tmp_path):
    inputs = ["in.mp4", "in.tif", "in.fits", "in.mrc", "in.h5", "in.png"]
    for name in inputs:
        (tmp_path / name).write_bytes(bytes(4096))
    np.save(tmp_path / "in.npy", np.zeros((2, 32, 32), np.uint8))
    needs = dict(mp4="av", tif="tifffile", fits="astropy", mrc="mrcfile", h5="h5py", png="pillow")
    lines = {f"info {name}": needs[name[3:]] for name in inputs}
    lines |= {f"stack in.npy -o out.{end}": needs[end] for end in ("tif", "fits", "png")}
    lines["mode in.npy --radius 1 -o out.tif"] = "tifffile"
    lines["tiles in.npy -o out.png"] = "matplotlib"
    code = """
import sys
from torchframes.cli.main import main
for line in sys.argv[1:]:
    assert main(line.split()) == 1
"""
    errors = install.run("python", "-c", code, *lines, cwd=tmp_path).stderr.splitlines()
    for error, package in zip(errors, lines.values(), strict=True):
        assert error.endswith(f"pip install {package}")


def test_the_gpu_kernels_say_that_they_need_triton(install, tmp_path):
    families = "tiles", "temporal", "mode", "robust"
    code = """
import sys
from torchframes.ops.common.registry import gpu_kernels
for family in sys.argv[1:]:
    try:
        gpu_kernels(family)
    except ImportError as error:
        print(error)
"""
    errors = install.run("python", "-c", code, *families, cwd=tmp_path).stdout.splitlines()
    for error, _ in zip(errors, families, strict=True):
        assert "need Triton" in error
        assert "pip install" in error
