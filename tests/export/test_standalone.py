"""The script beside an ONNX export, in a Python that has nothing but Pillow, NumPy and ONNX Runtime."""

import io
import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import PIL
import pytest
import torch
from PIL import Image

from tdma_scale.data.preprocessing import Preprocessing, model_pixels
from tdma_scale.errors import UserError
from tdma_scale.export import standalone
from tdma_scale.export.exporting import export_model
from tdma_scale.inference.deciding import Rules
from tdma_scale.inference.predicting import Predictor, frozen_here
from tdma_scale.inference.runtime.session import normalized
from tdma_scale.model.stored import Plan
from tdma_scale.probe.familiarity import fit_known
from tests.images import encoded, ordinary_files, picture, write
from tests.inference.models import small_model


def without_torch(folder, *words):
    """The rows that the exported script prints."""
    (site := folder.with_name("site")).mkdir()
    for name in ("PIL", "pillow.libs", "numpy", "numpy.libs", "onnxruntime"):
        (site / name).symlink_to(Path(PIL.__file__).parents[1] / name)
    command = [sys.executable, "-S", folder / "predict.py", *words]
    done = subprocess.run(command, env={"PYTHONPATH": str(site)}, capture_output=True, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on broken EXIF
@pytest.mark.parametrize("window", [None, (700, 4000)])
def test_it_prepares_the_very_pixels_that_predict_does(fit, window):
    settings = Preprocessing(33, interpolation="bicubic", fit=fit, window=window)
    deep = Image.fromarray(np.random.default_rng(0).integers(0, 5000, (41, 29)).astype(np.uint16))
    files = ordinary_files((61, 47)) | ordinary_files((301, 709)) | {"deep": encoded(deep)}
    for name, data in files.items():
        theirs = standalone.prepare(io.BytesIO(data), asdict(settings))
        assert np.array_equal(theirs, normalized(model_pixels(data, settings), settings)), name


@pytest.mark.parametrize(
    ("plan", "asked", "flip"), [("int8", "auto", True), ("auto", "auto", False), ("auto", "int8", False)]
)
def test_it_gives_predicts_rows_with_prior_novelty_and_operating_point(plan, asked, flip, tmp_path, capsys):
    model = small_model(flip_average=flip)
    model.config = replace(model.config, plan=Plan(plan, model.backbone_digest()))
    paths = [
        str(write(tmp_path / f"photos/{seed:02}.png", encoded(picture(seed, (90, 70))))) for seed in range(40)
    ]
    files, labels = [Path(path).read_bytes() for path in paths], np.arange(40) % 3
    network = frozen_here(model).for_scoring("int8" if asked == "int8" else plan, 0)
    rows = network.encode(files, lambda data: model_pixels(data, model.config.preprocessing), flip)
    features = torch.from_numpy(np.stack([row for _, row in rows]))
    known = fit_known(features[:30], labels[:30], np.arange(30))
    with torch.no_grad():
        model.head.weight /= model.head(features).std(0)[:, None]
        model.head.bias -= model.head(features).mean(0)
    rules = Rules([0.3, 0, -0.2], *((2, 0.2) if flip else (None, 0.55)), 0.5, decides=True)
    export_model(model, tmp_path / "out", "onnx", asked, files=files[:9], known=known, rules=rules)
    assert "of 9 real images" in capsys.readouterr().err
    ours = list(Predictor.of_model(model, network, known, rules).predict(paths, 1, {}))
    for litter in ("notes.pdf", ".thumbs/0.png"):
        write(tmp_path / "photos" / litter, b"no image")
    theirs = without_torch(tmp_path / "out", tmp_path / "photos")
    assert [(row["label"], row["answer"]) for row in theirs] == [(row.labels[0], row.answer) for row in ours]
    assert {"unknown", "c" if flip else "unsure"} <= {
        row.answer for row in ours if row.answer != row.labels[0]
    }
    assert [row["score"] for row in theirs] == pytest.approx([row.scores[0] for row in ours], abs=1e-3)
    assert [row["novelty"] for row in theirs] == pytest.approx([row.novelty for row in ours], abs=3e-3)
    session = standalone.Model(tmp_path / "out/model.onnx").session
    assert [part.shape for part in session.run(None, {"images": np.ones((5, 3, 80, 80), "f4")})] == [
        (5, 3),
        (5,),
    ]


def test_joined_backbones_export_to_onnx_alone(tmp_path):
    members = [
        {"backbone": "convnet", "depths": [0.5], "image_size": 24},
        {"backbone": "convnet", "view": "turned"},
    ]
    model = small_model("joined", 32, options={"members": members})
    export_model(model, tmp_path / "model.onnx", "onnx", files=[encoded(picture(0, (40, 30)))])
    images = torch.randn(3, 3, 32, 32)
    logits = standalone.Model(tmp_path / "model.onnx").session.run(None, {"images": images.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="--format onnx"):
        export_model(model, tmp_path / "hub", "timm")
