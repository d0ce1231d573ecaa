"""Stages that take steps. A stage only chooses what trains, how samples are drawn and which loss applies."""

import copy
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdma_scale.data.loader import TrainStream
from tdma_scale.data.sampler import Sampler
from tdma_scale.distributed.devices import device_batch, gpu_memory
from tdma_scale.distributed.stopping import StopRequests
from tdma_scale.engine.stages import feeds
from tdma_scale.engine.stages.augmenting import build_augment
from tdma_scale.engine.stages.saved_head import log_prior, save_head, weighted_shares
from tdma_scale.engine.stages.start import Start
from tdma_scale.engine.stages.text import ClassTexts
from tdma_scale.engine.step.hooks import Hooks
from tdma_scale.engine.step.loop import StepLoop
from tdma_scale.engine.step.memory import training_rows
from tdma_scale.engine.step.objective import HeadLoss, Objective
from tdma_scale.engine.step.schedule import Schedule, derive_seed
from tdma_scale.engine.step.stepper import Stepper
from tdma_scale.errors import UserError
from tdma_scale.inference.reader import Reader
from tdma_scale.kernels.op import triton_obstacle
from tdma_scale.methods.mixing import Mixer
from tdma_scale.model.backbones.building import rebuild_backbone
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.encoding import batch_norms
from tdma_scale.model.heads import TrainedHead
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.recipe.schema import Recipe
from tdma_scale.results.metrics import Scores
from tdma_scale.runs.checkpoints import Checkpoint, Tensors
from tdma_scale.terminal import remarks

STEPS_WORTH_COMPILING = 3000


