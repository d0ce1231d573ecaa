"""Exported models give our logits without this package."""

import io
import json

import onnxruntime
import pytest
import timm
import torch
from PIL import Image

from tdma_scale.errors import UserError
from tdma_scale.export.exporting import export_model
from tests.model.test_backbones import CLASSES, PHOTO, TINY_CLIP, classifier, prepared


@pytest.mark.parametrize("backbone", [("test_resnet",), ("test_vit",), ("test_efficientnet",), TINY_CLIP])
def test_a_timm_export_gives_our_logits_through_timms_own_preprocessing(backbone, tmp_path):
    model = classifier(*backbone)
    export_model(model, tmp_path / "hub", "timm")
    net = timm.create_model(f"local-dir:{tmp_path / 'hub'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    theirs = net(transform(Image.open(io.BytesIO(PHOTO)))[None])
    torch.testing.assert_close(theirs, model(prepared(model)), atol=1e-5, rtol=0)
    assert net.pretrained_cfg["label_names"] == [name.id for name in CLASSES]
    assert r"| 1 | b\|\<c\> | bee | 30 |" in (tmp_path / "hub/README.md").read_text()
    with pytest.raises(UserError, match="left alone"):
        export_model(model, tmp_path / "hub", "timm")


def test_a_net_that_timm_lacks_exports_to_onnx_with_its_flip_average(tmp_path):
    model = classifier("convnet", {"widths": [4, 8]}, flip_average=True)
    with pytest.raises(UserError, match="--format onnx"):
        export_model(model, tmp_path / "hub", "timm")
    export_model(model, tmp_path / "model.onnx", "onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session, images = onnxruntime.InferenceSession(tmp_path / "model.onnx"), torch.randn(1, 3, 32, 32)
    wanted = model.head(model.backbone(torch.cat([images, images.flip(3)]))).mean(0, keepdim=True)
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), wanted)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[0] == {
        "id": "n1",
        "text": "ant",
    }
