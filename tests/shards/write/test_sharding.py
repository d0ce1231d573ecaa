import hashlib
import io
import json
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import webdataset
from PIL import Image

from tdma_scale.errors import DatasetError
from tdma_scale.results.metrics import shot_groups
from tdma_scale.shards import images
from tdma_scale.shards.auditing import check_files, find_duplicates
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.images import UnreadableImage, open_upright_rgb
from tdma_scale.shards.sources import classes
from tdma_scale.shards.write.checking import Rendering, check_image
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, ordinary_files, picture, write


def shard(source, dataset, **options):
    return shard_dataset(source, dataset, workers=1, **options)


def contents(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}


def test_cifar_100_lt_reads_back_in_stock_webdataset(real_data, tmp_path):
    source = real_data("cifar100-train") / "cifar100/train"
    train = shard_dataset(source, tmp_path, imbalance_factor=100).split("train")
    assert train.class_counts == [int(500 * 100 ** (-k / 99)) for k in range(100)]
    assert [int(members.sum()) for members in shot_groups(train.class_counts).values()] == [35, 35, 30]
    samples = list(
        webdataset.WebDataset([str(tmp_path / tar.path) for tar in train.shards], shardshuffle=False)
    )
    assert len(samples) == 10_847
    names = sorted(folder.name for folder in source.iterdir())
    for sample, path in zip(samples, open_dataset(tmp_path).origins("train").paths, strict=True):
        assert sample["png"] == (source / path).read_bytes()
        assert names[int(sample["cls"])] == path.partition("/")[0]
    assert len({sample["cls"] for sample in samples[:200]}) > 40  # shuffled across classes


@pytest.mark.parametrize("short_side", [None, 20])
def test_ordinary_files_give_the_same_picture_and_litter_is_passed_over(tmp_path, short_side):
    source, files = class_folders(tmp_path / "source", {"other": 1}), ordinary_files()
    for name, data in files.items():
        write(source / "café.v2" / name, data)
    for litter in (
        ".DS_Store",
        "Thumbs.db",
        "._plain.jpg",
        "notes.txt",
        "plain.jpg~",
        ".ipynb_checkpoints/a.png",
    ):
        write(source / "café.v2" / litter, b"litter")
    write(source / "__MACOSX/other/._0.png", b"litter")
    manifest = shard(source, tmp_path / "dataset", short_side=short_side)
    assert manifest.split("train").class_counts == [len(files), 1]
    dataset = open_dataset(tmp_path / "dataset")
    for sample in np.flatnonzero(dataset.index("train").label == 0):
        image = open_upright_rgb(dataset.read("train", sample))
        assert image.size == ((27, 20) if short_side else (40, 30))
        assert np.abs(np.asarray(image, float) - np.asarray(picture(1).resize(image.size))).mean() < 5


def test_unreadable_files_are_listed_together_and_nothing_is_written(tmp_path):
    source = class_folders(tmp_path / "source", {"ant": 3, "bee": 3})
    write(source / "ant/cut.jpg", encoded(picture(0, (200, 200)), "JPEG")[:-900])
    write(source / "bee/empty.png", b"")
    write(source / "bee/page.jpg", b"<html>")
    with pytest.raises(DatasetError, match="3 of the images") as refusal:
        shard(source, tmp_path / "new/dataset")
    assert all(name in str(refusal.value) for name in ("ant/cut.jpg", "bee/empty.png", "bee/page.jpg"))
    assert not (tmp_path / "new").exists()
    train = shard(source, tmp_path / "dataset", skip_unreadable=True).split("train")
    assert (train.samples, list(train.skipped)) == (6, ["ant/cut.jpg", "bee/empty.png", "bee/page.jpg"])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_no_damaged_file_passes_the_check_that_could_not_be_opened_later(kind, capfd):
    sound, random, passed = encoded(picture(0, (90, 70)), kind), np.random.default_rng(0), 0
    for trial in range(400):
        data = bytearray(sound)
        data[random.integers(200 if trial % 2 else len(data))] = random.integers(256)
        with suppress(UnreadableImage):
            shape = check_image(bytes(data), Rendering()).shape
            passed += 1
            assert np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).shape[:2] == shape
    assert 0 < passed < 400
    assert capfd.readouterr().err == ""


def test_splits_share_one_numbering_and_copies_are_reported(tmp_path):
    class_folders(tmp_path / "source/train", {"bee": 2, "cat": 3})
    class_folders(tmp_path / "source/Validation", {"ant": 1, "cat": 1}, first_seed=4)
    write(tmp_path / "source/train/cat/twin.png", encoded(picture(0)))
    manifest = shard(tmp_path / "source", tmp_path / "dataset")
    assert {name: split.class_counts for name, split in manifest.splits.items()} == {
        "train": [0, 2, 4],
        "val": [1, 0, 1],
    }
    found = find_duplicates(open_dataset(tmp_path / "dataset")).copies
    assert [{copy.path for copy in group} for group in found.across_splits] == [
        {"train/cat/2.png", "Validation/ant/0.png"}
    ]
    assert {"train/bee/0.png", "train/cat/twin.png"} in [
        {copy.path for copy in group} for group in found.across_labels
    ]


def test_holdout_is_stratified_and_never_takes_the_last_image(tmp_path):
    source = class_folders(tmp_path / "source", {"ant": 20, "bee": 2, "cat": 1})
    manifest = shard(source, tmp_path / "dataset", holdout=0.8)
    assert manifest.split("train").class_counts == [4, 1, 1]
    assert manifest.split("val").class_counts == [16, 1, 0]


def test_existing_data_is_never_destroyed(tmp_path):
    source, dataset = class_folders(tmp_path / "source", {"ant": 3, "bee": 3}), tmp_path / "dataset"
    write(dataset / "notes.txt", b"mine")
    write(dataset / "test-000000.tar", b"mine too")
    shard(source, dataset)
    before = contents(dataset)
    shard(source, dataset)
    with pytest.raises(DatasetError, match="already has a split 'train'"):
        shard(class_folders(tmp_path / "other", {"ant": 3, "bee": 3}, 50), dataset)
    with pytest.raises(DatasetError, match="in the way"):
        shard(source, dataset, split="test")
    assert contents(dataset) == before


@pytest.mark.parametrize("renames", [0, 2, 3])
def test_a_killed_run_can_be_repeated(tmp_path, renames):
    source = class_folders(tmp_path / "source", {"ant": 9, "bee": 9})
    code = f"""
import os, sys, pathlib
from tdma_scale.shards.write.sharding import shard_dataset
left, replace = iter(range({renames})), os.replace
os.replace = lambda *paths: os._exit(9) if next(left, None) is None else replace(*paths)
shard_dataset(*map(pathlib.Path, sys.argv[1:]), shard_size=30_000, workers=1)
"""
    assert subprocess.run([sys.executable, "-c", code, source, tmp_path / "dataset"]).returncode == 9
    for name in ("dataset", "clean"):
        shard(source, tmp_path / name)
    assert contents(tmp_path / "dataset") == contents(tmp_path / "clean")
    assert not any(fault for _, fault in check_files(open_dataset(tmp_path / "dataset")))


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(classes, "MAX_CLASSES", 2)
    with pytest.raises(DatasetError, match="3 classes, and the limit is 2"):
        shard(class_folders(tmp_path / "source", {"ant": 1, "bee": 1, "cat": 1}), tmp_path / "dataset")
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImage, match="limit of 100 pixels"):
        open_upright_rgb(encoded(picture(0)))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "tdma_scale.dataset", "version": 99}))
    with pytest.raises(DatasetError, match="Upgrade"):
        open_dataset(tmp_path)
