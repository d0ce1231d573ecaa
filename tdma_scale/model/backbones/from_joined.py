"""Several backbones side by side, each giving its output and the pooled patches of some of its layers."""

import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdma_scale.errors import UserError
from tdma_scale.model.backbones.architecture import Architecture, InputStyle, Weights
from tdma_scale.model.backbones.building import (
    create_backbone,
    feature_width,
    hidden_layers,
    rebuild_backbone,
    stored_weights,
)

NAME = "joined"
VIEWS = {"plain": (), "mirrored": (3,), "upside_down": (2,), "turned": (2, 3)}  # the axes that are reversed
POOLINGS = ("mean", "spread", "peak")
EPSILON = 1e-6


@dataclass(frozen=True)
class Member:
    architecture: dict[str, Any]
    scale: list[float]  # with `shift`, from the joined backbone's normalisation to the member's own
    shift: list[float]
    view: str
    layers: list[int]  # among its hidden layers
    widths: list[int]  # of its output, then of each of those layers
    tuned: int = 0  # last layers that have learned from the training images


@dataclass(frozen=True)
class Asked:
    """A member as a recipe gives it."""

    backbone: str
    image_size: int | None = None
    view: str = "plain"
    depths: list[float] = field(default_factory=list)  # as shares of its hidden layers
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """Features that belong together: a member's output, or the poolings of one of its layers."""

    name: str
    member: int
    columns: slice
    pooled: bool


class Joined(nn.Module):
    def __init__(self, backbones: list[nn.Module], members: list[Member]) -> None:
        super().__init__()
        self.backbones, self.members = nn.ModuleList(backbones), members
        self.num_features = self.parts()[-1].columns.stop

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(self.backbones, self.members, strict=True)
        return torch.cat([part for backbone, member in pairs for part in _parts(backbone, member, images)], 1)

    def parts(self) -> list[Part]:
        parts, start = [], 0
        for number, member in enumerate(self.members):
            name = f"{number + 1}. {member.architecture['name']}, {member.architecture['image_size']} pixels"
            name += "" if member.view == "plain" else f", {member.view}"
            name += f", last {member.tuned} layers tuned" if member.tuned else ""
            for layer, width in zip([None, *member.layers], member.widths, strict=True):
                end = start + (width if layer is None else len(POOLINGS) * width)
                title = name if layer is None else f"{name}, patches of layer {layer + 1}"
                parts.append(Part(title, number, slice(start, end), layer is not None))
                start = end
        return parts

    def checkpoint_weights(self) -> Weights:
        return {
            f"{number}.{name}": tensor
            for number, backbone in enumerate(self.backbones)
            for name, tensor in stored_weights(backbone).items()
        }

    def only(self, numbers: list[int], architecture: Architecture) -> tuple["Joined", Architecture]:
        """Some of the members, with the same weights."""
        members = [self.members[number] for number in numbers]
        return self._of([self.backbones[number] for number in numbers], members, architecture)

    def with_tuned_copy(
        self, number: int, layers: int, architecture: Architecture
    ) -> tuple["Joined", Architecture]:
        """One more member, which gives its output alone. The caller sets its weights."""
        own = self.members[number]
        members = [*self.members, replace(own, layers=[], widths=own.widths[:1], tuned=layers)]
        return self._of([*self.backbones, copy.deepcopy(self.backbones[number])], members, architecture)

    def _of(
        self, backbones: list[nn.Module], members: list[Member], architecture: Architecture
    ) -> tuple["Joined", Architecture]:
        joined = Joined(backbones, members)
        joined.input_side = self.input_side
        return joined, _described(members, architecture.image_size)


def create(
    name: str, pretrained: bool, image_size: int, options: dict[str, Any]
) -> tuple[nn.Module, Architecture, InputStyle]:
    if options.keys() != {"members"} or not options["members"]:
        raise UserError("A joined backbone takes one option: model.options.members, a list of backbones.")
    backbones, members, styles = [], [], []
    for asked in (Asked(**given) for given in options["members"]):
        if asked.view not in VIEWS or not all(0 < depth <= 1 for depth in asked.depths):
            raise UserError(f"A member's view is one of {', '.join(VIEWS)}, and its depths lie in (0, 1].")
        backbone, architecture, style = create_backbone(
            asked.backbone,
            pretrained=pretrained,
            image_size=asked.image_size or image_size,
            options=asked.options,
        )
        if architecture.library in ("plugin", NAME):
            raise UserError(f"{asked.backbone} cannot be a member of a joined backbone.")
        styles.append(style)
        count = len(hidden_layers(backbone)) if asked.depths else 0
        layers = sorted({max(1, round(depth * count)) - 1 for depth in asked.depths})
        with torch.no_grad():
            _, patches = _tapped(backbone.eval(), layers, torch.zeros(1, 3, *[architecture.image_size] * 2))
        scale = np.divide(styles[0].std, style.std).tolist()
        shift = (np.subtract(styles[0].mean, style.mean) / style.std).tolist()
        widths = [feature_width(backbone), *(one.shape[2] for one in patches)]
        backbones.append(backbone.train())
        members.append(Member(asdict(architecture), scale, shift, asked.view, layers, widths))
    return Joined(backbones, members), _described(members, image_size), styles[0]


def rebuild(architecture: Architecture, weights: Weights | None) -> nn.Module:
    members = [Member(**stored) for stored in architecture.options["members"]]
    backbones = []
    for number, member in enumerate(members):
        prefix = f"{number}."
        own = weights and {
            key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)
        }
        backbones.append(rebuild_backbone(Architecture(**member.architecture), own))
    return Joined(backbones, members)


def _described(members: list[Member], image_size: int) -> Architecture:
    origins = dict.fromkeys(filter(None, (member.architecture["pretrained_from"] for member in members)))
    stored = [asdict(member) for member in members]
    for member in stored:
        if not member["tuned"]:
            del member["tuned"]  # it is part of the key of kept features
    architecture = Architecture(NAME, {"members": stored}, NAME, image_size)
    return replace(architecture, pretrained_from=" and ".join(origins) or None)


def member_input(member: Member, images: Tensor) -> Tensor:
    size = member.architecture["image_size"]
    if size != images.shape[3]:
        images = nn.functional.interpolate(images, (size, size), mode="bilinear", antialias=True)
    scale, shift = (images.new_tensor(values)[:, None, None] for values in (member.scale, member.shift))
    images = images * scale + shift
    return images.flip(axes) if (axes := VIEWS[member.view]) else images


def _parts(backbone: nn.Module, member: Member, images: Tensor) -> list[Tensor]:
    output, layers = _tapped(backbone, member.layers, member_input(member, images))
    parts = [output]
    for patches in layers:
        patches = nn.functional.layer_norm(patches, patches.shape[2:], eps=EPSILON)
        parts += [patches.mean(1), patches.std(1, correction=0), patches.amax(1)]
    return parts


def _tapped(backbone: nn.Module, layers: list[int], images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output, and those layers' patches as [images, patches, width]."""
    states: list[Tensor] = []
    hooks = [
        hidden_layers(backbone)[layer].register_forward_hook(
            # A copy, since the next layer may change it in place.
            lambda _, __, state: states.append((state[0] if isinstance(state, tuple) else state).clone())
        )
        for layer in layers
    ]
    try:
        output = backbone(images)
    finally:
        for hook in hooks:
            hook.remove()
    channels_first = getattr(backbone, "output_fmt", "NCHW") == "NCHW"
    return output, [
        (state.movedim(1, -1) if state.ndim == 4 and channels_first else state).flatten(1, -2)
        for state in states
    ]
