"""Balanced accuracy on `test`, and the time of the whole commands, on each of the five photo sets.

timm and AutoGluon train for as long as `finetune` took. With --json, figures that the file holds already are
kept, so the same command goes on after a stop. All runs on the CPU. A model that is not downloaded yet
would add that to its first time, so run --sets leaves once before.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import torch

from benchmarks import photo_set_peers
from benchmarks.frozen import PHOTO_SETS, PROGRAM
from benchmarks.harness import arguments, hardware, unpack

RECIPES = ("finetune", "finetune_best")
TIME_LIMITED = ("timm_tuning", "autogluon")
ROWS = (*RECIPES, "scikit_learn", *TIME_LIMITED)
QUICK = ["model={backbone: test_vit, pretrained: false}", "data.image_size=32"]
Figures = dict[str, dict[str, dict[str, float]]]  # by row and set


def ours(recipe: str, photos: Path, folder: Path, quick: bool) -> float:
    """From the folder of photos and an empty cache."""
    _run(folder, PROGRAM, "shard", photos, "data")
    _run(folder, PROGRAM, "train", recipe, "data.root=data", "output=run", *QUICK * quick)
    return float(json.loads((folder / "run/results.json").read_text())["stages"]["head"]["balanced"])


def peer(name: str, python: Path, photos: Path, folder: Path, seconds: float, quick: bool) -> float:
    words = [name, photos, 1, "quick"] if quick else [name, photos, seconds]
    return float(_run(folder, python, "-P", photo_set_peers.__file__, *words).split()[-1])


def _run(folder: Path, *words: object) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"TDMA_SCALE_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(list(map(str, words)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
    return done.stdout


def measure(row: str, name: str, scratch: Path, found: Figures, options: Namespace) -> dict[str, float]:
    allowed = found.get("finetune", {}).get(name, {}).get("seconds", 0)
    if row in TIME_LIMITED and not allowed:
        raise SystemExit(f"{row} gets the time that finetune took. Put finetune before it in --rows.")
    photos = unpack(options.data, f"photo-sets-{name}", scratch) / "photo-sets" / name
    if (folder := scratch / row / name).exists():
        raise SystemExit(f"{folder} holds earlier work, which would shorten the time. Delete it.")
    started = time.perf_counter()
    if row in RECIPES:
        score = ours(row, photos, folder, options.quick)
    else:
        python = options.autogluon.absolute() if row == "autogluon" else Path(sys.executable)
        score = peer(row, python, photos, folder, allowed, options.quick)
    return {"balanced": score, "seconds": time.perf_counter() - started}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", choices=PHOTO_SETS, default=PHOTO_SETS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    parser.add_argument(
        "--autogluon", type=Path, metavar="PYTHON", help="of an environment with autogluon.multimodal"
    )
    options = parser.parse_args()
    machine = hardware(torch.device("cpu"))
    found: Figures = {}
    if options.json and options.json.exists():
        earlier = json.loads(options.json.read_text())
        if (earlier["hardware"], earlier.get("quick")) != (machine, options.quick):
            raise SystemExit(f"{options.json} is of another machine or size. Name a new file.")
        found = earlier["rows"]
    print(f"{machine}\n| | {' | '.join(options.sets)} | mean |\n| --- |{' ---: |' * (len(options.sets) + 1)}")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.keep.absolute() if options.keep else Path(temporary)
        for row in options.rows:
            if row == "autogluon" and not options.autogluon:
                print("AutoGluon needs older libraries than ours. Name its environment with --autogluon.")
                continue
            print(f"| {row} |", end="")
            cells = found.setdefault(row, {})
            for name in options.sets:
                cells[name] = cells.get(name) or measure(row, name, scratch, found, options)
                print(
                    f" {cells[name]['balanced']:.1f} ({cells[name]['seconds']:.0f} s) |", end="", flush=True
                )
                if options.json:
                    whole = {"hardware": machine, "quick": options.quick, "rows": found}
                    options.json.write_text(json.dumps(whole))
            print(f" {statistics.fmean(cells[name]['balanced'] for name in options.sets):.1f} |")


if __name__ == "__main__":
    main()
