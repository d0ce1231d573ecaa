"""The model that a run produces: a backbone and a linear head, with what is needed to use them."""

from dataclasses import dataclass

from torch import Tensor, nn

from tdma_scale.data.transforms import Preprocessing
from tdma_scale.model.backbones.building import Architecture, feature_width
from tdma_scale.shards.format.manifest import ClassName


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    classes: list[ClassName]  # in the order of the logits
    train_counts: list[int]
    preprocessing: Preprocessing
    flip_average: bool = False


class Classifier(nn.Module):
    """Normalised images to logits."""

    def __init__(self, backbone: nn.Module, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.head = nn.Linear(feature_width(backbone), len(config.classes))

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        if self.config.flip_average:
            features = (features + self.backbone(images.flip(3))) / 2
        logits: Tensor = self.head(features)
        return logits
