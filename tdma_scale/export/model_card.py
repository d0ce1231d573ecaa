"""The README of an exported model."""

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.inference.deciding import Rules
from tdma_scale.model.classifier import ModelConfig
from tdma_scale.results.escaping import markdown_text
from tdma_scale.results.metrics import shot_groups

_USAGE = {
    "timm": """\
import timm
from PIL import Image, ImageOps

model = timm.create_model("local-dir:.", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")
logits = model(transform(image)[None])
print(model.pretrained_cfg["label_names"][logits.argmax()])""",
    "onnx": """\
from predict import Model  # predict.py, in this folder. It needs Pillow, NumPy and ONNX Runtime.

print(Model().predict("photo.jpg"))  # its label, score, novelty and answer""",
}
_NOTES = {
    "timm": "timm's transform does this, apart from the first step.",
    "onnx": "Another resizer gives other pixels, and changes some labels: use `prepare` of `predict.py`.\n"
    "The graph takes `images`, and gives `logits` and, for most models, `novelty`.",
}


def model_card(config: ModelConfig, kind: str, rules: Rules) -> str:
    architecture, preprocessing, counts = config.architecture, config.preprocessing, config.train_counts
    groups = {name: int(members.sum()) for name, members in shot_groups(counts).items()}
    origin = architecture.pretrained_from
    start = f"from the weights {markdown_text(origin)}, whose licence applies" if origin else "from scratch"
    rows = (
        f"| {number} | {markdown_text(name.id)} | {markdown_text(name.text)} | {count} |"
        for number, (name, count) in enumerate(zip(config.classes, counts, strict=True))
    )
    table = "\n".join(rows)
    return f"""\
---
library_name: {kind}
pipeline_tag: image-classification
tags: [image-classification, long-tail, tdma_scale]
---
# An image classifier for {len(counts):,} classes

A {markdown_text(architecture.name)}, trained with tdma_scale {start}, on {sum(counts):,} images.
Of its classes, {groups["many"]:,} had over 100 training images, {groups["medium"]:,} had 20 to 100, and
{groups["few"]:,} had fewer. Expect less of the rarer ones. {_answers(config, rules)}

## Use

```python
{_USAGE[kind]}
```

## Input

{_input(preprocessing)}

{_NOTES[kind]}

## Classes

| logit | id | text | training images |
| ---: | --- | --- | ---: |
{table}
"""


def _answers(config: ModelConfig, rules: Rules) -> str:
    sought = None if rules.sought is None else markdown_text(config.classes[rules.sought].id)
    sentences = {
        "Its logits give every image one of these classes.": True,
        "They include the class prior that was chosen at export.": any(rules.offsets),
        f"The script answers {sought} from a score of {rules.threshold:.3g}.": sought,
        f"The script is unsure below a score of {rules.threshold:.3g}.": rules.threshold and not sought,
        f"Above a novelty of {rules.most_novelty:g}, the script answers unknown.": rules.most_novelty < 1,
    }
    return "\n".join(filter(sentences.get, sentences))


def _input(preprocessing: Preprocessing) -> str:
    size, interpolation = preprocessing.image_size, preprocessing.interpolation
    steps = ["Turn the image upright, as RGB, on white where it is transparent."]
    if preprocessing.window is not None:
        black, white = preprocessing.window
        steps.insert(
            0,
            f"If the image has more than 8 bits, map its values evenly from {black!r} to 0 and from "
            f"{white!r} to 255, and clip and round them.",
        )
    fitting = {
        "crop": f"Resize its short side to {int(size / preprocessing.crop_fraction)} pixels "
        f"({interpolation}), and crop the central {size} × {size}.",
        "squash": f"Resize all of it to {size} × {size} pixels ({interpolation}), whatever its shape.",
        "pad": f"Resize its long side to {size} pixels ({interpolation}), and centre it on a square of "
        f"{size} × {size} in the colour {list(preprocessing.fill)}.",
    }
    scaling = f"Divide by 255, subtract {list(preprocessing.mean)} and divide by {list(preprocessing.std)}."
    return "\n".join(f"1. {step}" for step in [*steps, fitting[preprocessing.fit], scaling])
