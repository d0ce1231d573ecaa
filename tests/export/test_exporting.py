"""Exported models give our logits without this package."""

import errno
import io
import json
import os

import pytest
import timm
import torch
from PIL import Image

from tdma_scale.data.preprocessing import Preprocessing, model_pixels
from tdma_scale.errors import UserError
from tdma_scale.export import exporting
from tdma_scale.export.exporting import export_model
from tdma_scale.inference.runtime.session import normalized, open_session
from tests.images import picture, write
from tests.inference.models import small_model
from tests.model.test_backbones import CLASSES, PHOTO, TINY_CLIP, classifier, prepared

TINY_SIGLIP = "open_clip:ViT-B-16-SigLIP2", {}


@pytest.mark.parametrize(
    "backbone", [("test_resnet",), ("test_vit",), ("test_efficientnet",), TINY_CLIP, TINY_SIGLIP]
)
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
    session, images = open_session(tmp_path / "model.onnx"), torch.randn(1, 3, 32, 32)
    wanted = model.head(model.backbone(torch.cat([images, images.flip(3)]))).mean(0, keepdim=True)
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), wanted)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[0] == {
        "id": "n1",
        "text": "ant",
    }


def test_timm_squashes_the_picture_as_we_do(tmp_path):
    model = small_model(size=32, fit="squash")
    export_model(model, tmp_path, "timm")
    net = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    for height in (11, 40, 131):
        photo = picture(height, (40, height))
        ours = torch.from_numpy(
            normalized(model_pixels(photo, model.config.preprocessing), model.config.preprocessing)
        )
        torch.testing.assert_close(transform(photo)[None], ours)


def test_a_window_and_padding_travel_with_onnx_and_timm_refuses_them(tmp_path):
    model = small_model("convnet", 16, options={"widths": [4]}, fit="pad", window=(100, 4000))
    export_model(model, tmp_path / "onnx", "onnx")
    stored = open_session(tmp_path / "onnx/model.onnx").get_modelmeta().custom_metadata_map["preprocessing"]
    assert Preprocessing(**json.loads(stored)) == model.config.preprocessing
    card = (tmp_path / "onnx/README.md").read_text()
    assert "from 100.0 to 0 and from 4000.0 to 255" in card
    assert "long side to 16 pixels" in card
    with pytest.raises(UserError, match="pads its pictures"):
        export_model(small_model(fit="pad"), tmp_path / "hub", "timm")
    with pytest.raises(UserError, match="through a window"):
        export_model(small_model(window=(100, 4000)), tmp_path / "hub", "timm")


def test_a_name_that_is_taken_at_any_time_is_left_alone(tmp_path, monkeypatch):
    model, out = small_model(), tmp_path / "hub"
    (tmp_path / "link.onnx").symlink_to("unmounted")
    with pytest.raises(UserError, match="left alone"):
        export_model(model, tmp_path / "link.onnx", "onnx")
    monkeypatch.setattr(exporting.Trial, "check", lambda *_: write(out / "README.md", b"mine"))
    with pytest.raises(UserError, match="left alone"):
        export_model(model, out, "timm")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["README.md", "hub", "link.onnx"]
    assert (out / "README.md").read_text() == "mine"


def test_a_full_disk_is_named_and_nothing_is_left(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("tdma_scale.export.to_timm.write_weights", full)
    with pytest.raises(UserError, match=f"in {tmp_path}: No space left"):
        export_model(small_model(), tmp_path / "hub", "timm")
    assert not list(tmp_path.iterdir())
