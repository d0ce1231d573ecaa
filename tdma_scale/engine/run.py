"""A run: each stage of a recipe in turn, skipping those that are finished."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tdma_scale.distributed.devices import exact_fp32
from tdma_scale.distributed.processes import Processes
from tdma_scale.distributed.stopping import Stopped, StopRequests
from tdma_scale.engine.launch.joining import choose_dtype, join
from tdma_scale.engine.stages.computed import compute_head, probe_head
from tdma_scale.engine.stages.outcome import Outcome
from tdma_scale.engine.stages.start import Start, check_outside_start, starting_model
from tdma_scale.engine.stages.text import ClassTexts
from tdma_scale.engine.stages.trained import TrainedStage
from tdma_scale.engine.step.optimizer import check_optimizer
from tdma_scale.engine.step.schedule import derive_seed
from tdma_scale.errors import Diverged, UserError
from tdma_scale.inference.reader import Reader
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.stored import PREDICTIONS
from tdma_scale.plugins.files import load_plugins
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.recipe.schema import Recipe
from tdma_scale.report.ownership import refresh_report
from tdma_scale.results.metrics import Scores, scores
from tdma_scale.results.table import print_comparison, print_scores
from tdma_scale.runs import datasets
from tdma_scale.runs.checkpoints import Checkpoint
from tdma_scale.runs.files import RunFiles
from tdma_scale.runs.folder import RunFolder, record_faults
from tdma_scale.runs.journal import Journal, check_trackers
from tdma_scale.runs.record import Record, dataset_record, stage_record
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.images import quiet_decoders
from tdma_scale.terminal import remarks


def run(recipe: Recipe, relatives: Sequence[Path] = (), quiet: bool = False) -> dict[str, Any]:
    """Run a recipe and return its results. A stage that one of the runs in `relatives` has done is copied."""
    load_plugins(recipe.plugin_files)
    check_trackers(recipe)
    with ExitStack() as stack:
        # The caller may be a notebook: its random numbers stay its own, and its mode does not matter.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(exact_fp32())
        stack.enter_context(quiet_decoders())
        processes = join(recipe)
        requests = stack.enter_context(StopRequests())
        stack.enter_context(_explaining_lost_peers())
        dataset, folder = _open_everywhere(recipe, processes), RunFolder(recipe.output_folder)
        stack.callback(folder.release)
        journal = Journal(folder, processes.accelerator)
        stack.callback(journal.close)
        results = _Run(recipe, processes, dataset, folder, journal, requests).all_stages(relatives)
        if processes.is_main and not quiet:
            print_scores(results["stages"])
        processes.on_main(lambda: refresh_report(folder, dataset, wanted=recipe.report))
        return results


class _Run:
    def __init__(
        self,
        recipe: Recipe,
        processes: Processes,
        dataset: Dataset,
        folder: RunFolder,
        journal: Journal,
        requests: StopRequests,
    ) -> None:
        self._processes, self._folder, self._journal, self._requests = processes, folder, journal, requests
        self._dtype, self._manifest = choose_dtype(recipe.precision, processes.device), dataset.manifest
        datasets.check_imbalance(recipe.data, dataset.manifest)
        self._eval_split = datasets.choose_eval_split(recipe.data, dataset.manifest)
        self._dataset_record = dataset_record(dataset.manifest, self._eval_split)
        self._recipe, self._methods = recipe, {name: StageMethods(recipe, name) for name in recipe.stages}
        sources = [plugin.source for methods in self._methods.values() for plugin in methods.plugins()]
        processes.agree(repr(sources), "The plug-ins' source is not the same on every node.")
        fit, self._pending = processes.on_main(self._claim)
        self._recipe = replace(recipe, data=replace(recipe.data, fit=fit))
        features_dir = Path(recipe.data.features_dir).expanduser() if recipe.data.features_dir else None
        self._reader = Reader(
            dataset, processes, recipe.data.workers, recipe.device_batch, features_dir, recipe.precision
        )
        self._texts = ClassTexts(recipe, dataset.manifest.classes, processes)

    def all_stages(self, relatives: Sequence[Path]) -> dict[str, Any]:
        processes, done = self._processes, []
        for name, methods in self._methods.items():
            # Only now is it known what the stages before it have made.
            record = processes.on_main(partial(self._unless_reused, name, relatives))
            if record is not None:
                with self._noting_divergence(name):
                    self._run_stage(methods, record)
            done.append(name)
            if record is not None or len(done) == len(self._methods):
                results = processes.on_main(partial(self._folder.write_results, done))
            if stop := processes.largest_soon(self._requests.pending())():
                raise Stopped(stop)
        return results

    def _claim(self) -> tuple[Any, list[str]]:
        """Take the output folder, and refuse whatever can be refused before any work."""
        recipe, folder, processes = self._recipe, self._folder, self._processes
        zero = processes.engine == "deepspeed" and processes.accelerator.state.deepspeed_plugin.zero_stage > 0
        for name, methods in self._methods.items():
            if not folder.files.is_finished(name):
                check_outside_start(recipe, methods, self._manifest.classes)
                if methods.kind.takes_steps:
                    check_optimizer(methods, partitioned=zero)
        recipe = folder.claim(recipe)
        pending = [
            name
            for name in recipe.stages
            if not folder.check(name, stage_record(recipe, name, self._dataset_record))
        ]
        folder.write_recipe(recipe)
        if pending:
            precision = str(self._dtype).removeprefix("torch.")
            if recipe.precision == "fast" and not any(
                one.kind.trains_backbone for one in self._methods.values()
            ):
                precision = "fast"  # a frozen backbone's is chosen later, by its images
            remarks.print(
                f"{processes.world} × {processes.device.type}, {processes.engine}, {precision}: {folder.path}"
            )
            self._journal.start_trackers(recipe)
        if pending and self._eval_split is None:
            remarks.print("No split to score on. `tdma-scale shard --holdout 0.1` makes one.")
        return recipe.data.fit, pending

    def _unless_reused(self, name: str, relatives: Sequence[Path]) -> Record | None:
        """The stage's record, or None if this run or a relative has finished that very work."""
        record = stage_record(self._recipe, name, self._dataset_record)
        if self._folder.check(name, record):
            self._folder.keep(name, record)
            remarks.print(f"Stage {name} is finished.")
            return None
        for other in map(RunFiles, relatives):
            # A relative has to have recorded every input, and not only to agree on those that it did.
            recorded = other.stage_result(name).get("inputs") if other.is_finished(name) else None
            if recorded == record and not record_faults(other, name, record):
                remarks.print(f"Stage {name} is taken from {other.folder}.")
                self._journal.adopt(name, other)
                self._folder.copy_stage(name, other)
                return None
        return record

    def _run_stage(self, methods: StageMethods, record: Record) -> None:
        processes, name, started = self._processes, methods.name, time.perf_counter()
        start = starting_model(self._recipe, methods, self._manifest, processes)
        if any(self._methods[other].uses_text for other in self._pending):
            self._texts.check(start.model.head.in_features)
        self._pending = []
        reader = self._reader
        if methods.kind.takes_steps:
            outcome = self._train(methods, start, record)
        else:
            processes.on_main(lambda: self._journal.rewind(name, 0))
            if methods.probes:
                seed = derive_seed(self._recipe.seed, name)
                outcome = probe_head(methods, start, reader, self._dtype, self._texts, seed)
            else:
                outcome = compute_head(methods, start, reader, self._dtype)
        seconds, counts = outcome.seconds or time.perf_counter() - started, outcome.model.config.train_counts
        if outcome.probe and processes.is_main:
            print_comparison(outcome.probe.compared)
        predictions, scoring_seconds = reader.evaluate(outcome.model, self._eval_split, final=True)
        known = outcome.known(reader)
        result: dict[str, Any] = {
            "scores": scores(predictions, counts, seconds + scoring_seconds),
            "split": self._eval_split,
            "steps": outcome.steps,
            "processes": processes.world,
            "engine": processes.engine,
            "inputs": record,
        }
        if outcome.probe:
            result["scores"]["cross_validated"] = scores(outcome.probe.answers.fair_only(), counts, seconds)
            result["compared"] = outcome.probe.compared

        def finish() -> None:
            with self._folder.finishing(name, result) as folder:
                outcome.save(folder)
                predictions.save(folder / PREDICTIONS)
                if known is not None:
                    known.save(folder)

        processes.on_main(finish)

    def _train(self, methods: StageMethods, start: Start, record: Record) -> Outcome:
        name, folder, journal = methods.name, self._folder, self._journal
        stage = TrainedStage(self._recipe, methods, start, self._reader, self._dtype)

        def find_checkpoint() -> Checkpoint:
            checkpoint = folder.checkpoints(name).newest() or Checkpoint()
            if checkpoint.step:
                remarks.print(f"Resuming {name} from step {checkpoint.step} of {stage.schedule.steps}.")
            journal.rewind(name, checkpoint.step)
            return replace(checkpoint, inputs=checkpoint.inputs | record)

        def write_checkpoint(checkpoint: Checkpoint) -> None:
            with folder.saving():
                journal.flush()
                folder.checkpoints(name).save(checkpoint, self._recipe.checkpoint.keep)

        try:
            model, state, seconds = stage.run(
                self._processes.on_main(find_checkpoint),
                self._texts,
                self._requests,
                score=self._score,
                write_log=partial(journal.write, name),
                write_checkpoint=write_checkpoint,
            )
        except torch.OutOfMemoryError as error:
            rows = min(stage.most_rows, stage.schedule.batch_size)
            raise UserError(
                f"The GPU ran out of memory in stage {name}, at up to {rows} images a pass. Add "
                f"device_batch={max(2, rows // 2)} or less: the batch stays the same, and the run goes on."
            ) from error
        return Outcome(model, state, stage.schedule.steps, seconds, features=stage.plain_features)

    def _score(self, model: Classifier) -> Scores:
        predictions, seconds = self._reader.evaluate(model, self._eval_split)
        return scores(predictions, model.config.train_counts, seconds)

    @contextmanager
    def _noting_divergence(self, name: str) -> Iterator[None]:
        try:
            yield
        except Diverged:
            if self._processes.is_main:
                self._folder.checkpoints(name).note_divergence()
            raise


def _open_everywhere(recipe: Recipe, processes: Processes) -> Dataset:
    if recipe.data.download != "none":
        # Node by node, since nodes may or may not share the folder.
        for rank in (rank for rank, leads in enumerate(processes.leaders) if leads):
            if rank == processes.rank:
                datasets.download_if_missing(recipe.data)
            processes.gather(None)
    dataset = datasets.recipe_dataset(recipe.data)
    processes.agree(dataset.manifest.to_json(), "data.root is not the same dataset on every node.")
    return dataset


@contextmanager
def _explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if re.search(r"Connection (closed|reset) by peer|Broken pipe|remote process exited", str(error)):
            raise UserError("Another process of this run has ended. The same command goes on.") from error
        raise
