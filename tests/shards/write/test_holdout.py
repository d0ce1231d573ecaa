from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tdma_scale.errors import DatasetError
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.write import sharding
from tdma_scale.shards.write.holdout import held_groups
from tdma_scale.shards.write.selection import shuffled
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, picture, write


def origins(folder):
    dataset = open_dataset(folder)
    return dataset.origins("train"), dataset.origins("val")


@pytest.mark.parametrize("short_side", [None, 96])
def test_no_photo_is_on_both_sides_and_its_copies_share_a_group(real_data, tmp_path, short_side):
    photos = sorted(real_data("photo-sets-solar").glob("photo-sets/solar/train/*/*.jpg"))[::15][:60]
    for number, photo in enumerate(map(Image.open, photos)):
        for copy, (side, quality) in enumerate(((224, 95), (224, 60), (134, 90))):
            label = "ab"[(number + (number < 6 and copy == 2)) % 2]  # some are under two labels
            data = encoded(photo.resize((side, side)), "JPEG", quality=quality)
            write(tmp_path / f"source/{label}/{copy}{number:02}.jpg", data)
    shard_dataset(tmp_path / "source", tmp_path / "dataset", holdout=0.25, short_side=short_side, workers=1)
    train, val = origins(tmp_path / "dataset")
    assert not {path[3:] for path in train.paths} & {path[3:] for path in val.paths}
    assert abs(len(val.paths) - 45) <= 3
    for side in (train, val):
        pairs = set(zip((path[3:] for path in side.paths), side.groups.tolist(), strict=True))
        assert len(pairs) == len(side.paths) // 3
        assert side.groups.max() + 1 >= len(pairs) - 2


def test_distinct_cells_on_one_background_are_still_held_out(real_data, tmp_path):
    source = real_data("photo-sets-solar") / "photo-sets/solar/train"
    manifest = shard_dataset(source, tmp_path, holdout=0.2, workers=1)
    for kept, held in zip(*(manifest.split(name).class_counts for name in ("train", "val")), strict=True):
        assert abs(held - 0.2 * (kept + held)) <= 1.5
    sizes = np.concatenate([np.bincount(side.groups) for side in origins(tmp_path)])
    assert sizes.max() <= 6
    assert (sizes == 1).sum() > 0.88 * sizes.sum()


def test_named_groups_stay_whole_across_labels_and_unscored_classes_are_named(tmp_path, monkeypatch):
    source = class_folders(tmp_path / "source/train", {"ant": 12, "bee": 12, "cat": 1}).parent
    class_folders(source / "test", {"ant": 1, "bee": 1}, first_seed=50)
    write(source / "train/ant/1.png", encoded(picture(0, (80, 60))))  # which joins the groups 0 and 1
    read = sharding.read_source

    def grouped_by_file_name(*arguments):
        found = read(*arguments)
        for samples in found.splits.values():
            samples[:] = [sample._replace(group=sample.origin.rpartition("/")[2]) for sample in samples]
        return found

    monkeypatch.setattr(sharding, "read_source", grouped_by_file_name)
    said = []
    shard_dataset(source, tmp_path / "dataset", holdout=0.25, workers=1, remark=said.append)
    train, val = origins(tmp_path / "dataset")
    assert sorted(Counter(path[10:] for path in val.paths).values()) == [2, 2, 2]
    assert sorted(np.bincount(train.groups)) == [2] * 7 + [5]
    assert any(line.endswith("accuracy will be unknown: 'cat'.") for line in said)
    assert any("share" in line and "'0.png'" in line for line in said)


def test_a_class_of_one_picture_cannot_be_held_out(tmp_path):
    for number in range(8):
        write(tmp_path / f"source/{number % 2}/{number}.png", encoded(picture(number % 2, (40 + number, 30))))
    with pytest.raises(DatasetError, match="copies of one picture"):
        shard_dataset(tmp_path / "source", tmp_path / "dataset", holdout=0.25, workers=1)


def test_shrunk_images_are_the_same_with_and_without_a_holdout(tmp_path):
    source = class_folders(tmp_path / "source", {"ant": 9, "bee": 9})
    write(source / "ant/empty.png", b"")
    stored = []
    for name, options in (("all", {}), ("held", {"holdout": 0.3}), ("thin", {"imbalance_factor": 1})):
        manifest = shard_dataset(source, tmp_path / name, short_side=20, skip_unreadable=True, **options)
        assert list(manifest.split("train").skipped) == ["ant/empty.png"]
        dataset = open_dataset(tmp_path / name)
        paths = {split: dataset.origins(split).paths for split in manifest.splits}
        stored.append({path: dataset.read(s, row) for s in paths for row, path in enumerate(paths[s])})
    assert stored[0] == stored[1] == stored[2]


def test_lone_images_are_taken_in_the_seeded_order_and_before_repeated_files():
    samples = [Sample(str(row), "a", "", 0) for row in range(40)]
    groups = [row if row < 20 else 20 + row // 2 for row in range(40)]
    expected = {int(sample.origin) for sample in shuffled(samples[:20], 7, "holdout")[:10]}
    assert held_groups(samples, groups, groups, 0.25, 7) == expected


@pytest.mark.parametrize("seed", range(40))
def test_any_groups_give_a_fair_share_and_leave_each_class_something(seed):
    random = np.random.default_rng(seed)
    fraction, largest = random.uniform(0.1, 0.5), int(random.integers(1, 9))
    groups = np.repeat(np.arange(120), random.integers(1, largest + 1, 120))
    labels = np.minimum(random.geometric(0.4, 120), 7)[groups]
    labels = np.where(random.random(len(groups)) < 0.1 * (seed % 2), 1, labels)
    samples = [Sample(str(row), str(label), "", 0) for row, label in enumerate(labels)]
    held = np.isin(groups, list(held_groups(samples, range(len(groups)), groups.tolist(), fraction, seed)))
    for label in np.unique(labels):
        own = held[labels == label]
        assert not own.all()
        assert abs(own.sum() - fraction * len(own)) <= 2 * largest
        if seed % 2 == 0 and len(np.unique(groups[labels == label])) > 1 and fraction * len(own) >= 0.5:
            assert own.any()
