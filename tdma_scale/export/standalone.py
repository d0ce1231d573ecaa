"""Label images with the model.onnx beside this file: python predict.py IMAGE_OR_FOLDER ...

It needs Pillow, NumPy and ONNX Runtime, and prints one line of JSON for each image.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports to Microsoft
SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif .heic .heif".split()  # noqa: SIM905
GRAPH = Path(__file__).with_name("model.onnx")


def prepare(file: Any, settings: dict[str, Any]) -> Any:
    """An image as the model's input, [1, 3, size, size]. Every rounding is as it was in training."""
    image: Image.Image = Image.open(file)
    size = settings["image_size"]
    if settings["fit"] != "crop" or image.width * image.height > 16_000_000:
        width, height = _resized(*image.size, settings)
        spare = min(image.width / width, image.height / height) / 2
        factor = next((factor for factor in (8, 4, 2) if spare >= factor), 1)
        image.draft(None, (image.width // factor, image.height // factor))  # a large JPEG decodes smaller
    image.load()
    with suppress(Exception):  # broken EXIF counts as none
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        black, white = settings["window"] or ((0, 1) if image.mode == "F" else (127.5, 65407.5))
        levels = (np.nan_to_num(np.asarray(image, np.float64), nan=black) - black) * 255 / (white - black)
        image = Image.fromarray(np.rint(levels.clip(0, 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    width, height = _resized(*image.size, settings)
    image = image.convert("RGB").resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    square = Image.new("RGB", (size, size), tuple(round(255 * value) for value in settings["mean"]))
    square.paste(image, (-round((width - size) / 2), -round((height - size) / 2)))
    mean, std = np.array([settings["mean"], settings["std"]], np.float32)[..., None, None]
    pixels = np.asarray(square).transpose(2, 0, 1).astype(np.float32, order="C")
    return (pixels * (1 / (255 * std)) - mean / std)[None]


def _resized(width: int, height: int, settings: dict[str, Any]) -> tuple[int, int]:
    size, (short, long) = settings["image_size"], sorted((width, height))
    kept = int(size / settings["crop_fraction"])
    short, long = {
        "squash": (size, size),
        "pad": (max(round(size * short / long), 1), size),
        "crop": (kept, int(kept * long / short)),
    }[settings["fit"]]
    return (long, short) if height <= width else (short, long)


class Model:
    def __init__(self, graph: Path = GRAPH) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        stored = self.session.get_modelmeta().custom_metadata_map
        self.settings, self.rules = json.loads(stored["preprocessing"]), json.loads(stored["rules"])
        self.ids = [name["id"] for name in json.loads(stored["classes"])]

    def predict(self, file: Any) -> dict[str, Any]:
        """`label` is the likeliest class, and `answer` is what the exported operating point makes of it."""
        (logits,), *more = self.session.run(None, {"images": prepare(file, self.settings)})
        scores, rules = np.exp(logits - logits.max()), self.rules
        scores, novelty = scores / scores.sum(), round(float(more[0][0]), 3) if more else None
        label = self.ids[scores.argmax()]
        if novelty is not None and novelty > rules["most_novelty"]:
            answer = rules["unknown"]
        elif rules["sought"] is not None:
            answer = self.ids[rules["sought"]] if scores[rules["sought"]] >= rules["threshold"] else label
        else:
            answer = label if scores.max() >= rules["threshold"] else rules["unsure"]
        return {"label": label, "score": round(float(scores.max()), 6), "novelty": novelty, "answer": answer}


def _files(given: Path) -> list[Path]:
    inside = (path for path in sorted(given.rglob("*")) if path.suffix.lower() in SUFFIXES)
    shown = [path for path in inside if "/." not in f"/{path.relative_to(given).as_posix()}"]
    return shown if given.is_dir() else [given]


if __name__ == "__main__":
    model, failed = Model(), False
    for path in (path for given in sys.argv[1:] for path in _files(Path(given))):
        try:
            print(json.dumps({"path": str(path), **model.predict(path)}))
        except Exception as error:  # decoders raise many kinds
            failed = True
            print(f"{path}: {error}", file=sys.stderr)
    sys.exit(failed)
