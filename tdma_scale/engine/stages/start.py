"""The model that a stage starts from: a new one, an earlier stage's, or another run's."""

from dataclasses import replace
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.step.schedule import derive_seed
from tdma_scale.errors import UserError
from tdma_scale.model.backbones.building import create_backbone, rebuild_backbone, stored_weights
from tdma_scale.model.classifier import Classifier, ModelConfig
from tdma_scale.model.folder import load_config, load_model
from tdma_scale.model.heads import set_head
from tdma_scale.model.stored import TRAINING_STATE
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.checkpoints import Tensors
from tdma_scale.runs.record import start_folder
from tdma_scale.shards.format.manifest import ClassName, Manifest
from tdma_scale.terminal import remarks

WHOLE_PICTURE = "squash"  # what data.fit=auto gives a new model


class Start(NamedTuple):
    model: Classifier  # for this dataset's classes
    state: Tensors  # the training state that comes with it
    new_head: bool


def check_outside_start(recipe: Recipe, methods: StageMethods, classes: list[ClassName]) -> None:
    """Another run's model is checked before any work."""
    folder = start_folder(recipe, methods.name)
    if folder is None or methods.stage.start in recipe.stages:
        return
    if not folder.exists():
        stages = ", ".join(recipe.stages)
        raise UserError(
            f"{methods.key}.start is {folder}, which is no folder, nor one of the stages: {stages}."
        )
    config = load_config(folder)
    if (size := config.preprocessing.image_size) != recipe.data.image_size:
        raise UserError(f"{folder} was trained at {size} pixels. Set data.image_size={size}.")
    if methods.kind.needs_trained_head and not {one.id for one in classes} <= {
        one.id for one in config.classes
    }:
        raise UserError(
            f"{methods.key} adjusts the head of {folder}, which lacks some of the dataset's classes."
        )


def starting_model(recipe: Recipe, methods: StageMethods, manifest: Manifest, processes: Processes) -> Start:
    """The first rank reads or downloads it, and sends the others its weights."""
    own = []

    def load() -> tuple[ModelConfig, Tensors, Tensors, Tensors, bool]:
        own.append(start := _load(recipe, methods, manifest))
        backbone = stored_weights(start.model.backbone) if processes.world > 1 else {}
        return start.model.config, backbone, start.model.head.state_dict(), start.state, start.new_head

    config, backbone, head, state, new_head = processes.on_main(load)
    if own:
        return own[0]
    model = Classifier(rebuild_backbone(config.architecture, backbone), config)
    model.head.load_state_dict(head)
    return Start(model, state, new_head)


def _load(recipe: Recipe, methods: StageMethods, manifest: Manifest) -> Start:
    folder, data = start_folder(recipe, methods.name), recipe.data
    if folder is None:
        if methods.freezes_random_backbone:
            remarks.print(
                f"Stage {methods.name} freezes a backbone that was never trained. Expect little of it."
            )
        return Start(_new_model(recipe, manifest), {}, new_head=True)
    model = load_model(folder)
    state = load_file(folder / TRAINING_STATE) if (folder / TRAINING_STATE).exists() else {}
    state.pop("text", None)  # its rows are those of the old classes
    config, before, classes = model.config, model.head, manifest.classes
    model.config = replace(
        config,
        classes=classes,
        train_counts=manifest.split("train").class_counts,
        flip_average=config.flip_average or recipe.model.flip_average,
        preprocessing=replace(
            config.preprocessing,
            crop_fraction=data.crop_fraction or config.preprocessing.crop_fraction,
            fit=_fit(recipe, otherwise=config.preprocessing.fit),
            window=config.preprocessing.window or manifest.window,
        ),
    )
    numbers = {known.id: number for number, known in enumerate(config.classes)}
    torch.manual_seed(derive_seed(recipe.seed, methods.name, "head"))
    model.head = nn.Linear(before.in_features, len(classes))
    keeps_head = all(wanted.id in numbers for wanted in classes) and not methods.kind.new_head
    if keeps_head:
        rows = [numbers[wanted.id] for wanted in classes]
        set_head(model.head, before.weight[rows], before.bias[rows])
        if "log_prior" in state:
            state["log_prior"] = state["log_prior"][rows]
    else:
        state.pop("log_prior", None)
    return Start(model, state, new_head=not keeps_head)


def _new_model(recipe: Recipe, manifest: Manifest) -> Classifier:
    size, train = recipe.data.image_size, manifest.split("train")
    torch.manual_seed(derive_seed(recipe.seed, "model"))
    backbone, architecture, style = create_backbone(
        recipe.model.backbone,
        pretrained=recipe.model.pretrained,
        image_size=size,
        options=recipe.model.options,
    )
    fraction = recipe.data.crop_fraction or train.crop_fraction(size, style.crop_fraction)
    preprocessing = Preprocessing(
        size,
        style.mean,
        style.std,
        fraction,
        style.interpolation,
        _fit(recipe, WHOLE_PICTURE),
        manifest.window,
    )
    config = ModelConfig(
        architecture, manifest.classes, train.class_counts, preprocessing, recipe.model.flip_average
    )
    return Classifier(backbone, config)


def _fit(recipe: Recipe, otherwise: str) -> str:
    """To give a crop's size is to ask for a crop."""
    data = recipe.data
    return data.fit if data.fit != "auto" else "crop" if data.crop_fraction else otherwise
