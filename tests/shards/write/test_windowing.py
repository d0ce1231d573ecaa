import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from imagecodecs import png_encode

from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.images import open_upright_rgb
from tdma_scale.shards.write.adopting import index_shards
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, picture, tiff, write

LEVELS = [np.asarray(picture(seed, (60, 48)))[..., 0].astype(np.int64) for seed in range(12)]


def folders(root, files):
    for number, data in enumerate(files):
        write(root / "ab"[number % 2] / f"{number}.tif", data)
    return root


def shard(root, files, **options):
    return shard_dataset(folders(root / "source", files), root / "dataset", workers=1, **options)


def seen(folder, split="train"):
    dataset = open_dataset(folder)
    return {
        int(Path(path).stem): np.asarray(open_upright_rgb(dataset.read(split, row), dataset.manifest.window))
        for row, path in enumerate(dataset.origins(split).paths)
    }


@pytest.mark.parametrize("short_side", [None, 24])
@pytest.mark.parametrize(
    "encode",
    [
        lambda levels: png_encode((16 * levels).astype("u2")),
        lambda levels: png_encode(np.dstack([4 * levels] * 3).astype("u2")),
        lambda levels: tiff((7000 + levels).astype("u2")),
        lambda levels: tiff((8 * levels - 1024).astype("i2")),
        lambda levels: tiff(293 + levels / 50),
    ],
    ids=["twelve-bit", "ten-bit colour", "thermal", "signed", "kelvin"],
)
def test_the_model_sees_the_contrast_that_8_bits_had(tmp_path, encode, short_side):
    shard(tmp_path / "deep", map(encode, LEVELS), short_side=short_side)
    shard(tmp_path / "plain", (png_encode(levels.astype("u1")) for levels in LEVELS), short_side=short_side)
    deep, plain = seen(tmp_path / "deep/dataset"), seen(tmp_path / "plain/dataset")
    assert len(deep) == 12
    assert all((deep[number] == plain[number]).all() for number in plain)
    assert json.loads((tmp_path / "deep/dataset/manifest.json").read_text())["version"] == 2
    assert json.loads((tmp_path / "plain/dataset/manifest.json").read_text())["version"] == 1


def spoilt(levels, where, value):
    values = (7000 + levels).astype("f4")
    values[where] = value
    return values


SPECKS = np.random.default_rng(0).random((48, 60)) < 0.01


@pytest.mark.parametrize(
    ("where", "value"),
    [
        *((SPECKS, value) for value in (60_000, 0, np.nan, np.inf)),
        (np.s_[:, 7], 30_000),
        *((np.s_[:15], value) for value in (np.nan, 0, -9999, -3.4e38, 65_535)),
    ],
)
def test_faulty_pixels_and_padding_do_not_take_the_window(tmp_path, where, value):
    black, white = shard(tmp_path, [tiff(spoilt(levels, where, value)) for levels in LEVELS]).window
    assert 6960 <= black <= 7002
    assert 7253 <= white <= 7255


def test_a_stray_image_does_not_take_the_window_and_is_named(tmp_path):
    said, files = [], [tiff((7000 + levels).astype("u2")) for levels in LEVELS]
    assert shard(tmp_path, [*files, tiff(np.zeros((9, 9), "u2"))], remark=said.append).window == (7000, 7255)
    assert any("all black or all white: 1 ('a/12.tif')" in line for line in said)


def test_brightness_and_small_bright_objects_are_kept(tmp_path):
    shard(tmp_path / "flat", [tiff(np.full((9, 9), 1000 + 100 * number, "u2")) for number in range(4)])
    assert {n: int(image.mean()) for n, image in seen(tmp_path / "flat/dataset").items()} == dict(
        enumerate([0, 85, 170, 255])
    )
    files = [
        tiff(spoilt(levels, np.s_[7:12, 7:12], 9000 + 1000 * (n % 2))) for n, levels in enumerate(LEVELS)
    ]
    assert shard(tmp_path / "spots", files).window == (7000, 10_000)


def test_a_rare_class_is_measured_among_many_images(tmp_path):
    for number in range(300):
        write(tmp_path / f"source/usual/{number}.png", png_encode(LEVELS[number % 12].astype("u2")))
    write(tmp_path / "source/rare/0.png", png_encode(np.full((9, 9), 900, "u2")))
    assert shard_dataset(tmp_path / "source", tmp_path / "dataset", workers=1).window == (0, 900)


def test_images_on_their_usual_scale_keep_it(tmp_path):
    assert shard(tmp_path / "1", [tiff((9000 + 200 * x).astype("u2")) for x in LEVELS]).window == (0, 65_535)
    assert shard(tmp_path / "2", [tiff(0.1 + x / 300) for x in LEVELS]).window == (0, 1)
    photos = [encoded(picture(seed)) for seed in range(90)]
    deep = tiff((30_000 + LEVELS[0]).astype("u2"))
    assert shard(tmp_path / "3", [*photos, deep]).window == (0, 65_535)
    assert shard(tmp_path / "4", [deep, tiff(LEVELS[1] / 255)]).window is None
    assert (seen(tmp_path / "4/dataset")[1][..., 0] == LEVELS[1]).all()


def test_the_window_is_the_train_splits_and_is_kept(tmp_path):
    folders(tmp_path / "source/train", [tiff((4 * levels).astype("u2")) for levels in LEVELS])
    brighter = folders(tmp_path / "source/test", [tiff((8 * levels).astype("u2")) for levels in LEVELS])
    assert shard_dataset(tmp_path / "source", tmp_path / "dataset").window == (0, 1020)
    assert shard_dataset(brighter, tmp_path / "dataset", split="more", short_side=24).window == (0, 1020)
    assert abs(seen(tmp_path / "dataset", "more")[0].mean() - np.minimum(2 * LEVELS[0], 255).mean()) < 1


def test_index_chooses_a_window_for_a_dataset_that_needed_none_before(tmp_path):
    assert (
        shard_dataset(class_folders(tmp_path / "source", {"a": 2, "b": 2}), tmp_path / "dataset").window
        is None
    )
    with tarfile.open(tmp_path / "own.tar", "w") as tar:
        for number, levels in enumerate(LEVELS):
            tar.add(write(tmp_path / "file", png_encode((4 * levels).astype("u2"))), f"{number}.png")
            tar.add(write(tmp_path / "file", b"ab"[number % 2 :][:1]), f"{number}.cls")
    assert index_shards([tmp_path / "own.tar"], tmp_path / "dataset", split="test").window == (0, 1020)


def test_a_dataset_of_version_1_gains_no_window(tmp_path):
    old = shutil.copytree(Path(__file__).parents[2] / "formats/v1/dataset", tmp_path / "dataset")
    for name in open_dataset(old).manifest.classes:
        write(tmp_path / f"source/{name.id}/0.tif", tiff((4 * LEVELS[0]).astype("u2")))
    said = []
    assert shard_dataset(tmp_path / "source", old, split="test", remark=said.append).window is None
    assert any("new folder" in line for line in said)
