"""Stages that take steps. A stage only chooses what trains, how samples are drawn and which loss applies."""

import math
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from tdma_scale.engine.context import Context
from tdma_scale.engine.stages.feeds import FeatureCache, caches_features, open_stream, reestimate_batch_norm
from tdma_scale.engine.stages.start import Start
from tdma_scale.engine.stages.text import build_anchor, build_augment
from tdma_scale.engine.step.loop import StepLoop
from tdma_scale.engine.step.objective import HeadLoss, Objective
from tdma_scale.engine.step.schedule import Schedule, derive_seed
from tdma_scale.engine.step.stepper import Stepper, Tensors
from tdma_scale.errors import UserError
from tdma_scale.methods.lora import add_lora, merge_lora
from tdma_scale.methods.mixing import Mixer
from tdma_scale.model.encoding import batch_norms
from tdma_scale.model.heads import TrainedHead, set_head
from tdma_scale.model.losses import Criterion
from tdma_scale.results.metrics import Scores
from tdma_scale.runs.checkpoints import Checkpoint
from tdma_scale.shards.sampling.plan import class_probabilities
from tdma_scale.terminal import remarks

STEPS_WORTH_COMPILING = 3000


class TrainedStage:
    def __init__(self, context: Context, name: str, start: Start) -> None:
        self._context, self._name = context, name
        self._model, self._state, self._new_head = start
        self._stage = context.recipe.stages[name]
        # Ranks must agree on the split of a batch, whatever their devices.
        most_rows = min(context.processes.gather(context.reader.most_rows(start.model.config.preprocessing)))
        self.schedule = Schedule.of(
            self._stage, sum(context.train_counts), context.processes.world, most_rows
        )

    def run(self) -> tuple[Tensors, float]:
        """Train the model in place. Returns the training state that goes with it, and the seconds taken."""
        context, name, model, stage = self._context, self._name, self._model, self._stage
        started = time.perf_counter()
        checkpoint = context.processes.on_main(self._find_checkpoint)
        cache = None
        if caches_features(context, name, model, self.schedule):
            if stage.batch_norm == "update":
                reestimate_batch_norm(context, name, model, self.schedule)
            cache = FeatureCache(context, name, model, self.schedule)
        elif stage.needs_cached_features:
            raise UserError(
                f"stages.{name} has too many features to cache, which standardize and borrowed need."
            )
        objective = self._build_objective(cache)
        weights, seconds = checkpoint.weights, checkpoint.progress.get("seconds", 0)
        if weights:
            objective.load_state_dict(weights)
        if checkpoint.step < self.schedule.steps:
            weights, seconds = self._train(objective, checkpoint, cache, started)
        self._adopt(objective, weights)
        if stage.train == "lora":
            merge_lora(model.backbone)
        state = self._state | {
            "log_prior": (1 - stage.logit_adjustment) * self._log_prior(self.schedule.epochs - 1)
        }
        augment = objective.loss.augment
        if augment is not None and augment.projection is not None:
            state["projection"] = augment.projection.detach()
        return state, seconds

    def _find_checkpoint(self) -> Checkpoint:
        checkpoint = self._context.folder.checkpoints(self._name).newest() or Checkpoint(0, {}, {}, {})
        if checkpoint.step:
            remarks.print(f"Resuming {self._name} from step {checkpoint.step} of {self.schedule.steps}.")
        self._context.journal.rewind(self._name, checkpoint.step)
        return checkpoint

    def _build_objective(self, cache: FeatureCache | None) -> Objective:
        recipe, stage, backbone = self._context.recipe, self._stage, self._model.backbone
        seed = derive_seed(recipe.seed, self._name)
        torch.manual_seed(seed)
        backbone.requires_grad_(stage.trains_backbone)
        if stage.train == "lora":
            add_lora(backbone, stage.lora_rank)
        backbone.train(stage.trains_backbone)
        for norm in batch_norms(backbone):
            norm.train(stage.batch_norm == "update")
        head = self._model.head
        centre, spread = cache.centre_and_spread() if cache and stage.standardize else (None, 1.0)
        loss = HeadLoss(
            TrainedHead(
                head,
                scales_only=stage.train == "scales",
                anchor=build_anchor(self._context, self._name, head.in_features),
                centre=centre,
                spread=spread,
                new=self._new_head,
            ),
            Criterion(stage.loss, stage.smoothing),
            build_augment(self._context, self._name, head.in_features, self._state, cache),
            scale=0.5 if stage.combine == "mean" else 1.0,
        )
        mixer = None if stage.mix == "none" else Mixer(stage.mix, stage.mix_alpha)
        return Objective(nn.Identity() if cache else backbone, loss, mixer, seed, self._context.dtype)

    def _train(
        self, objective: Objective, checkpoint: Checkpoint, cache: FeatureCache | None, started: float
    ) -> tuple[Tensors, float]:
        context, name, model, processes = self._context, self._name, self._model, self._context.processes
        # Features are small, so a whole batch of them goes through at once.
        schedule = replace(self.schedule, accumulation=1) if cache else self.schedule
        stream = open_stream(context, name, model, schedule, checkpoint.progress.get("loader"))
        batches = cache.fill(stream.rows(checkpoint.step)) if cache else stream.batches(checkpoint.step)
        compiled = context.recipe.compile
        if compiled is None:
            compiled = (
                processes.device.type == "cuda" and not cache and schedule.steps >= STEPS_WORTH_COMPILING
            )
        rows = math.ceil(schedule.batch_size / (processes.world * schedule.accumulation))

        def begin_epoch(epoch: int) -> None:
            stepper.objective.loss.logit_offset.copy_(self._stage.logit_adjustment * self._log_prior(epoch))

        def evaluate(weights: Tensors) -> Scores:
            self._adopt(objective, weights)
            predictions, seconds = context.reader.evaluate(model, context.eval_split)
            return predictions.scores(context.train_counts, seconds)

        with closing(Stepper(objective, schedule, processes, rows, compiled)) as stepper, closing(batches):
            loop = StepLoop(
                context,
                name,
                schedule,
                stepper,
                begin_epoch=begin_epoch,
                evaluate=evaluate,
                loader_state=stream.state,
            )
            return loop.run(batches, checkpoint, started)

    def _adopt(self, objective: Objective, weights: Tensors) -> None:
        """Put trained weights into the model, whose backbone the untrained `objective` shares."""
        objective.load_state_dict(weights)
        set_head(self._model.head, *objective.loss.head.linear())

    def _log_prior(self, epoch: int) -> Tensor:
        """How much more often than an even share the sampler draws each class, as a logarithm."""
        progress = epoch / self.schedule.epochs
        prior = class_probabilities(self._context.train_counts, self._stage.sampler, progress)
        drawn = prior > 0
        # A class without images counts as a common one, so that no adjustment ever favours it.
        return torch.from_numpy(np.log(np.where(drawn, prior, prior.max()) * drawn.sum())).float()
