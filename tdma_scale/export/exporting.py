"""Models that run without this package. Each is loaded back and compared before it is put in place."""

import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdma_scale.errors import UserError
from tdma_scale.export.model_card import model_card
from tdma_scale.files import PARTIAL_SUFFIX
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.folder import CONFIG_NAME, WEIGHTS_NAME, write_weights

ONNX_NAME = "model.onnx"
TOLERANCE = 1e-3  # of the largest logit
Network = Callable[[Tensor], Tensor]


def export_model(model: Classifier, out: Path, kind: str) -> Path:
    """Write a folder with a model card or, if `out` ends in .onnx, that file alone."""
    out = out.expanduser().absolute()
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UserError(f"{out} exists and is left alone. Delete it, or give another name.")
    one_file = out.suffix.lower() == ".onnx"
    if one_file and kind != "onnx":
        raise UserError(f"A {kind} export is a folder. Pass --format onnx to write {out.name}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", out.parent) as scratch:
        folder = Path(scratch, "export")
        folder.mkdir()
        _check_logits(model, {"timm": _write_timm, "onnx": _write_onnx}[kind](model, folder), kind)
        if not one_file:
            (folder / "README.md").write_text(model_card(model.config, kind), encoding="utf-8")
            folder.replace(out)
        elif len(list(folder.iterdir())) == 1:
            (folder / ONNX_NAME).replace(out)
        else:
            raise UserError("This model is too large for a single ONNX file. Give a folder's name.")
    return out


def _write_timm(model: Classifier, folder: Path) -> Network:
    import timm

    config, architecture, preprocessing = model.config, model.config.architecture, model.config.preprocessing
    if architecture.library != "timm" or config.flip_average:
        cause = "averages over flips" if architecture.library == "timm" else f"is a {architecture.name}"
        raise UserError(f"This model {cause}, which timm cannot build. Use --format onnx.")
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
        "crop_pct": preprocessing.crop_fraction,
        "crop_mode": "center",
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
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX is not installed. Install this package with its `onnx` extra.")
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (_trial_images(model, 2),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    config = asdict(model.config)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the exporter records stack traces, with this machine's paths
    program.model.metadata_props.update(
        {key: json.dumps(config[key]) for key in ("classes", "preprocessing")}
    )
    program.save(folder / ONNX_NAME, external_data=False)
    session = onnxruntime.InferenceSession(folder / ONNX_NAME, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _trial_images(model: Classifier, count: int) -> Tensor:
    size = model.config.preprocessing.image_size
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _check_logits(model: Classifier, exported: Network, kind: str) -> None:
    images = _trial_images(model, 3)
    ours = model(images)
    difference = (exported(images) - ours).abs().max()
    if not difference <= TOLERANCE * ours.abs().max():
        raise UserError(
            f"As {kind}, this model's logits would differ by {difference:.2g}, so nothing was written. "
            "Try the other format."
        )
