"""Backbones for images of about 32 pixels, which ImageNet's stems would shrink at once to nothing."""

from collections.abc import Sequence

from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.errors import UserError

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


def _convolution(
    inputs: int, outputs: int, activation: str = "relu", *, pool: bool = False, side: int = 3
) -> nn.Sequential:
    # Pooling first leaves the norm and the activation a quarter of the pixels.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False),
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
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256),
        residuals: Sequence[int] = (),
        pools: int = 3,
        features: int = 0,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise UserError(f"The activation of convnet is {' or '.join(_ACTIVATIONS)}, not {activation!r}.")
        self.num_features = features or widths[-1]
        self.feature_info = [{"module": f"stages.{depth}"} for depth in range(len(widths))]
        counts = [*residuals, *[0] * len(widths)]
        self.stages = nn.Sequential(
            *(
                ConvStage(inputs, outputs, counts[depth], depth < pools, activation)
                for depth, (inputs, outputs) in enumerate(zip((3, *widths), widths, strict=False))
            )
        )
        self.widening = _convolution(widths[-1], features, activation, side=1) if features else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.widening(self.stages(images))
        return maps.mean((2, 3))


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
