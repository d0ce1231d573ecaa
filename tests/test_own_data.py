"""Pictures that a careless pipeline turns into noise, from the user's folder to the predictions."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tdma_scale.cli.checking import evaluate
from tdma_scale.cli.models import predict
from tdma_scale.cli.sharding import shard
from tdma_scale.cli.training import train

SHAPES = ("disc", "cross")
# How the pictures become the model's input stays as the recipe has it.
TINY = [
    "report=false",
    "data.image_size=48",
    "model.backbone=convnet",
    "model.pretrained=false",
    "model.options={widths: [16, 64], pools: 2}",
]


def shape(name, side, random):
    """A mask of the shape, at some size and place."""
    mask = Image.new("L", (side, side))
    draw, size = ImageDraw.Draw(mask), round(side * random.uniform(0.6, 0.8))
    left, top = random.integers(0, side - size, 2).tolist()
    if name == "disc":
        draw.ellipse((left, top, left + size, top + size), fill=255)
    else:
        draw.line((left, top, left + size, top + size), fill=255, width=size // 8)
        draw.line((left, top + size, left + size, top), fill=255, width=size // 8)
    return mask


def at_either_end(name, side, random):
    """Wide or tall, and a centre crop holds none of the object."""
    picture = Image.fromarray(random.integers(60, 100, (side, 3 * side), np.uint8))
    picture.paste(220, (2 * side * int(random.integers(2)), 0), shape(name, side, random))
    return picture.transpose(Image.Transpose.ROTATE_90) if random.integers(2) else picture


def ten_bit(name, side, random):
    """The top 8 of the file's 16 bits are the same in the object and around it."""
    values = random.integers(770, 830, (side, side)) + 190 * (np.asarray(shape(name, side, random)) > 0)
    return Image.fromarray(values.astype(np.uint16))


@pytest.mark.parametrize("draw", [at_either_end, ten_bit])
def test_the_model_sees_what_tells_the_classes_apart(draw, tmp_path, capsys):
    random = np.random.default_rng(0)
    for split, counts in {"train": (30, 14), "test": (20, 20)}.items():
        for name, count in zip(SHAPES, counts, strict=True):
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                draw(name, 32, random).save(folder / f"{number}.png")
    dataset, model = tmp_path / "dataset", tmp_path / "run/head"
    shard(tmp_path / "photos", dataset, workers=1)
    places = [f"data.root={dataset}", f"output={model.parent}"]
    train("finetune.yaml", [*places, *TINY])
    assert json.loads((model / "result.json").read_text())["scores"]["all"] >= 95

    capsys.readouterr()
    evaluate(model, str(dataset), as_json=True)
    assert json.loads(capsys.readouterr().out)["all"] >= 95
    predict(model, [tmp_path / "photos/test"], as_json=True)
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == 40
    assert sum(row["labels"][0] == Path(row["path"]).parent.name for row in rows) >= 38