class TrainedStage:
    """The objective takes over the start's weights. A model to score or save is made from its snapshot."""

    def __init__(
        self, recipe: Recipe, methods: StageMethods, start: Start, reader: Reader, dtype: torch.dtype
    ) -> None:
        self._recipe, self._methods, self._start, self._reader, self._dtype = (
            recipe,
            methods,
            start,
            reader,
            dtype,
        )
        self._stage, self._processes = methods.stage, reader.processes
        train = reader.dataset.manifest.split("train")
        self._sampler = Sampler(self._stage.sampler, train.class_counts, self._stage.sampler_options)
        self.plain_features: Tensor | None = None  # of all training images, if it cached them unvaried
        self._images = feeds.image_augment(recipe, methods.name, train)
        self.most_rows = min(self._processes.gather(self._most_rows()))  # ranks must split a batch alike
        self.schedule = Schedule.of(self._stage, train.samples, self._processes.world, self.most_rows)

    def run(
        self,
        checkpoint: Checkpoint,
        texts: ClassTexts,
        requests: StopRequests,
        *,
        score: Callable[[Classifier], Scores],
        write_log: Callable[[int, dict[str, Any]], None],
        write_checkpoint: Callable[[Checkpoint], None],
    ) -> tuple[Classifier, Tensors, float]:
        """The trained model, the training state that goes with it, and the seconds of all attempts."""
        recipe, processes, started = self._recipe, self._processes, time.perf_counter()
        cache, checkpoint = self._cache_features(checkpoint)
        # Features are small, so a whole batch of them goes through at once.
        schedule = replace(self.schedule, accumulation=1) if cache else self.schedule
        objective, blank_head = self._build_objective(cache, texts)
        hooks = Hooks(
            self._methods, objective.to(processes.device), schedule, self._class_counts(), processes.is_main
        )
        classifier = partial(self._classifier, blank_head, objective.loss.criterion, cached=cache is not None)

        def begin_epoch(epoch: int) -> None:
            objective.loss.logit_offset.copy_(self._logit_offset(epoch / schedule.epochs))
            objective.loss.progress.fill_(epoch / schedule.epochs)

        if checkpoint.step < schedule.steps:
            stream = self._open_stream(schedule, checkpoint.progress.get("loader"))
            batches = cache.fill(stream.rows(checkpoint.step)) if cache else stream.batches(checkpoint.step)
            with hooks.replayed(checkpoint.step):
                if checkpoint.step:
                    same_ranks = len(checkpoint.rank_buffers) == processes.world
                    own = checkpoint.rank_buffers[processes.rank] if same_ranks else {}
                    objective.load_state_dict(checkpoint.weights | own)
                stepper = self._stepper(objective, schedule, cache is not None)
            with closing(stepper), closing(batches):
                hooks.whole_weights = stepper.whole_weights
                loop = StepLoop(
                    name=self._methods.name,
                    seed=recipe.seed,
                    schedule=schedule,
                    stepper=stepper,
                    hooks=hooks,
                    processes=processes,
                    requests=requests,
                    log_every=recipe.log_every,
                    save_every=recipe.checkpoint.every_steps,
                    begin_epoch=begin_epoch,
                    evaluate=lambda weights: score(classifier(weights)),
                    loader_state=stream.state,
                    write_log=write_log,
                    write_checkpoint=write_checkpoint,
                )
                checkpoint = loop.run(batches, checkpoint, started)
        else:  # stopped after its last step; what the loss has learned may shape the saved head
            _load_part(objective.loss.criterion, "loss.criterion.", checkpoint.weights)
        last = (schedule.epochs - 1) / schedule.epochs
        taught = weighted_shares(self._sampler.probabilities(last), objective.loss.criterion, last)
        held = log_prior(taught) - self._logit_offset(last)
        state = self._start.state | {"log_prior": held}
        if (projection := checkpoint.weights.get("loss.augment.projection")) is not None:
            state["projection"] = projection
        return classifier(checkpoint.weights), state, checkpoint.progress["seconds"]

    def _most_rows(self) -> int:
        asked, size, device = self._recipe.device_batch, self._recipe.data.image_size, self._processes.device
        if asked or device.type == "cpu":
            return device_batch(asked, size, device)
        return training_rows(
            self._start.model.backbone.to(device).train(), size, self._dtype, gpu_memory(device)
        )

    def _class_counts(self) -> Tensor:
        return torch.tensor(self._sampler.class_counts, dtype=torch.float32)

    def _open_stream(self, schedule: Schedule, state: dict[str, Any] | None = None) -> TrainStream:
        recipe, processes = self._recipe, self._processes
        return TrainStream(
            self._reader.dataset,
            sampler=self._sampler.shares(),
            seed=recipe.seed,
            stage=self._methods.name,
            epochs=schedule.epochs,
            batch_size=schedule.batch_size,
            accumulation=schedule.accumulation,
            placement=processes.placement,
            preprocessing=self._start.model.config.preprocessing,
            augment=self._images,
            workers=processes.workers(recipe.data.workers),
            device=processes.device,
            state=state,
            decode_on_device=recipe.data.decode == "device",
        )

    def _cache_features(self, checkpoint: Checkpoint) -> tuple[feeds.FeatureCache | None, Checkpoint]:
        """The checkpoint comes back with the statistics under which the features were computed."""
        model, methods, labels = self._start.model, self._methods, self._reader.dataset.index("train").label
        by_class = feeds.views_by_class(self._sampler, self.schedule, self._images.varies)
        size = int(by_class @ self._sampler.class_counts) * model.head.in_features * 4
        if not methods.can_cache_features or size > feeds.MOST_CACHED_BYTES:
            if methods.needs_cached_features:
                raise UserError(
                    f"{methods.key} has too many features to cache, which standardize and borrowed need."
                )
            return None, checkpoint
        if self._stage.batch_norm == "update":
            statistics = checkpoint.statistics or feeds.reestimate_batch_norm(
                model.backbone,
                self._open_stream(self.schedule),
                self.schedule,
                len(labels),
                self._processes,
                self._dtype,
            )
            model.backbone.load_state_dict(statistics, strict=False)
            checkpoint = replace(checkpoint, statistics=statistics)
        samples = np.repeat(np.arange(len(labels)), by_class[labels])
        varied = (self._images, derive_seed(self._recipe.seed, "views")) if self._images.varies else None
        features = self._reader.features(
            model, "train", f"{methods.name}: features", samples, self._dtype, varied
        )
        self.plain_features = None if varied else features
        own_labels = torch.from_numpy(labels[samples]).long()
        return feeds.FeatureCache(features, own_labels, by_class[labels], self._processes.device), checkpoint

    def _build_objective(
        self, cache: feeds.FeatureCache | None, texts: ClassTexts
    ) -> tuple[Objective, TrainedHead]:
        """The objective, and a copy of its head from before the kind of stage changed it."""
        methods, stage, model = self._methods, self._stage, self._start.model
        seed, width, backbone = (
            derive_seed(self._recipe.seed, methods.name),
            model.head.in_features,
            model.backbone,
        )
        centre, spread = cache.centre_and_spread() if cache and stage.standardize else (None, 1.0)
        anchor = stage.text_anchor * texts.directions(width) if stage.text_anchor else None
        head = TrainedHead(model.head, anchor=anchor, centre=centre, spread=spread, new=self._start.new_head)
        blank_head = copy.deepcopy(head)
        backbone.cpu().requires_grad_(methods.kind.trains_backbone).train(methods.kind.trains_backbone)
        for norm in batch_norms(backbone):
            norm.train(stage.batch_norm == "update")
        torch.manual_seed(seed)
        methods.kind.prepare(backbone, head)
        augment = build_augment(
            methods,
            texts,
            cache,
            class_counts=self._class_counts(),
            feature_dim=width,
            seed=derive_seed(self._recipe.seed, methods.name, "text"),
            learned=self._start.state.get("projection"),
        )
        torch.manual_seed(derive_seed(seed, "loss"))  # whether or not a text encoder was loaded just now
        criterion = methods.loss.build(
            stage.loss_options,
            class_counts=self._class_counts(),
            feature_dim=width,
            smoothing=stage.smoothing,
            backbone_experts=getattr(backbone, "feature_runs", 1),
        )
        if not isinstance(criterion, nn.Module):
            raise UserError(f"{methods.key}.loss: {stage.loss} must be a subclass of torch.nn.Module.")
        loss = HeadLoss(head, criterion, augment, scale=0.5 if stage.combine == "mean" else 1.0)
        mixer = None if stage.mix == "none" else Mixer(stage.mix, stage.mix_alpha)
        return Objective(nn.Identity() if cache else backbone, loss, mixer, seed, self._dtype), blank_head

    def _stepper(self, objective: Objective, schedule: Schedule, cached: bool) -> Stepper:
        compiled, on_gpu = self._recipe.compile, self._processes.device.type == "cuda"
        if compiled is None:
            compiled = on_gpu and not cached and schedule.steps >= STEPS_WORTH_COMPILING
        if compiled and on_gpu and (obstacle := triton_obstacle()):
            compiled = False
            if self._processes.is_main:
                remarks.print(f"Stage {self._methods.name} is not compiled: {obstacle}.")
        kind = Stepper
        if self._processes.engine == "deepspeed":
            from tdma_scale.engine.step.zero import ZeroStepper

            kind = ZeroStepper
        return kind(objective, self._methods, schedule, self._processes, compiled)

    @torch.no_grad()
    def _classifier(
        self, blank_head: TrainedHead, criterion: nn.Module, weights: Tensors, *, cached: bool
    ) -> Classifier:
        """A plain model with the objective's `weights`."""
        start, kind, head = self._start.model, self._methods.kind, copy.deepcopy(blank_head)
        with torch.enable_grad():  # which building needs, to find the parameters that are never used
            backbone = start.backbone if cached else rebuild_backbone(start.config.architecture)
        kind.prepare(backbone, head)
        _load_part(head, "loss.head.", weights)
        if not cached:
            _load_part(backbone, "backbone.", weights)
        kind.finish(backbone)
        model = Classifier(backbone, start.config).eval()
        save_head(model, *head.linear(), criterion, self._reader)
        return model

    def _logit_offset(self, progress: float) -> Tensor:
        return self._stage.logit_adjustment * log_prior(self._sampler.probabilities(progress))


def _load_part(part: nn.Module, prefix: str, weights: Tensors) -> None:
    part.load_state_dict(
        {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
    )
