"""Backbones for images of about 32 pixels, which ImageNet's stems would shrink at once to nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.kernels.cpu.convolution import winograd_convolution, winograd_pays

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


class WinogradConv2d(nn.Conv2d):
    """Quicker to train on a CPU, where its shape allows. Otherwise it is the plain layer, as exports need."""

    def forward(self, maps: Tensor) -> Tensor:
        shape = self.kernel_size, self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        fits = shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and self.bias is None
        eager_training = self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if fits and eager_training and winograd_pays(maps):
            return winograd_convolution(maps, self.weight)
        return super().forward(maps)


def _convolution(
    inputs: int, outputs: int, activation: str = "relu", *, pool: bool = False, side: int = 3
) -> nn.Sequential:
    # Pooling first leaves the norm and the activation a quarter of the pixels.
    return nn.Sequential(
        WinogradConv2d(inputs, outputs, side, padding=side // 2, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        _ACTIVATIONS[activation](inplace=True),
    )


class ConvStage(nn.Module):
    """A convolution that halves the image, then residual pairs of convolutions."""

    def __init__(self, inputs: int, outputs: int, residuals: int, pool: bool, activation: str) -> None:
        super().__init__()
        self.entry = _convolution(inputs, outputs, activation, pool=pool)
        self.residuals = nn.ModuleList(
            nn.Sequential(*(_convolution(outputs, outputs, activation) for _ in range(2)))
            for _ in range(residuals)
        )

    def forward(self, maps: Tensor) -> Tensor:
        hidden: Tensor = self.entry(maps)
        for residual in self.residuals:
            hidden = hidden + residual(hidden)
        return hidden


@register.backbone("convnet")
class ConvNet(nn.Module):
    """A plain net that trains in minutes on a CPU. The first `pools` stages halve the image.

    With `features`, a last 1×1 convolution gives that many, for a ninth of the cost of one more stage.
    Several `experts` share the first `shared` stages, and each has the rest to itself. Their features stand
    side by side, divided by their number, so that a linear head gives the mean of their votes.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256),
        residuals: Sequence[int] = (),
        pools: int = 3,
        features: int = 0,
        activation: str = "relu",
        experts: int = 1,
        shared: int = 2,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise UserError(f"The activation of convnet is {' or '.join(_ACTIVATIONS)}, not {activation!r}.")
        if experts < 1 or (experts > 1 and not 0 < shared < len(widths)):
            raise UserError("convnet needs one expert, or several that share some stages but not all.")
        counts, inputs = [*residuals, *[0] * len(widths)], (3, *widths)

        def stages(depths: range) -> nn.Sequential:
            return nn.Sequential(
                *(ConvStage(inputs[at], widths[at], counts[at], at < pools, activation) for at in depths)
            )

        def widening() -> nn.Module:
            return _convolution(widths[-1], features, activation, side=1) if features else nn.Identity()

        trunk = shared if experts > 1 else len(widths)
        self.num_features, self.feature_runs = experts * (features or widths[-1]), experts
        self.feature_info = [{"module": f"stages.{depth}"} for depth in range(trunk)]
        self.stages = stages(range(trunk))
        self.widening = widening() if experts == 1 else nn.Identity()
        self.experts = nn.ModuleList(
            stages(range(trunk, len(widths))).append(widening()) for _ in range(experts if experts > 1 else 0)
        )

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.widening(self.stages(images))
        if not self.experts:
            return maps.mean((2, 3))
        return torch.cat([expert(maps).mean((2, 3)) for expert in self.experts], 1) / len(self.experts)


class BasicBlock(nn.Module):
    """Where it widens, its shortcut takes every other pixel and pads with zeros, and so has no weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.added = outputs // inputs, (outputs - inputs) // 2
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, self.stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, maps: Tensor) -> Tensor:
        shortcut = maps
        if self.added:
            shortcut = nn.functional.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        return nn.functional.relu(self.residual(maps) + shortcut)


@register.backbone("resnet32")
class ResNet32(nn.Module):
    """The CIFAR ResNet of He et al. (2016), which most long-tail papers use."""

    def __init__(self) -> None:
        super().__init__()
        self.num_features = 64
        self.feature_info = [{"module": f"stages.{depth}"} for depth in range(3)]
        self.stem = _convolution(3, 16)
        self.stages = nn.Sequential(
            *(
                nn.Sequential(BasicBlock(inputs, width), *(BasicBlock(width, width) for _ in range(4)))
                for inputs, width in ((16, 16), (16, 32), (32, 64))
            )
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.stages(self.stem(images))
        return maps.mean((2, 3))


@register.backbone("resnet18_cifar")
def cifar_resnet18(**options: object) -> nn.Module:
    """ResNet-18 with a 3×3 stem and no pooling after it."""
    import timm

    net: nn.Module = timm.create_model("resnet18", num_classes=0, **{"zero_init_last": False, **options})
    stem = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    net.conv1, net.maxpool = stem, nn.Identity()
    return net
