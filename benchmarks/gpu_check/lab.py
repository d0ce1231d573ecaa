"""Where the checks run: their scratch folder, their short run, and the ways to start it."""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check import witness
from benchmarks.gpu_check.outcomes import Failed, Skipped, expect, require
from benchmarks.gpu_check.witness import Seen, Setup

ROOT = Path(__file__).parents[2]
SHORT_RUN = str(Path(__file__).with_name("short_run.yaml"))
PATIENCE = 300  # seconds, after which a process counts as hung

Overrides = Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    output: Path
    seen: Seen


class Lab:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.on_gpu: bool = options.device.type == "cuda"
        self.timings: list[dict[str, Any]] = []
        self._made: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def require_gpu(self) -> None:
        if not self.on_gpu:
            raise Skipped("needs a GPU")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def once[T](self, name: str, make: Callable[[], T]) -> T:
        """What several checks need is made by the first, while the others wait. It is not tried twice."""
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._made:
                self._made[name] = None
                self._made[name] = make()
            made: T | None = self._made[name]
        if made is None:
            raise Failed(f"it needs {name}, which failed in another check")
        return made

    def inputs(self) -> Overrides:
        """The short run's dataset, and a text encoder that needs no download."""
        require("accelerate", "timm", "transformers")

        def make() -> Overrides:
            from benchmarks import inputs
            from benchmarks.gpu_check.pictures import awkward_jpegs

            encoder = inputs.offline_encoder(self.new_folder())
            return {"data.root": self.shard(awkward_jpegs(self.new_folder())), "text.encoder": encoder}

        return self.once("the short run's inputs", make)

    def shard(self, images: Path) -> str:
        from tdma_scale.shards.write.sharding import shard_dataset

        dataset = self.new_folder() / "dataset"
        shard_dataset(images, dataset, workers=1)
        return str(dataset)

    def reference(self, shared: Overrides) -> Trial:
        """The eager fp32 run in one process."""
        self.inputs()  # a missing package skips each check, and is no failure of the run
        return self.once(f"the reference run {dict(shared)}", lambda: self.train(shared, inspect=True))

    def train(
        self,
        overrides: Overrides,
        *,
        recipe: str = SHORT_RUN,
        launcher: Sequence[str] = (),
        output: Path | None = None,
        environment: Mapping[str, str] | None = None,
        **setup: Any,
    ) -> Trial:
        """One attempt, which must succeed unless it is told to stop. `setup` holds fields of `Setup`."""
        folder = self.new_folder()
        output = output or folder / "run"
        settings = {**self.inputs(), **overrides, "output": str(output)}
        arguments = [recipe, *(f"{key}={json.dumps(value)}" for key, value in settings.items())]
        (folder / "setup.json").write_text(json.dumps(asdict(Setup(arguments, **setup))))
        # A GPU's errors outlive a run, so there each has its own process. A CPU is spared their imports.
        if self.on_gpu or launcher:
            status, printed = python([*launcher, "-m", witness.__name__, str(folder)], environment)
        else:
            status, printed = _in_this_process(folder)
        ended_as_told = bool(status) == bool(setup.get("stop_after")) and (folder / "seen.pt").exists()
        expect(ended_as_told, f"the trainer's exit status was {status}\n{tail(printed)}")
        return Trial(output, Seen(**torch.load(folder / "seen.pt", map_location="cpu")))


def python(arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> tuple[int, str]:
    """The exit status of this Python with these arguments, and all that it printed."""
    # Many run at once, so none may take every core.
    threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    variables = {**threads, **os.environ, **(environment or {})}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=variables, stdout=log, stderr=log
        )
        hung = not _ends(process, PATIENCE)
        if hung:
            process.terminate()  # first, so that a launcher ends its ranks
            if not _ends(process, 40):
                process.kill()
        log.seek(0)
        if hung:
            raise Failed(f"it had not ended after {PATIENCE} s\n{tail(log.read())}")
        return process.returncode, log.read()


def tail(printed: str) -> str:
    return "\n".join(printed.splitlines()[-80:])


def _ends(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _in_this_process(folder: Path) -> tuple[Any, str]:
    status, printed = None, io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        try:
            witness.train(folder)
        except SystemExit as end:
            status = end.code
    return status, printed.getvalue()
