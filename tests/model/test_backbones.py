"""Backbones of each library: their own features and preprocessing, LoRA and saving."""

import io
import json

import pytest
import timm
import torch
from PIL import Image

from tdma_scale import load_model, register
from tdma_scale.data.preprocessing import Preprocessing, model_pixels
from tdma_scale.data.transforms import normalize
from tdma_scale.errors import UserError
from tdma_scale.methods.stages.lora import add_lora, merge_lora
from tdma_scale.model.backbones.building import create_backbone
from tdma_scale.model.classifier import Classifier, ModelConfig
from tdma_scale.model.folder import save_model
from tdma_scale.shards.format.manifest import ClassName
from tests.images import encoded, picture

PHOTO = encoded(picture(0, (320, 240)))
CLASSES = [ClassName("n1", "ant"), ClassName("b|<c>", "bee"), ClassName("3", "cat")]
TINY_CLIP = ("open_clip:ViT-B-32-quickgelu", {"layers": 1, "width": 64, "patch_size": 8})


def classifier(name, options=None, size=32, pretrained=False, flip_average=False):
    backbone, architecture, style = create_backbone(
        name, pretrained=pretrained, image_size=size, options=options or {}
    )
    preprocessing = Preprocessing(size, style.mean, style.std, style.crop_fraction, style.interpolation)
    return Classifier(
        backbone, ModelConfig(architecture, CLASSES, [500, 30, 2], preprocessing, flip_average)
    ).eval()


def prepared(model):
    pixels = torch.from_numpy(model_pixels(PHOTO, model.config.preprocessing))
    return normalize(pixels.permute(2, 0, 1)[None], model.config.preprocessing)


def from_timm(image):
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    return net(timm.data.create_transform(**timm.data.resolve_model_data_config(net))(image)[None])


def from_open_clip(image):
    import open_clip

    net, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    return net.eval().encode_image(transform(image)[None])


def from_transformers(image):
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained("facebook/dinov2-small")(image, return_tensors="pt")
    return AutoModel.from_pretrained("facebook/dinov2-small")(**inputs).pooler_output


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("resnet18.a1_in1k", from_timm),
        ("ViT-B-32-quickgelu:openai", from_open_clip),
        ("facebook/dinov2-small", from_transformers),
    ],
)
@torch.no_grad()
def test_a_pretrained_backbone_gives_its_librarys_features_and_reloads(name, library, tmp_path):
    model, theirs = classifier(name, size=224, pretrained=True), library(Image.open(io.BytesIO(PHOTO)))
    assert (model.backbone(prepared(model)) - theirs).norm() < 0.01 * theirs.norm()
    save_model(model, tmp_path)
    torch.testing.assert_close(load_model(tmp_path)(prepared(model)), model(prepared(model)))


@pytest.mark.parametrize("backbone", [("test_resnet",), TINY_CLIP, ("facebook/dinov2-small",)])
def test_lora_trains_adapters_only_and_merges_into_the_same_function(backbone):
    model = classifier(*backbone, size=56)
    images, names = prepared(model), list(model.backbone.state_dict())
    before = model(images)
    add_lora(model.backbone, 2)
    trained = {name: value for name, value in model.backbone.named_parameters() if value.requires_grad}
    assert all("lora_" in name for name in trained)
    model.eval()(images).sum().backward()
    torch.optim.SGD(trained.values(), 0.1).step()
    adapted = model(images)
    assert (adapted - before).abs().max() > 3e-4
    merge_lora(model.backbone)
    assert list(model.backbone.state_dict()) == names
    torch.testing.assert_close(model(images), adapted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change", [{"name": "hf-hub:some/where"}, {"options": {"checkpoint_path": "x.pt"}}, {"library": "os"}]
)
def test_a_models_config_cannot_name_code_or_files_to_load(tmp_path, change):
    save_model(classifier("test_resnet"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["architecture"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"No backbone is named|cannot be among|unknown library"):
        load_model(tmp_path)


def test_a_parameter_that_only_training_uses_still_trains():
    @register.backbone("noisy")
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(3)
            self.noise, self.never = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(3))

        def forward(self, images):
            features = self.norm(images.mean((2, 3)))
            return features + self.noise * torch.randn_like(features) if self.training else features

    backbone = create_backbone("noisy", pretrained=False, image_size=8, options={})[0]
    assert {name for name, _ in backbone.named_parameters()} == {"noise", "norm.weight", "norm.bias"}
    assert backbone.norm.num_batches_tracked == 0
