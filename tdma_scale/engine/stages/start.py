"""The model that a stage starts from: a new one, an earlier stage's, or another run's."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

from tdma_scale.data.transforms import Preprocessing
from tdma_scale.engine.context import Context
from tdma_scale.engine.step.schedule import derive_seed
from tdma_scale.engine.step.stepper import Tensors
from tdma_scale.errors import UserError
from tdma_scale.model.backbones.building import create_backbone
from tdma_scale.model.classifier import Classifier, ModelConfig
from tdma_scale.model.folder import load_config, load_model
from tdma_scale.model.heads import set_head
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.files import TRAINING_STATE
from tdma_scale.shards.format.manifest import ClassName
from tdma_scale.terminal import remarks


class Start(NamedTuple):
    model: Classifier  # for this dataset's classes
    state: Tensors  # the training state that comes with it
    new_head: bool


def outside_start(recipe: Recipe, name: str) -> Path | None:
    """The folder of another run's model that the stage starts from, if it does."""
    start = recipe.stages[name].start
    return None if start in (None, "none", *recipe.stages) else Path(str(start)).expanduser()


def check_outside_start(recipe: Recipe, name: str, folder: Path, classes: list[ClassName]) -> None:
    if not folder.exists():
        stages = ", ".join(recipe.stages)
        raise UserError(
            f"stages.{name}.start is {folder}, which is no folder, nor one of the stages: {stages}."
        )
    config = load_config(folder)
    if (size := config.preprocessing.image_size) != recipe.data.image_size:
        raise UserError(f"{folder} was trained at {size} pixels. Set data.image_size={size}.")
    if recipe.stages[name].adjusts_head and not {one.id for one in classes} <= {
        one.id for one in config.classes
    }:
        raise UserError(
            f"stages.{name} adjusts the head of {folder}, which lacks some of the dataset's classes."
        )


def starting_model(context: Context, name: str) -> Start:
    recipe, stage = context.recipe, context.recipe.stages[name]
    if stage.start == "none":
        if recipe.freezes_random_backbone(name):
            remarks.print(f"Stage {name} freezes a backbone that was never trained. Expect little of it.")
        return Start(_new_model(context), {}, new_head=True)
    folder = outside_start(recipe, name) or context.folder.path / str(stage.start)
    model = load_model(folder)
    state = load_file(folder / TRAINING_STATE) if (folder / TRAINING_STATE).exists() else {}
    preprocessing = model.config.preprocessing
    model.config = replace(
        model.config,
        preprocessing=replace(
            preprocessing, crop_fraction=recipe.data.crop_fraction or preprocessing.crop_fraction
        ),
        flip_average=model.config.flip_average or recipe.model.flip_average,
    )
    classes = context.reader.dataset.manifest.classes
    numbers = {known.id: number for number, known in enumerate(model.config.classes)}
    before, model.config = (
        model.head,
        replace(model.config, classes=classes, train_counts=context.train_counts),
    )
    torch.manual_seed(derive_seed(recipe.seed, name, "head"))
    model.head = nn.Linear(before.in_features, len(classes))
    knows_all = all(wanted.id in numbers for wanted in classes)
    keeps_head = knows_all and stage.train != "classifier"
    if keeps_head:
        rows = [numbers[wanted.id] for wanted in classes]
        set_head(model.head, before.weight[rows], before.bias[rows])
        if "log_prior" in state:
            state["log_prior"] = state["log_prior"][rows]
    return Start(model, state, new_head=not keeps_head)


def _new_model(context: Context) -> Classifier:
    recipe, manifest = context.recipe, context.reader.dataset.manifest
    size = recipe.data.image_size
    torch.manual_seed(derive_seed(recipe.seed, "model"))
    backbone, architecture, style = create_backbone(
        recipe.model.backbone,
        pretrained=recipe.model.pretrained,
        image_size=size,
        options=recipe.model.options,
    )
    fraction = recipe.data.crop_fraction or manifest.split("train").crop_fraction(size, style.crop_fraction)
    preprocessing = Preprocessing(size, style.mean, style.std, fraction, style.interpolation)
    flip_average = recipe.model.flip_average
    config = ModelConfig(architecture, manifest.classes, context.train_counts, preprocessing, flip_average)
    return Classifier(backbone, config)
