"""Stages that compute the head, without taking steps."""

import inspect
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdma_scale.engine.stages.augmenting import augmented_examples
from tdma_scale.engine.stages.outcome import Outcome
from tdma_scale.engine.stages.start import Start
from tdma_scale.engine.stages.text import ClassTexts
from tdma_scale.engine.stages.tuned_member import with_tuned_member
from tdma_scale.errors import UserError
from tdma_scale.inference.examples import training_examples
from tdma_scale.inference.reader import Reader
from tdma_scale.model.augment import require_equal_widths
from tdma_scale.model.backbones.from_joined import Joined
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.heads import set_head
from tdma_scale.model.stored import Plan
from tdma_scale.probe.fitting import NEVER
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.shards.sources.samples import some
from tdma_scale.terminal import remarks

IMAGES_AT_A_TIME = 1 << 16


def compute_head(methods: StageMethods, start: Start, reader: Reader, dtype: torch.dtype) -> Outcome:
    model, state = start.model, start.state
    asked = inspect.signature(methods.kind.compute).parameters
    if "log_prior" in asked and "log_prior" not in state:
        raise UserError(
            f"{methods.key} needs the prior of {methods.stage.start}. Start from a stage's whole folder."
        )

    def features() -> Iterator[tuple[Tensor, Tensor]]:
        labels = reader.dataset.index("train").label
        for samples in np.split(
            np.arange(len(labels)), range(IMAGES_AT_A_TIME, len(labels), IMAGES_AT_A_TIME)
        ):
            rows = reader.features(model, "train", f"{methods.name}: features", samples, dtype, None)
            yield rows.cpu(), torch.from_numpy(labels[samples]).long()

    offered = {
        "head": model.head,
        "class_counts": torch.tensor(model.config.train_counts, dtype=torch.float32),
        "log_prior": state.get("log_prior"),
        "features": features(),
    }
    weight, bias, *prior = methods.kind.compute(**{name: offered[name] for name in offered if name in asked})
    set_head(model.head, weight, bias)
    return Outcome(model, state | {"log_prior": prior[0] if prior else torch.zeros(len(bias))})


def probe_head(
    methods: StageMethods, start: Start, reader: Reader, dtype: torch.dtype, texts: ClassTexts, seed: int
) -> Outcome:
    model, text = start.model, texts.embeddings()
    if text is not None and texts.settings.projection == "identity":
        first = model.backbone.parts()[0].columns.stop if isinstance(model.backbone, Joined) else None
        require_equal_widths(first or model.head.in_features, text.shape[1])
    examples = training_examples(reader, model, f"{methods.name}: features", dtype)
    examples = replace(examples, text=text, joint=texts.settings.projection == "identity")
    model, examples = with_tuned_member(model, examples, methods, reader, dtype, seed)
    examples = augmented_examples(examples, methods, texts, seed)
    probe = reader.processes.on_main(lambda: methods.kind.compute(examples, seed))
    set_head(model.head, probe.weight, probe.bias)
    state = start.state | {"log_prior": torch.zeros(examples.classes)}
    model, first = _without_unused_members(model)
    if text is not None and examples.joint and not first.start:
        state["text"] = text  # for `audit`
    lost = [name.id for name, bias in zip(model.config.classes, probe.bias, strict=True) if bias == NEVER]
    if lost and reader.processes.is_main:
        remarks.print(f"With no image and no useful name, these classes are never answered: {some(lost)}.")
    unscored = np.setdiff1d(examples.labels, probe.answers.labels[probe.answers.fair])
    if len(unscored) and reader.processes.is_main:
        names = some([model.config.classes[label].id for label in unscored])
        remarks.print(f"Cross-validation cannot score classes of one image or one group: {names}.")
    return Outcome(model, state, probe=probe, features=examples.features[:, first])


def _without_unused_members(model: Classifier) -> tuple[Classifier, slice]:
    """And the columns that the first remaining backbone's output had."""
    if not isinstance(model.backbone, Joined):
        return model, slice(None)
    parts, weight = model.backbone.parts(), model.head.weight
    used = sorted({part.member for part in parts if weight[:, part.columns].any()}) or [0]
    frozen = [number for number, member in enumerate(model.backbone.members) if not member.tuned]
    if not set(used) & set(frozen):  # novelty and `audit` need features that no label has shaped
        used.insert(0, frozen[-1])
    kept, smaller = [part for part in parts if part.member in used], model.with_members(used)
    set_head(smaller.head, torch.cat([weight[:, part.columns] for part in kept], 1), model.head.bias)
    assert model.config.plan is not None
    smaller.config = replace(
        smaller.config, plan=Plan(model.config.plan.precision, smaller.backbone_digest())
    )
    return smaller, kept[0].columns
