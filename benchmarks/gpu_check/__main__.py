"""Certifies training on a GPU and measures it, with no network, and writes what it found as JSON.

Without a GPU it runs what a CPU can, at tiny sizes, and says so. That certifies nothing.
"""

import argparse
import json
import os
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.outcomes import Outcome, outcome_of
from benchmarks.gpu_check.parts import decoding, distributed, kernels, memory, resume, speed, training
from benchmarks.harness import arguments, hardware

# The slowest start first.
PARTS = {
    "kernels": kernels,
    "memory": memory,
    "resume": resume,
    "distributed": distributed,
    "training": training,
    "decoding": decoding,
    "speed": speed,
}


def outcomes(lab: Lab, parts: list[str]) -> Iterator[tuple[str, str, Outcome]]:
    """Checks share a GPU, since they mostly wait for imports and compilers. Timings then have it alone."""
    checks = {
        (part, name): partial(check, lab)
        for part, module in PARTS.items()
        for name, check in module.CHECKS.items()
        if part in parts
    }
    if lab.on_gpu:
        room = torch.cuda.get_device_properties(0).total_memory // memory.CARD_BYTES
        pool = ThreadPoolExecutor(max(1, min(room, len(os.sched_getaffinity(0)) * 2 // 3)))
        try:
            shared = {
                pool.submit(outcome_of, checks.pop(key)): key for key in list(checks) if key[0] != "speed"
            }
            for future in as_completed(shared):
                yield *shared[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    for key, check in checks.items():
        yield *key, outcome_of(check)


def run(options: argparse.Namespace, scratch: Path) -> bool:
    lab = Lab(options, scratch)
    found: dict[str, dict[str, Any]] = {}
    machine = hardware(options.device)
    print(machine if lab.on_gpu else f"{machine}\nNo GPU is used, so this reduced run certifies nothing.")
    options.json.parent.mkdir(parents=True, exist_ok=True)
    ended: list[tuple[str, str]] = []
    for part, name, outcome in outcomes(lab, options.parts):
        first, _, rest = outcome.detail.partition("\n")
        print(f"{outcome.status:<8} {part}, {name}: {first}", flush=True)
        print(textwrap.indent(rest, " " * 9), end="\n" if rest else "")
        ended.append((outcome.status, f"{part}, {name}"))
        found.setdefault(part, {})[name] = asdict(outcome)
        # After each check, since the machine may be taken away.
        summary = {"hardware": machine, "reduced": options.quick, "parts": found, "timings": lab.timings}
        options.json.write_text(json.dumps(summary, indent=1) + "\n")
    counts = Counter(status for status, _ in ended)
    print("{passed} passed, {failed} failed, {skipped} skipped.".format_map(counts), f"See {options.json}.")
    for status in ("skipped", "failed"):
        if counts[status]:
            print(f"{status.capitalize()}: {'; '.join(name for how, name in ended if how == status)}.")
    return not counts["failed"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--wheels", type=Path, help="take the packages from this folder, for this run only")
    parser.set_defaults(json=Path("runs/gpu-check.json"))
    options = parser.parse_args()
    options.quick |= options.device.type != "cuda"
    again = ["-m", __package__, *sys.argv[1:]]
    if options.device.type != "cuda" and torch.cuda.is_available():  # too late to hide it from this process
        os.execve(sys.executable, [sys.executable, *again], os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    with tempfile.TemporaryDirectory() as scratch:
        if options.wheels and wheels.INSTALLED not in os.environ:
            sys.exit(wheels.run_with(options.wheels, Path(scratch), again))
        os.environ.update(TDMA_SCALE_CACHE=f"{scratch}/cache", HF_HUB_OFFLINE="1")
        sys.exit(0 if run(options, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
