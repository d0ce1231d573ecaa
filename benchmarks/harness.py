"""What every benchmark shares: its flags, side-by-side timing, and its table."""

import argparse
import json
import os
import platform
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

OURS = "ours"


@dataclass(frozen=True)
class Row:
    """One piece of work, timed for us (`OURS`) and for each peer."""

    work: str
    seconds: dict[str, list[float]]
    notes: dict[str, float] = field(default_factory=dict)  # other measurements, such as peak memory

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("TDMA_SCALE_TEST_DATA"),
        help="the folder of real data archives (default: $TDMA_SCALE_TEST_DATA)",
    )
    return parser


def unpack(data: Path | None, archive: str, into: Path) -> Path:
    """Unpack `<data>/<archive>.tar.gz` and return `into`."""
    if data is None:
        raise SystemExit("This benchmark needs real images: pass --data (see docs/development.md).")
    shutil.unpack_archive(data / f"{archive}.tar.gz", into, filter="data")
    return into


def side_by_side(
    contenders: Mapping[str, Callable[[], object]], *, repeats: int = 5, warmup: int = 1, calls: int = 1
) -> dict[str, list[float]]:
    """Time the contenders in turns, so that drift in the machine's speed hits them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(warmup + repeats):
        for name, run in contenders.items():
            start = _clock()
            for _ in range(calls):
                run()
            if turn >= warmup:
                seconds[name].append((_clock() - start) / calls)
    return seconds


def report(rows: Iterable[Row], options: argparse.Namespace) -> None:
    machine = hardware(options.device)
    print(machine)
    done = [asdict(print_row(row)) for row in rows]
    if options.json:
        options.json.write_text(json.dumps({"hardware": machine, "quick": options.quick, "rows": done}))


def print_row(row: Row) -> Row:
    print(row.work)
    for name, seconds in row.seconds.items():
        spread = f"{min(seconds):.4g} to {max(seconds):.4g}"
        ratio = "" if name == OURS else f"  {row.median(name) / row.median(OURS):.2f}× ours"
        print(f"  {name:<30}{row.median(name):10.4g} s  ({spread}){ratio}")
    for name, value in row.notes.items():
        print(f"  {name}: {value:.4g}")
    return row


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{name}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
