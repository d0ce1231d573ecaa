"""`metrics.jsonl` and Accelerate's trackers. Only the first rank writes to them."""

import hashlib
import json
from importlib.util import find_spec
from typing import Any

from tdma_scale.errors import UserError
from tdma_scale.files import flush_to_disk, write_text
from tdma_scale.recipe.loading import settings
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.files import LOG, TRACKING, RunFiles
from tdma_scale.runs.folder import RunFolder
from tdma_scale.shards.read.location import redact


def check_trackers(recipe: Recipe) -> None:
    for name in recipe.trackers:
        if find_spec(name) is None:  # Accelerate would go on without it
            raise UserError(f"tracking: {name} is not installed. Run `pip install {name}`.")


class Journal:
    def __init__(self, folder: RunFolder, accelerator: Any) -> None:
        self._folder, self._accelerator = folder, accelerator
        self._path = folder.path / LOG
        self._steps_before = 0

    def start_trackers(self, recipe: Recipe) -> None:
        if not recipe.trackers:
            return
        config = {key: str(value) for key, _, value in settings(recipe)}
        config["data.root"] = redact(recipe.data.root)
        name = self._folder.path.resolve().name
        # The same folder is the same tracked run, however often it is resumed.
        identity = f"{self._folder.path.resolve()} {self._created()}"
        wandb = {"id": hashlib.sha256(identity.encode()).hexdigest()[:16], "resume": "allow", "name": name}
        self._accelerator.init_trackers(
            "tdma_scale",
            config,
            init_kwargs={
                "wandb": wandb | {"dir": self._folder.path / TRACKING},
                "mlflow": {"run_name": name},
            },
        )

    def rewind(self, stage: str, step: int) -> None:
        """Forget what `stage` logged after `step`, since those steps will be taken again."""
        files = self._folder.files
        kept = [line for line in files.log() if line["stage"] != stage or line["step"] <= step]
        self._rewrite(kept)
        self._steps_before = sum(files.stage_result(name)["steps"] for name in files.finished_stages())

    def adopt(self, stage: str, other: RunFiles) -> None:
        """Take the lines of a stage that another run has done."""
        own = [line for line in self._folder.files.log() if line["stage"] != stage]
        self._rewrite(own + [line for line in other.log() if line["stage"] == stage])

    def write(self, stage: str, step: int, values: dict[str, Any]) -> None:
        line = (json.dumps({"stage": stage, "step": step, **values}) + "\n").encode()
        with self._folder.saving(), self._path.open("ab", buffering=0) as log:
            end = log.tell()
            if log.write(line) < len(line):
                log.truncate(end)
                raise OSError("the disk is full")
        tracked = {f"{stage}/{name}": value for name, value in values.items() if value is not None}
        self._accelerator.log(tracked, step=self._steps_before + step)

    def flush(self) -> None:
        flush_to_disk(self._path)

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()

    def _rewrite(self, lines: list[dict[str, Any]]) -> None:
        with self._folder.saving():
            write_text(self._path, "".join(json.dumps(line) + "\n" for line in lines))

    def _created(self) -> int:
        marker = self._folder.path / TRACKING / ".created"
        if not marker.exists():
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
        return marker.stat().st_mtime_ns
