"""Balanced accuracy on `test`, and the time of the whole commands, on each of the five photo sets."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import photo_set_peers
from benchmarks.frozen import PHOTO_SETS, PROGRAM
from benchmarks.harness import arguments, hardware, unpack

RECIPES = ("finetune", "finetune_best")
PEERS = ("scikit_learn", "timm_tuning")
QUICK = ["model={backbone: test_vit, pretrained: false}", "data.image_size=32"]


def ours(recipe: str, photos: Path, folder: Path, quick: bool) -> float:
    """From the folder of photos and an empty cache. Only the download of the weights is left out."""
    _run(folder, PROGRAM, "shard", photos, "data")
    _run(folder, PROGRAM, "train", recipe, "data.root=data", "output=run", *QUICK * quick)
    return float(json.loads((folder / "run/results.json").read_text())["stages"]["head"]["balanced"])


def peer(name: str, photos: Path, folder: Path, quick: bool) -> float:
    return float(
        _run(folder, sys.executable, "-P", photo_set_peers.__file__, name, photos, *["quick"] * quick)
    )


def _run(folder: Path, *words: object) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"TDMA_SCALE_CACHE": str(folder / "cache")}
    done = subprocess.run(list(map(str, words)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
    return done.stdout


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", choices=PHOTO_SETS, default=PHOTO_SETS)
    parser.add_argument("--rows", nargs="+", choices=RECIPES + PEERS, default=RECIPES + PEERS)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    options = parser.parse_args()
    print(hardware(options.device))
    print(f"| | {' | '.join(options.sets)} | mean |\n| --- |{' ---: |' * (len(options.sets) + 1)}")
    found: dict[str, dict[str, dict[str, float]]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.keep.absolute() if options.keep else Path(temporary)
        for row in options.rows:
            print(f"| {row} |", end="")
            for name in options.sets:
                photos = unpack(options.data, f"photo-sets-{name}", scratch) / "photo-sets" / name
                started = time.perf_counter()
                score = (ours if row in RECIPES else peer)(row, photos, scratch / row / name, options.quick)
                seconds = time.perf_counter() - started
                found.setdefault(row, {})[name] = {"balanced": score, "seconds": seconds}
                print(f" {score:.1f} ({seconds:.0f} s) |", end="", flush=True)
            print(f" {statistics.fmean(one['balanced'] for one in found[row].values()):.1f} |")
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware(options.device), "rows": found}))


if __name__ == "__main__":
    main()
