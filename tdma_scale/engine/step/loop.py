"""The step loop that serves every stage: restore, step, log, save."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from tdma_scale.data.pipeline import Batch
from tdma_scale.distributed.stopping import Stopped, StopRequests
from tdma_scale.engine.context import Context
from tdma_scale.engine.step.objective import TOTALS
from tdma_scale.engine.step.schedule import Schedule, derive_seed
from tdma_scale.engine.step.stepper import Stepper, Tensors
from tdma_scale.errors import Diverged
from tdma_scale.results.metrics import Scores
from tdma_scale.runs.checkpoints import Checkpoint
from tdma_scale.terminal import progress_bar, remarks

SECONDS, WAITING = len(TOTALS), len(TOTALS) + 1


class StepLoop:
    def __init__(
        self,
        context: Context,
        name: str,
        schedule: Schedule,
        stepper: Stepper,
        *,
        begin_epoch: Callable[[int], None],
        evaluate: Callable[[Tensors], Scores],
        loader_state: Callable[[], Any],
    ) -> None:
        self._context, self._name, self._schedule, self._stepper = context, name, schedule, stepper
        self._begin_epoch, self._evaluate, self._loader_state = begin_epoch, evaluate, loader_state
        self._processes = context.processes
        # Since the last log line. The sums stay on the device so that no step waits for it.
        self._sums = torch.zeros(len(TOTALS), dtype=torch.float64, device=context.processes.device)
        self._waiting = 0.0
        self._window_start = self._stage_start = time.perf_counter()

    def run(self, batches: Iterator[Batch], checkpoint: Checkpoint, started: float) -> tuple[Tensors, float]:
        """Train from `checkpoint` to the stage's end. Gives the weights, and the seconds of all attempts."""
        recipe, schedule, processes = self._context.recipe, self._schedule, self._processes
        self._stage_start = started - checkpoint.progress.get("seconds", 0)
        with StopRequests() as requests, progress_bar(processes.is_main) as bar:
            task = bar.add_task(self._name, total=schedule.steps, completed=checkpoint.step)
            for step in range(checkpoint.step, schedule.steps):
                asked = time.perf_counter()
                micro_batches = list(islice(batches, schedule.accumulation))
                self._waiting += time.perf_counter() - asked
                if step == checkpoint.step:
                    self._restore(micro_batches, checkpoint)
                if step == checkpoint.step or step % schedule.steps_per_epoch == 0:
                    self._begin_epoch(step // schedule.steps_per_epoch)
                self._seed_dropout(step)
                self._sums += self._stepper.step(micro_batches, schedule.rate_factor(step))

                taken = step + 1
                if taken % recipe.log_every == 0 or taken == schedule.steps or self._evaluation_due(taken):
                    bar.update(task, description=f"{self._name}  loss {self._log(taken):.3f}")
                bar.update(task, completed=taken)
                # A signal reaches one node, or reaches the ranks at different steps.
                stop = processes.largest(requests.pending())
                if stop or taken % recipe.checkpoint.every_steps == 0 or taken == schedule.steps:
                    saved = self._save(taken)
                if stop:
                    if processes.is_main:
                        remarks.print(f"Saved {self._name} at step {taken}. The same command goes on.")
                    raise Stopped(stop)
        return saved.weights, saved.progress["seconds"]

    def _restore(self, first: list[Batch], checkpoint: Checkpoint) -> None:
        self._stepper.restore(first, checkpoint.moments, checkpoint.step)
        self._window_start, self._waiting = time.perf_counter(), 0.0
        if "window" in checkpoint.progress:
            window = checkpoint.progress["window"]
            self._sums += self._processes.is_main * self._sums.new_tensor(window[:SECONDS])
            self._window_start -= window[SECONDS]
            self._waiting = window[WAITING]

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed(self._context.recipe.seed, self._name, step, self._processes.rank)
        torch.default_generator.manual_seed(seed)
        if self._processes.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _evaluation_due(self, taken: int) -> bool:
        every = self._schedule.stage.eval_every * self._schedule.steps_per_epoch
        return every > 0 and taken % every == 0

    def _window(self, taken: int) -> list[float]:
        """All ranks' sums since the last log line, then a rank's mean seconds and seconds of waiting."""
        sums = self._sums.cpu()  # first, so that the clock below includes the device's work
        times = sums.new_tensor([time.perf_counter() - self._window_start, self._waiting])
        window = self._processes.all_reduce_on_host(torch.cat([sums, times / self._processes.world]))
        if not window.isfinite().all():
            raise self._diverged("loss", taken)
        return window.tolist()

    def _log(self, taken: int) -> float:
        schedule, window = self._schedule, self._window(taken)
        sums = dict(zip(TOTALS, window, strict=False))
        images = sums.pop("images")
        if schedule.stage.augment == "none":
            del sums["clean_loss"], sums["augmented_loss"]
        values: dict[str, Any] = {
            "epoch": taken / schedule.steps_per_epoch,
            "lr": schedule.stage.lr * schedule.rate_factor(taken - 1),
            **{name: total / images for name, total in sums.items()},
            "images": round(images),
            "images_per_second": images / window[SECONDS],
            "data_wait_share": window[WAITING] / window[SECONDS],
        }
        if self._evaluation_due(taken):
            values |= {f"eval_{name}": value for name, value in self._evaluate(self._main_weights()).items()}
        self._processes.on_main(lambda: self._context.journal.write(self._name, taken, values))
        self._sums.zero_()
        self._window_start, self._waiting = time.perf_counter(), 0.0
        return float(values["loss"])

    def _main_weights(self) -> Tensors:
        weights = self._stepper.weights()
        return self._processes.on_main(lambda: weights)

    def _save(self, taken: int) -> Checkpoint:
        context = self._context
        progress = {
            "window": self._window(taken),
            "seconds": time.perf_counter() - self._stage_start,
            "loader": self._loader_state(),
        }
        last = taken == self._schedule.steps
        # Ranks' BatchNorm statistics drift apart. The first rank's are the run's.
        weights = self._main_weights() if last else self._stepper.weights()
        checkpoint = Checkpoint(taken, weights, {} if last else self._stepper.moments(), progress)

        def write() -> None:
            if not all(tensor.isfinite().all() for tensor in (weights | checkpoint.moments).values()):
                raise self._diverged("model", taken)
            with context.folder.saving():
                context.journal.flush()
                context.folder.checkpoints(self._name).save(checkpoint, context.recipe.checkpoint.keep)

        self._processes.on_main(write)
        return checkpoint

    def _diverged(self, what: str, taken: int) -> Diverged:
        key = f"stages.{self._name}"
        return Diverged(
            f"The {what} of stage {self._name} turned NaN or infinite by step {taken}. Nothing saved was "
            f"overwritten. Lower {key}.lr, or set its warmup or clip_norm, and the stage starts again."
        )
