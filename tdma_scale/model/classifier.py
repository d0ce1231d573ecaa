"""The model that a run produces: a backbone and a linear head, with what is needed to use them."""

from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.model.backbones.architecture import Architecture
from tdma_scale.model.backbones.building import feature_width, stored_weights
from tdma_scale.model.backbones.from_joined import Joined
from tdma_scale.model.digest import weights_digest
from tdma_scale.model.stored import Plan
from tdma_scale.shards.format.manifest import ClassName


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    classes: list[ClassName]  # in the order of the logits
    train_counts: list[int]
    preprocessing: Preprocessing
    flip_average: bool = False
    plan: Plan | None = field(default=None, compare=False)


class Classifier(nn.Module):
    """Normalised images to logits."""

    def __init__(self, backbone: nn.Module, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.head = nn.Linear(feature_width(backbone), len(config.classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(images)
        return (features + self.backbone(images.flip(3))) / 2 if self.config.flip_average else features

    def with_members(self, numbers: list[int]) -> "Classifier":
        """Some members of a joined backbone, under a new head."""
        assert isinstance(self.backbone, Joined)
        backbone, architecture = self.backbone.only(numbers, self.config.architecture)
        return Classifier(backbone, replace(self.config, architecture=architecture, plan=None))

    def backbone_digest(self) -> str:
        """Of the weights as they are stored, so that the model's folder gives the same."""
        plugin_source: str = getattr(self.backbone, "plugin_source", "")
        return weights_digest(stored_weights(self.backbone)) + plugin_source
