"""Writing a run's folder. Only the first rank does, so nodes need not share it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tdma_scale.errors import UserError
from tdma_scale.files import PARTIAL_SUFFIX, flush_to_disk, ordinary_mode, write_text
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.folder import save_model
from tdma_scale.recipe.identity import differences, stage_identity
from tdma_scale.recipe.loading import build_recipe, shareable
from tdma_scale.recipe.schema import Recipe
from tdma_scale.results.metrics import Predictions
from tdma_scale.runs import files as names
from tdma_scale.runs.checkpoints import Checkpoints
from tdma_scale.runs.files import RunFiles


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.files = path, RunFiles(path)
        self._lock = FileLock(path / ".lock")

    def claim(self, recipe: Recipe, inputs: dict[str, str]) -> list[str]:
        """Take the folder for this recipe and these inputs' checksums. Returns its finished stages."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is live in {self.path}. Stop it, or set another output.") from None
        if (self.path / names.RECORD).exists():
            recipe, inputs = self._continue(recipe, inputs)
        else:
            self._check_free([names.RECIPE, names.LOG, names.RESULTS, names.REPORT, names.CHECKPOINTS])
        finished = [stage for stage in recipe.stages if self.files.is_finished(stage)]
        self._check_free([stage for stage in recipe.stages if stage not in finished])
        self._clear_leftovers(finished)
        tree = shareable(recipe)
        record = {"format": names.FORMAT, "version": names.VERSION, "inputs": inputs, "recipe": tree}
        write_text(self.path / names.RECORD, json.dumps(record, indent=1) + "\n")
        write_text(self.path / names.RECIPE, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
        return finished

    def release(self) -> None:
        self._lock.release()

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

    def finish_stage(
        self,
        stage: str,
        model: Classifier,
        state: dict[str, Tensor],
        predictions: Predictions,
        result: dict[str, Any],
    ) -> None:
        with self.saving(), self._new_folder(stage) as folder:
            save_model(model, folder)
            with ordinary_mode(path := folder / names.TRAINING_STATE):
                save_file(state, path, metadata={names.FORMAT: str(names.VERSION)})
            predictions.save(folder / names.PREDICTIONS)
            write_text(folder / names.STAGE_RESULT, json.dumps(result, indent=1) + "\n")
        self.checkpoints(stage).prune(keep=0)

    def shares(self, stage: str, other_run: Path) -> bool:
        """Whether another run has finished this very stage, on the same inputs."""
        other = RunFiles(other_run)
        if not other.is_finished(stage):
            return False
        ours, theirs = self.files.record(), other.record()
        one, two = (stage_identity(build_recipe(record["recipe"]), stage) for record in (ours, theirs))
        return one == two and ours["inputs"] == theirs["inputs"]

    def copy_stage(self, stage: str, finished: Path) -> None:
        """Take a stage that another run has finished."""
        with self.saving(), self._new_folder(stage) as folder:
            shutil.copytree(finished, folder, dirs_exist_ok=True)

    def write_results(self) -> dict[str, Any]:
        stages = {stage: self.files.stage_result(stage) for stage in self.files.finished_stages()}
        last = list(stages.values())[-1]
        scores = {stage: result["scores"] for stage, result in stages.items()}
        results = {"version": names.VERSION, "processes": last["processes"], "engine": last["engine"]}
        results["stages"] = scores
        with self.saving():
            write_text(self.path / names.RESULTS, json.dumps(results, indent=1) + "\n")
        return results

    @contextmanager
    def _new_folder(self, stage: str) -> Iterator[Path]:
        temporary = self.path / f".{stage}{PARTIAL_SUFFIX}"
        temporary.mkdir()
        try:
            yield temporary
            for path in (*temporary.iterdir(), temporary):
                flush_to_disk(path)
            temporary.replace(self.path / stage)
            flush_to_disk(self.path)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def _continue(self, recipe: Recipe, inputs: dict[str, str]) -> tuple[Recipe, dict[str, str]]:
        """Refuse what would change work already done, and keep the stages that `recipe` leaves out."""
        record = self.files.record()
        before = build_recipe(record["recipe"])
        finished = self.files.finished_stages()
        for name in before.stages.keys() & recipe.stages.keys():
            if self.checkpoints(name).diverged() and before.stages[name] != recipe.stages[name]:
                self.checkpoints(name).set_aside()
        under_way = [
            name for name in before.stages if name not in finished and self.checkpoints(name).paths()
        ]
        if not finished and not under_way:
            return recipe, inputs
        kept = {
            name: stage
            for name, stage in before.stages.items()
            if name in (*finished, *under_way, *recipe.stages)
        }
        recipe = replace(recipe, stages=kept | recipe.stages)
        held = [name for name in before.stages if name in recipe.stages] if under_way else finished
        changes = differences(before, recipe, held)
        changes += [
            f"{name} is not the same"
            for name, old in record["inputs"].items()
            if inputs.get(name, old) != old
        ]
        if changes:
            listed = "".join(f"\n  {change}" for change in changes)
            raise UserError(
                f"{self.path} holds a run with other settings:{listed}\n"
                "Restore them to go on, add a stage under a new name, or set another output."
            )
        return recipe, record["inputs"] | inputs

    def _check_free(self, entries: list[str]) -> None:
        for path in (self.path / entry for entry in entries):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise UserError(
                    f"{path} is not part of this run and would be overwritten. Set another output."
                )

    def _clear_leftovers(self, finished: list[str]) -> None:
        # safetensors writes through a hidden temporary file of its own.
        leftovers = [*self.path.glob(f".*{PARTIAL_SUFFIX}"), *self.path.glob(f"{names.CHECKPOINTS}/.*")]
        for path in leftovers:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for stage in finished:
            self.checkpoints(stage).prune(keep=0)
