"""Gathers the wheels that `make gpu-check` needs on a machine that has torch and Triton, and no network.

That machine's torch, Triton and CUDA libraries are left out, and nothing is ever installed into its Python.
"""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

INSTALLED = "TDMA_SCALE_WHEELS_INSTALLED"
SOURCE_ONLY = "deepspeed"  # it publishes no wheel, and builds one of pure Python
_GLIBC_MINOR = 28  # the oldest that torch runs on
_MACHINES_OWN = re.compile(r"(torch|triton|nvidia-.*|cuda-.*)==")


def requirements() -> list[str]:
    """The project's own, without their lower bounds, which an older torch may rule out."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["deepspeed"], "pytest", "pip"]
    # Triton 3.6's interpreter, which a rehearsal on a CPU uses, fails on a later NumPy.
    return [*(re.sub(r">=[\w.]+", "", line) for line in listed), "numpy<2.4"]


def resolve(wanted: list[str], options: argparse.Namespace) -> set[str]:
    platform = f"{options.machine}-manylinux_2_{_GLIBC_MINOR}"
    target = ["--python-version", options.python, "--python-platform", platform]
    plain = ["--quiet", "--no-header", "--no-annotate", "--only-binary", ":all:", "--no-binary", SOURCE_ONLY]
    return set(_run("uv", "pip", "compile", "-", *target, *plain, given="\n".join(wanted)).split())


def gather(options: argparse.Namespace) -> None:
    torch = [f"torch=={options.torch}"]
    own = {pin for pin in resolve(torch, options) if _MACHINES_OWN.match(pin)}
    pins = sorted(resolve(torch + requirements(), options) - own)
    built = [pin for pin in pins if pin.startswith(f"{SOURCE_ONLY}==")]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1))]
    target = [f"--python-version={options.python}", *(f"--platform={tag}_{options.machine}" for tag in tags)]
    ready = [pin for pin in pins if pin not in built]
    _run("pip", "download", "--no-deps", "--only-binary=:all:", f"--dest={options.folder}", *target, *ready)
    _run("pip", "wheel", "--no-deps", f"--wheel-dir={options.folder}", *built)


def run_with(folder: Path, site: Path, arguments: list[str]) -> int:
    """Unpack the wheels into `site`, and run this Python with them ahead of its own packages."""
    # A torchvision that is there already was built for this very torch.
    kept = {"pip", "torch", "triton", *(["torchvision"] if find_spec("torchvision") else [])}
    files = [str(file) for file in sorted(folder.glob("*.whl")) if file.name.partition("-")[0] not in kept]
    pip = next(folder.glob("pip-*.whl"), None)  # the machine may have none
    if pip is None:
        sys.exit(f"{folder} does not hold the wheels. Gather them with `make gpu-wheels`.")
    flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore", "--isolated"]
    if subprocess.run([sys.executable, pip / "pip", "install", *flags, "--target", site, *files]).returncode:
        sys.exit("These wheels do not suit this Python. Gather them again, with its --python and --machine.")
    environment = os.environ | {INSTALLED: "1"}
    for name, first in (("PYTHONPATH", site), ("PATH", site / "bin")):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    return subprocess.run([sys.executable, *arguments], env=environment).returncode


def _run(module: str, *arguments: str, given: str = "") -> str:
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], input=given, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{module} failed:\n{done.stderr.strip()}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    parser.add_argument("--torch", default="2.11.0", help="the GPU machine's version (default: %(default)s)")
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    options = parser.parse_args()
    options.torch = options.torch.partition("+")[0]
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        sys.exit(f"{options.folder} is not an empty folder. Name a new one, so that no versions mix.")
    gather(options)
    sizes = [file.stat().st_size for file in options.folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB. Copy them with the checkout, and run there:")
    print(f"make gpu-check GPU_PYTHON=python3 ARGS='--wheels {options.folder}'")


if __name__ == "__main__":
    main()
