"""A run: each stage of a recipe in turn, skipping those that are finished."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tdma_scale.distributed.devices import device_batch
from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.context import Context
from tdma_scale.engine.launch.joining import join
from tdma_scale.engine.stages.direct import compute_head
from tdma_scale.engine.stages.start import starting_model
from tdma_scale.engine.stages.text import check_text
from tdma_scale.engine.stages.trained import TrainedStage
from tdma_scale.errors import Diverged, UserError
from tdma_scale.inference.reader import Reader
from tdma_scale.recipe.schema import Recipe
from tdma_scale.results.table import print_scores
from tdma_scale.runs.files import REPORT
from tdma_scale.runs.folder import RunFolder
from tdma_scale.runs.inputs import (
    check_imbalance,
    checksums,
    choose_eval_split,
    download_if_missing,
    recipe_dataset,
)
from tdma_scale.runs.journal import Journal, check_trackers
from tdma_scale.shards.dataset import Dataset
from tdma_scale.terminal import remarks


def run(recipe: Recipe, relatives: Sequence[Path] = (), quiet: bool = False) -> dict[str, Any]:
    """Run a recipe and return its results. A stage that one of the runs in `relatives` has done is copied."""
    check_trackers(recipe)
    processes, dtype = join(recipe)
    dataset = _open_everywhere(recipe, processes)
    check_imbalance(recipe.data, dataset.manifest)
    eval_split = choose_eval_split(recipe.data, dataset.manifest)
    folder = RunFolder(recipe.output_folder)
    features_dir = Path(recipe.data.features_dir).expanduser() if recipe.data.features_dir else None
    reader = Reader(
        dataset, processes, recipe.data.workers, recipe.device_batch, features_dir, recipe.precision
    )
    context = Context(
        recipe, processes, dtype, reader, eval_split, folder, Journal(folder, processes.accelerator)
    )
    try:
        pending = processes.on_main(lambda: _prepare(context, relatives))
        for name in pending:
            with _explaining_failure(context, name):
                _run_stage(context, name, check=pending if name == pending[0] else [])
        return processes.on_main(lambda: _conclude(context, bool(pending), quiet))
    finally:
        context.journal.close()
        folder.release()


def _open_everywhere(recipe: Recipe, processes: Processes) -> Dataset:
    # Node by node, since nodes may or may not share the folder.
    leaders = processes.gather(processes.accelerator.is_local_main_process)
    if recipe.data.download != "none":
        for rank in (rank for rank, leads in enumerate(leaders) if leads):
            if rank == processes.rank:
                download_if_missing(recipe.data)
            processes.gather(None)
    dataset = recipe_dataset(recipe.data)
    processes.agree(dataset.manifest.to_json(), "data.root is not the same dataset on every node.")
    return dataset


def _prepare(context: Context, relatives: Sequence[Path]) -> list[str]:
    """Claim the output folder, and return the stages left to run."""
    recipe, folder, processes = context.recipe, context.folder, context.processes
    finished = folder.claim(recipe, checksums(recipe, context.reader.dataset.manifest, context.eval_split))
    pending = []
    for name in recipe.stages:
        if name in finished:
            remarks.print(f"Stage {name} is finished.")
        elif done := next((other for other in relatives if folder.shares(name, other)), None):
            remarks.print(f"Stage {name} is taken from {done}.")
            context.journal.adopt(name, done)
            folder.copy_stage(name, done / name)
        else:
            pending.append(name)
    if pending:
        precision = str(context.dtype).removeprefix("torch.")
        remarks.print(
            f"{processes.world} × {processes.device.type}, {processes.engine}, {precision}: {folder.path}"
        )
        context.journal.start_trackers(recipe)
    if pending and context.eval_split is None:
        remarks.print("No split to score on. `tdma-scale shard --holdout 0.1` makes one.")
    return pending


@contextmanager
def _explaining_failure(context: Context, name: str) -> Iterator[None]:
    try:
        yield
    except Diverged:
        if context.processes.is_main:
            context.folder.checkpoints(name).note_divergence()
        raise
    except torch.OutOfMemoryError as error:
        recipe = context.recipe
        rows = device_batch(recipe.device_batch, recipe.data.image_size, context.processes.device)
        raise UserError(
            f"The GPU ran out of memory in stage {name}, at up to {rows} images a pass. Add "
            f"device_batch={max(2, rows // 2)} or less: the batch stays the same, and the run goes on."
        ) from error


def _run_stage(context: Context, name: str, check: list[str]) -> None:
    processes = context.processes
    started = time.perf_counter()
    start = processes.on_main(lambda: starting_model(context, name))
    model, state, _ = start
    for other in check:
        check_text(context, other, model.head.in_features)
    if context.recipe.stages[name].takes_steps:
        stage = TrainedStage(context, name, start)
        (state, seconds), steps = stage.run(), stage.schedule.steps
    else:
        state = compute_head(context, name, model, state)
        seconds, steps = time.perf_counter() - started, 0
    predictions, scoring_seconds = context.reader.evaluate(model, context.eval_split)
    result = {
        "scores": predictions.scores(context.train_counts, seconds + scoring_seconds),
        "split": context.eval_split,
        "steps": steps,
        "processes": processes.world,
        "engine": processes.engine,
    }
    processes.on_main(lambda: context.folder.finish_stage(name, model, state, predictions, result))
    processes.on_main(context.folder.write_results)


def _conclude(context: Context, changed: bool, quiet: bool) -> dict[str, Any]:
    results = context.folder.write_results()
    if not quiet:
        print_scores(results["stages"])
    report = context.folder.path / REPORT
    if context.recipe.report and (changed or not report.exists()):
        from tdma_scale.report.gathering import write_report

        with context.folder.saving():
            write_report([context.folder.path], report, context.reader.dataset)
        remarks.print(f"Report: {report}")
    return results
