"""Whole commands whose time is a frozen backbone's: `shard` with `train`, `train` again, and `predict`."""

import argparse
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks import frozen_peers, inputs
from benchmarks.harness import OURS, Row, arguments, report, unpack

ROWS = ("train", "again", "predict", "one")
PHOTO_SETS = ("clothing", "grocery", "leaves", "solar", "waste")
PROGRAM = Path(sys.executable).with_name("tdma-scale")
PEER = sys.executable, "-P", frozen_peers.__file__  # -P keeps the other benchmarks off its import path


class Commands:
    """Runs commands in a scratch folder, with a cache of their own."""

    def __init__(self, folder: Path, backbone: str, size: int) -> None:
        self.folder, self._numbers = folder, count()
        self._recipe = ["finetune", f"model.backbone={backbone}", f"data.image_size={size}"]
        self.model = folder  # the last that we trained

    def run(self, *words: object) -> None:
        environment = os.environ | {"TDMA_SCALE_CACHE": str(self.folder / "cache")}
        if words[0] not in (PROGRAM, sys.executable):
            environment.pop("PYTHONPATH", None)  # another installation must not import this checkout
        command = list(map(str, words))
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")

    def train(self, photos: str, program: Path = PROGRAM, cold: bool = False) -> None:
        dataset, output = (self.folder / f"{kind}{next(self._numbers)}" for kind in ("dataset", "run"))
        if cold:
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
        self.run(program, "shard", photos, dataset, "--holdout", 0.1)
        self.run(program, "train", *self._recipe, f"data.root={dataset}", f"output={output}")
        self.model = output / "head" if program == PROGRAM else self.model


def timed(work: str, contenders: Mapping[str, Callable[[], object]], repeats: int) -> Row:
    """In turns. CPU seconds are noted too, since they mean more on a busy machine."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    used: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            started, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            run()
            seconds[name].append(time.perf_counter() - started)
            used[name].append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return Row(work, seconds, {f"CPU seconds, {name}": statistics.median(one) for name, one in used.items()})


def labelled_photos(data: Path | None, scratch: Path) -> list[tuple[str, Path]]:
    """Classes and files, shuffled. The photo sets' `val` is left out, since settings were chosen on it."""
    if data is None:
        return [(f"class {number % 4}", file) for number, file in enumerate(inputs.photos(None, scratch))]
    for name in PHOTO_SETS:
        unpack(data, f"photo-sets-{name}", scratch)
    files = sorted(file for file in scratch.glob("photo-sets/*/*/*/*") if file.parts[-3] != "val")
    random.Random(0).shuffle(files)
    return [(f"{file.parts[-4]} {file.parts[-2]}", file) for file in files]


def lay_out(photos: list[tuple[str, Path]], folder: Path) -> str:
    for number, (label, file) in enumerate(photos):
        (folder / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / label / f"{number}{file.suffix}")
    return folder.name


def tiny_backbone(folder: Path) -> str:
    import timm

    timm.models.save_for_hf(timm.create_model("test_vit"), folder, safe_serialization=True)
    return f"local-dir:{folder}"


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    photos = labelled_photos(None if options.quick else options.data, scratch)
    backbone, size = (tiny_backbone(scratch / "vit"), 160) if options.quick else (options.backbone, 224)
    commands, repeats = Commands(scratch, backbone, size), 1 if options.quick else options.repeats
    trained = min(options.train_photos, len(photos) * 9 // 10)
    first = lay_out(photos[:trained], scratch / "first")
    contenders = {OURS: partial(commands.train, first, cold=True)}
    if "train" in options.rows:
        contenders["timm and scikit-learn"] = partial(
            commands.run, *PEER, "scikit_learn", backbone, size, first
        )
        if options.other:
            contenders["the other tdma-scale"] = partial(commands.train, first, options.other.absolute())
    turns = repeats if "train" in options.rows else 1
    yield timed(f"shard and train, {trained:,} photos, {backbone}", contenders, turns)
    if "again" in options.rows:
        relabelled = [(photos[number + 1][0], file) for number, (_, file) in enumerate(photos[:10])]
        added = [("new", file) for _, file in photos[trained : trained + max(2, trained // 50)]]
        second = lay_out(relabelled + photos[10:trained] + added, scratch / "second")
        work = f"shard and train again, with 10 labels changed and a new class of {len(added)}"
        yield timed(work, {OURS: partial(commands.train, second)}, 1)
    if {"predict", "one"} & set(options.rows):
        yield from predicting(commands, photos[-options.predict_photos :], options.rows, repeats)


def predicting(
    commands: Commands, photos: list[tuple[str, Path]], chosen: list[str], repeats: int
) -> Iterator[Row]:
    model, run = commands.model, commands.run
    run(PROGRAM, "export", model, "fp32.onnx", "--format", "onnx", "--precision", "fp32")
    run(*PEER, "quantize", "fp32.onnx", "int8.onnx")
    peers = {
        "ONNX Runtime, fp32": ("onnx_runtime", "fp32.onnx"),
        "ONNX Runtime, int8": ("onnx_runtime", "int8.onnx"),
    }
    if frozen_peers.has_silent_openvino():
        peers["OpenVINO"] = "openvino", "fp32.onnx"
    jobs = {
        "predict": (f"predict, {len(photos):,} photos", lay_out(photos, commands.folder / "new")),
        "one": ("predict, one photo", str(photos[0][1])),
    }
    for work, path in (job for name, job in jobs.items() if name in chosen):
        contenders = {name: partial(run, *PEER, *peer, model, path) for name, peer in peers.items()}
        yield timed(
            work, {OURS: partial(run, PROGRAM, "predict", model, path, "--csv")} | contenders, repeats
        )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="ours always trains once first")
    parser.add_argument("--backbone", default="vit_small_patch14_dinov2.lvd142m", help="timm's, for `train`")
    parser.add_argument("--train-photos", type=int, default=5000)
    parser.add_argument("--predict-photos", type=int, default=3000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--other", type=Path, help="the tdma-scale of another installation, to time beside")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report(rows(chosen, Path(temporary)), chosen)
