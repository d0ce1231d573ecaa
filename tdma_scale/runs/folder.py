"""Writing a run's folder. Only the first rank does, so nodes need not share it."""

import json
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from tdma_scale.errors import UserError
from tdma_scale.files import PARTIAL_SUFFIX, flush_to_disk, write_text
from tdma_scale.recipe.loading import shareable
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs import files as names
from tdma_scale.runs.checkpoints import Checkpoints
from tdma_scale.runs.files import RunFiles
from tdma_scale.runs.migration import cropping, migrate
from tdma_scale.runs.record import Record, differences, file_digest

RESULTS_VERSION = 1
_OWN_FILES = (names.RECIPE, names.LOG, names.RESULTS, names.REPORT)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.files = path, RunFiles(path)
        self._lock = FileLock(path / ".tdma-scale.lock")
        self._began_as = names.VERSION

    def claim(self, recipe: Recipe) -> Recipe:
        """Take the folder, and return the recipe as it applies there."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Set output to a folder.")
        self._stored_run()  # before the lock, so that a folder that is refused is left as it was
        with self.saving():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise UserError(
                    f"Another run is live in {self.path}. Stop it, or set another output."
                ) from None
            if run := self._stored_run():
                self._clear_leftovers([*recipe.stages, *run["recipe"]["stages"]])
                self._began_as = run["began_as"] if run["version"] > 1 else 1 if migrate(self.files) else 2
        return cropping(recipe) if self._began_as == 1 else recipe

    def release(self) -> None:
        self._lock.release()

    def write_recipe(self, recipe: Recipe) -> None:
        tree = shareable(recipe)
        run = {"format": names.FORMAT, "version": names.VERSION, "began_as": self._began_as, "recipe": tree}
        with self.saving():
            write_text(self.path / names.RUN, json.dumps(run, indent=1) + "\n")
            write_text(self.path / names.RECIPE, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def check(self, stage: str, record: Record) -> bool:
        """Whether the stage is finished. Work on it that was made from other inputs is refused."""
        if self.files.is_finished(stage):
            self._refuse(stage, record_faults(self.files, stage, record), self.path / stage)
            return True
        self._check_free([stage])
        checkpoints = self.checkpoints(stage)
        if newest := checkpoints.newest():
            faults = differences(newest.inputs, record) if newest.inputs else ["its inputs are unknown"]
            if faults and checkpoints.diverged():
                checkpoints.set_aside()
            else:
                self._refuse(stage, faults, self.path / names.CHECKPOINTS / f"{stage}.*")
        return False

    def keep(self, stage: str, record: Record) -> None:
        """Take a finished stage as this run's. From now on it is held to inputs that it had not recorded."""
        result, folder = self.files.stage_result(stage), self.path / stage
        with self.saving():
            if "files" not in result or record.keys() - result["inputs"].keys():
                _write_result(folder, result | {"inputs": result["inputs"] | record})
            self.checkpoints(stage).prune(keep=0)

    def checkpoints(self, stage: str) -> Checkpoints:
        return Checkpoints(self.path / names.CHECKPOINTS, stage)

    @contextmanager
    def saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write to {self.path}: {error}. What was saved before is intact: "
                "make room, and the same command goes on from there."
            ) from error

    @contextmanager
    def finishing(self, stage: str, result: dict[str, Any]) -> Iterator[Path]:
        """Yield a folder to fill. It becomes the stage's, whole or not at all."""
        temporary = self.path / f".{stage}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
        try:
            with self.saving():
                temporary.mkdir()
                yield temporary
                _write_result(temporary, result)
                for path in (*temporary.iterdir(), temporary):
                    flush_to_disk(path)
                temporary.replace(self.path / stage)
                flush_to_disk(self.path)
                self.checkpoints(stage).prune(keep=0)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def copy_stage(self, stage: str, other: RunFiles) -> None:
        """Take a stage that another run has finished."""
        result = other.stage_result(stage)
        with self.finishing(stage, result) as folder:
            for name in result["files"]:
                shutil.copyfile(other.folder / stage / Path(name).name, folder / Path(name).name)

    def write_results(self, stages: Sequence[str]) -> dict[str, Any]:
        found = {stage: self.files.stage_result(stage) for stage in stages}
        last = found[stages[-1]]
        results = {"version": RESULTS_VERSION, "processes": last["processes"], "engine": last["engine"]}
        results["stages"] = {stage: self.files.scores(stage) for stage in stages}
        with self.saving():
            write_text(self.path / names.RESULTS, json.dumps(results, indent=1) + "\n")
        return results

    def _stored_run(self) -> dict[str, Any] | None:
        if (self.path / names.RUN).exists(follow_symlinks=False):
            return self.files.run()
        self._check_free([*_OWN_FILES, names.CHECKPOINTS])
        return None

    def _refuse(self, stage: str, faults: list[str], place: Path) -> None:
        if faults:
            listed = "".join(f"\n  {fault}" for fault in faults)
            raise UserError(
                f"{self.path} holds work on stage {stage} that was made from other inputs:{listed}\n"
                f"Restore them to go on, delete {place} to do that work again, or set another output."
            )

    def _check_free(self, entries: Sequence[str]) -> None:
        for path in (self.path / entry for entry in entries):
            if path.is_symlink() or path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise UserError(
                    f"{path} is not part of this run and would be overwritten. Set another output."
                )

    def _clear_leftovers(self, stages: list[str]) -> None:
        """Remove what a killed run was writing, which is known by the whole of its temporary name."""
        own = "|".join(map(re.escape, [names.RUN, *_OWN_FILES, *stages]))
        temporary = rf"\.({own})(\.\d{{10}}\.safetensors)?\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}"
        # safetensors writes through a hidden temporary file of its own.
        for folder, pattern in (
            (self.path, temporary),
            (self.path / names.CHECKPOINTS, temporary + r"|\.tmp\w{6}"),
        ):
            for path in folder.glob(".*"):
                if re.fullmatch(pattern, path.name):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def record_faults(files: RunFiles, stage: str, record: Record) -> list[str]:
    """Why a finished stage is not what `record` would give."""
    result = files.stage_result(stage)
    if "inputs" not in result:
        return ["its inputs are unknown"]
    return differences(result["inputs"], record) + [
        f"{stage}/{name} is not the file that the stage saved"
        for name, digest in result.get("files", {}).items()
        if file_digest(files.folder / stage / name) != digest
    ]


def _write_result(folder: Path, result: dict[str, Any]) -> None:
    own = (path for path in sorted(folder.glob("*")) if path.suffix in (".json", ".safetensors"))
    files = result.get("files") or {
        path.name: file_digest(path) for path in own if path.name != names.STAGE_RESULT
    }
    write_text(folder / names.STAGE_RESULT, json.dumps(result | {"files": files}, indent=1) + "\n")
