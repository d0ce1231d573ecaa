"""Models that run without this package. Each is loaded back and compared before it is put in place."""

import errno
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdma_scale.errors import UserError
from tdma_scale.export.model_card import model_card
from tdma_scale.files import PARTIAL_SUFFIX
from tdma_scale.inference.runtime.session import open_session
from tdma_scale.inference.runtime.translating import traced
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.folder import CONFIG_NAME, WEIGHTS_NAME, write_weights

ONNX_NAME = "model.onnx"
TOLERANCE = 1e-3  # of the largest logit
CROP_MODES = {"crop": "center", "squash": "squash"}  # in timm's words
Network = Callable[[Tensor], Tensor]


def export_model(model: Classifier, out: Path, kind: str) -> Path:
    """Write a folder with a model card or, if `out` ends in .onnx, that file alone."""
    out = out.expanduser().absolute()
    one_file = out.suffix.lower() == ".onnx"
    if os.path.lexists(out) and (one_file or not out.is_dir() or any(out.iterdir())):
        raise _taken(out)
    if one_file and kind != "onnx":
        raise UserError(f"A {kind} export is a folder. Pass --format onnx to write {out.name}.")
    out, images = out.resolve(), _trial_images(model, 3)
    with torch.no_grad():
        logits = model(images)
    if logits.isnan().any():
        raise UserError("The model's outputs are NaN: its training diverged. Train it with a lower lr.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", out.parent) as scratch:
            folder = Path(scratch, "export")
            folder.mkdir()
            exported = {"timm": _write_timm, "onnx": _write_onnx}[kind](model, folder)
            _check_logits(exported, images, logits, kind)
            if not one_file:
                (folder / "README.md").write_text(model_card(model.config, kind), encoding="utf-8")
            elif len(list(folder.iterdir())) > 1:
                raise UserError("This model is too large for a single ONNX file. Give a folder's name.")
            _put_in_place(folder / ONNX_NAME if one_file else folder, out)
    except OSError as error:
        raise UserError(
            f"Cannot write the export in {out.parent}: {error.strerror or error}. "
            "Make room there, or give another place."
        ) from error
    return out


def _put_in_place(written: Path, out: Path) -> None:
    """Something may have taken the name since it was checked. A folder only ever replaces an empty one."""
    try:
        if written.is_file():
            out.touch(exist_ok=False)
        written.replace(out)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise _taken(out) from error
        raise


def _taken(out: Path) -> UserError:
    return UserError(f"{out} exists and is left alone. Delete it, or give another name.")


def _write_timm(model: Classifier, folder: Path) -> Network:
    import timm

    config, architecture, preprocessing = model.config, model.config.architecture, model.config.preprocessing
    obstacles = {
        f"is a {architecture.name}": architecture.library != "timm",
        "averages over flips": config.flip_average,
        # timm's "border" mode rounds the margins otherwise, and so shifts some pictures by a pixel.
        "pads its pictures": preprocessing.fit not in CROP_MODES,
        "reads images of more than 8 bits through a window": preprocessing.window is not None,
    }
    if cause := next(filter(obstacles.get, obstacles), None):
        raise UserError(f"This model {cause}, which timm cannot reproduce. Use --format onnx.")
    options = {key: value for key, value in architecture.options.items() if key != "num_classes"}
    network: Any = timm.create_model(architecture.name, num_classes=len(config.classes), **options)
    weight, bias, weights = model.head.weight, model.head.bias, model.backbone.state_dict()
    if architecture.options["num_classes"]:  # CLIP's projection stands where timm has its classifier
        projection = model.backbone.get_submodule("head")
        weight, bias = weight @ weights.pop("head.weight"), model.head(projection.get_parameter("bias"))
        del weights["head.bias"]
    network.load_state_dict(weights, strict=False)
    _set_classifiers(network, weight, bias)
    write_weights(network.state_dict(), folder / WEIGHTS_NAME)
    settings = {
        **{key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")},
        "num_classes": len(config.classes),
        "input_size": [3, preprocessing.image_size, preprocessing.image_size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_fraction if preprocessing.fit == "crop" else 1.0,
        "crop_mode": CROP_MODES[preprocessing.fit],
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }
    stored = {
        "architecture": architecture.name,
        "num_classes": len(config.classes),
        "num_features": network.num_features,
        "label_names": [name.id for name in config.classes],
        "label_descriptions": {name.id: name.text for name in config.classes},
        "model_args": options,
        "pretrained_cfg": settings,
    }
    (folder / CONFIG_NAME).write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    loaded: nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return loaded.eval()


@torch.no_grad()
def _set_classifiers(network: Any, weight: Tensor, bias: Tensor) -> None:
    """A distilled net has two classifiers, whose outputs it averages."""
    found = network.get_classifier()
    for classifier in found if isinstance(found, tuple) else [found]:
        for layer in classifier.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.numel() == weight.numel():
                layer.weight.copy_(weight.view_as(layer.weight))
                if layer.bias is not None:
                    layer.bias.copy_(bias)


def _write_onnx(model: Classifier, folder: Path) -> Network:
    batch = {0: torch.export.Dim("batch")}
    program = traced(model, _trial_images(model, 2), output_names=["logits"], dynamic_shapes=(batch,))
    config = asdict(model.config)
    program.model.metadata_props.update(
        {key: json.dumps(config[key]) for key in ("classes", "preprocessing")}
    )
    program.save(folder / ONNX_NAME, external_data=False)
    session = open_session(folder / ONNX_NAME)
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _trial_images(model: Classifier, count: int) -> Tensor:
    size = model.config.preprocessing.image_size
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _check_logits(exported: Network, images: Tensor, ours: Tensor, kind: str) -> None:
    difference = (exported(images) - ours).abs().max()
    if not difference <= TOLERANCE * ours.abs().max():
        raise UserError(
            f"As {kind}, this model's logits would differ by {difference:.2g}, so nothing was written. "
            "Try the other format."
        )
