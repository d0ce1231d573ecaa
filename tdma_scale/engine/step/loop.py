"""The step loop that serves every stage: restore, step, log, save."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tdma_scale.data.pipeline import Batch
from tdma_scale.distributed.processes import Processes
from tdma_scale.distributed.stopping import Stopped, StopRequests
from tdma_scale.engine.step.hooks import Hooks
from tdma_scale.engine.step.schedule import Schedule, derive_seed
from tdma_scale.engine.step.stepper import Stepper
from tdma_scale.engine.step.window import Window, is_finite
from tdma_scale.errors import Diverged
from tdma_scale.model.digest import weights_digest
from tdma_scale.results.metrics import Scores
from tdma_scale.runs.checkpoints import Checkpoint, Tensors
from tdma_scale.terminal import progress_bar, remarks

# Seconds that a stop request lets a wait for data, and an evaluation, go on. A launcher kills after 30.
DATA_PATIENCE, EVALUATION_PATIENCE = 3, 15


@dataclass(frozen=True)
class StepLoop:
    name: str
    seed: int
    schedule: Schedule
    stepper: Stepper
    hooks: Hooks
    processes: Processes
    requests: StopRequests
    log_every: int
    save_every: int
    begin_epoch: Callable[[int], None]
    evaluate: Callable[[Tensors], Scores]
    loader_state: Callable[[], Any]
    write_log: Callable[[int, dict[str, Any]], None]  # these two are called on the first rank only
    write_checkpoint: Callable[[Checkpoint], None]

    def run(self, batches: Iterator[Batch], checkpoint: Checkpoint, started: float) -> Checkpoint:
        """Train from `checkpoint` to the stage's end. `started` is when this attempt at the stage began."""
        schedule, processes, requests = self.schedule, self.processes, self.requests
        started -= checkpoint.progress.get("seconds", 0)
        window, first = Window(processes, checkpoint.progress.get("window", {})), checkpoint.step
        shared_stop: Callable[[], int] = int
        with requests.deferred(), progress_bar(processes.is_main) as bar:
            task = bar.add_task(self.name, total=schedule.steps, completed=first)
            for step in range(first, schedule.steps):
                asked = time.perf_counter()
                try:
                    with requests.deferred(DATA_PATIENCE):
                        micro_batches = list(islice(batches, schedule.accumulation))
                except Stopped as starved:
                    if processes.world == 1 and step > first:  # with peers, saving would wait for them
                        self._stop(self._save(checkpoint, step, window, started), requests.pending())
                    raise starved
                window.waiting += time.perf_counter() - asked
                if step == first:
                    self.stepper.restore(micro_batches, checkpoint.optimizer)
                if step == first or step % schedule.steps_per_epoch == 0:
                    self.begin_epoch(step // schedule.steps_per_epoch)
                self._seed_dropout(step)
                self.hooks.before(step)
                window.add(self.stepper.step(micro_batches, schedule.rate_factor(step)))
                self.hooks.after(step)

                taken, last = step + 1, step + 1 == schedule.steps
                if taken % self.log_every == 0 or last or self._evaluation_due(taken):
                    bar.update(task, description=f"{self.name}  loss {self._log(taken, window):.3f}")
                    window = Window(processes, {})
                bar.update(task, completed=taken)
                # A signal may reach one rank only. They compare notes during the next step, not between two.
                stop, shared_stop = shared_stop(), processes.largest_soon(requests.pending())
                if stop or last or processes.world == 1:
                    stop = max(stop, shared_stop())
                if stop or last or taken % self.save_every == 0:
                    checkpoint = self._save(checkpoint, taken, window, started)
                if last and not stop:  # it may have come during the save
                    stop = processes.largest_soon(requests.pending())()
                if stop:
                    self._stop(checkpoint, stop)
        return checkpoint

    def _stop(self, saved: Checkpoint, number: int) -> None:
        said = f"Saved {self.name} at step {saved.step}. The same command goes on."
        self.processes.on_main(lambda: remarks.print(said))
        raise Stopped(number)

    def _seed_dropout(self, step: int) -> None:
        seed, device = derive_seed(self.seed, self.name, step, self.processes.rank), self.processes.device
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def _evaluation_due(self, taken: int) -> bool:
        every = self.schedule.stage.eval_every * self.schedule.steps_per_epoch
        return every > 0 and taken % every == 0

    def _totals(self, taken: int, window: Window) -> dict[str, float]:
        if not is_finite(totals := window.totals()):
            raise self._diverged("loss", taken)
        return totals

    def _log(self, taken: int, window: Window) -> float:
        schedule, sums = self.schedule, self._totals(taken, window)
        images, seconds, waiting = (sums.pop(name) for name in ("images", "seconds", "waiting"))
        values: dict[str, Any] = {
            "epoch": taken / schedule.steps_per_epoch,
            "lr": schedule.stage.lr * schedule.rate_factor(taken - 1),
            **{name: total / images for name, total in sums.items()},
            "images": round(images),
            "images_per_second": images / seconds,
            "data_wait_share": waiting / seconds,
        }
        if self._evaluation_due(taken):
            weights = self.stepper.weights()
            with self.requests.deferred(EVALUATION_PATIENCE):
                scores = self.evaluate(self.processes.on_main(lambda: weights))
            values |= {f"eval_{name}": value for name, value in scores.items() if not isinstance(value, dict)}
        self.processes.on_main(lambda: self.write_log(taken, values))
        return float(values["loss"])

    def _save(self, before: Checkpoint, taken: int, window: Window, started: float) -> Checkpoint:
        progress = {
            "window": self._totals(taken, window),
            "seconds": time.perf_counter() - started,
            "loader": self.loader_state(),
        }
        weights, last = self.stepper.weights(), taken == self.schedule.steps
        checkpoint = replace(
            before,
            step=taken,
            # Ranks' BatchNorm statistics drift apart. The first rank's are the run's.
            weights=self.processes.on_main(lambda: weights) if last else weights,
            optimizer={} if last else self.stepper.optimizer_state(),
            rank_buffers=[] if last else self._rank_buffers(weights),
            progress=progress,
        )

        def write() -> None:
            leaves = tree_leaves([checkpoint.weights, checkpoint.optimizer])
            if not all(leaf.isfinite().all() for leaf in leaves if isinstance(leaf, Tensor)):
                raise self._diverged("model", taken)
            self.write_checkpoint(checkpoint)

        self.processes.on_main(write)
        return checkpoint

    def _rank_buffers(self, weights: Tensors) -> list[Tensors]:
        """A method may keep running values that differ by rank, and that its next step depends on."""
        if self.processes.world == 1:
            return []
        # BatchNorm's statistics differ too, but training does not read them.
        statistics = (".running_mean", ".running_var")
        names = [name for name, _ in self.stepper.objective.named_buffers() if name in weights]
        own = {
            name: weights_digest({name: weights[name]})
            for name in names
            if not (name.startswith("backbone.") and name.endswith(statistics))
        }
        firsts = self.processes.on_main(lambda: own)
        return self.processes.gather({name: weights[name] for name in own if own[name] != firsts[name]})

    def _diverged(self, what: str, taken: int) -> Diverged:
        key = f"stages.{self.name}"
        return Diverged(
            f"The {what} of stage {self.name} turned NaN or infinite by step {taken}. Nothing saved was "
            f"overwritten. Lower {key}.lr, or set its warmup or clip_norm, and the stage starts again."
        )
