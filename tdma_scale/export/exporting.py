"""Models that run without this package. Each is loaded back and compared before it is put in place."""

import errno
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from PIL import Image, ImageOps

from tdma_scale.errors import UserError
from tdma_scale.export import standalone
from tdma_scale.export.checking import Exported, Trial
from tdma_scale.export.model_card import model_card
from tdma_scale.files import PARTIAL_SUFFIX
from tdma_scale.inference.deciding import Rules
from tdma_scale.inference.frozen import FrozenBackbone
from tdma_scale.inference.runtime.session import INPUT, onnx_runtime
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.novelty import Known
from tdma_scale.model.stored import QUANTIZED, planned_precision
from tdma_scale.shards.workers import usable_cores
from tdma_scale.terminal import remarks

ONNX_NAME, SCRIPT_NAME = "model.onnx", "predict.py"
MOST_ONNX_BYTES = 2**31 - 2**24


def export_model(
    model: Classifier,
    out: Path,
    kind: str,
    precision: str = "auto",
    *,
    files: Sequence[bytes] = (),
    known: Known | None = None,
    rules: Rules | None = None,
) -> Path:
    """Write a folder with a model card or, if `out` ends in .onnx, that file alone."""
    out, rules = out.expanduser().absolute(), rules or Rules([0.0] * len(model.config.classes))
    one_file = out.suffix.lower() == ".onnx"
    if os.path.lexists(out) and (one_file or not out.is_dir() or any(out.iterdir())):
        raise _taken(out)
    if one_file and kind != "onnx":
        raise UserError(f"A {kind} export is a folder. Pass --format onnx to write {out.name}.")
    if kind != "onnx" and (rules.decides or precision == "int8"):
        raise UserError("timm has no place for int8, an operating point or `unknown`. Use --format onnx.")
    backbone = FrozenBackbone(model, torch.device("cpu"), cores=usable_cores(), workers=usable_cores())
    planned = planned_precision(model.config.plan, backbone.digest, "auto")
    wanted = "fp32" if kind == "timm" else precision
    wanted = planned if wanted != "fp32" and planned in QUANTIZED else wanted
    quantized = backbone.graph(wanted) if wanted in QUANTIZED else None
    if precision == "int8" and quantized is None:
        raise UserError("This backbone has nothing that int8 would speed up. Leave --precision out.")
    exact = backbone.eager(torch.float32)
    alike = (backbone.compiled(wanted) if quantized else None) or exact
    predicts = (backbone.compiled(planned) if planned in QUANTIZED else None) or exact
    out, trial = out.resolve(), Trial(model, rules.offsets, list(files))
    trial.logits(alike)  # which refuses a diverged model
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", out.parent) as scratch:
            folder = Path(scratch, "export")
            folder.mkdir()
            exported = (
                _timm(model, rules, folder)
                if kind == "timm"
                else _onnx(model, quantized, known, rules, folder)
            )
            findings = trial.check(exported, alike, predicts, "int8" if quantized else kind)
            size = sum(path.stat().st_size for path in folder.iterdir())
            (folder / "README.md").write_text(model_card(model.config, kind, rules), encoding="utf-8")
            _put_in_place(folder / ONNX_NAME if one_file else folder, out)
    except OSError as error:
        raise UserError(
            f"Cannot write the export in {out.parent}: {error.strerror or error}. "
            "Make room there, or give another place."
        ) from error
    remarks.print(f"{'int8' if quantized else 'fp32'}, {size / 1e6:,.1f} MB, {findings}")
    return out


def _timm(model: Classifier, rules: Rules, folder: Path) -> Exported:
    from timm.data import create_transform, resolve_model_data_config

    from tdma_scale.export.to_timm import write_timm

    network = write_timm(model, torch.tensor(rules.offsets), folder).requires_grad_(False)
    transform = create_transform(**resolve_model_data_config(network))
    return Exported(
        lambda image: network(torch.from_numpy(image)).numpy(),
        lambda file: transform(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))[None].numpy(),
    )


def _onnx(
    model: Classifier, quantized: bytes | None, known: Known | None, rules: Rules, folder: Path
) -> Exported:
    from tdma_scale.export.to_onnx import onnx_model

    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MOST_ONNX_BYTES:
        raise UserError("This model is past the 2 GB that an ONNX file holds. Use --format timm.")
    (folder / ONNX_NAME).write_bytes(onnx_model(model, quantized, known, rules).SerializeToString())
    shutil.copyfile(standalone.__file__, folder / SCRIPT_NAME)
    session = onnx_runtime().InferenceSession(folder / ONNX_NAME, providers=["CPUExecutionProvider"])
    prepare = partial(standalone.prepare, settings=asdict(model.config.preprocessing))
    return Exported(lambda image: session.run(["logits"], {INPUT: image})[0], prepare)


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
