import hashlib
import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save

from tdma_scale.cli.datasets import inspect, verify
from tdma_scale.errors import DatasetError
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, picture, write
from tests.manual import blocks, run_examples


@pytest.fixture
def dataset(tmp_path):
    class_folders(tmp_path / "source/train", {"ant": 6, "bee": 6, "cat": 2})
    write(tmp_path / "source/train/cat/small.jpg", encoded(picture(0, (120, 90)), "JPEG"))
    write(tmp_path / "source/test/bee/large.webp", encoded(picture(6, (400, 300)), "WEBP"))
    write(tmp_path / "source/test/ant/same.png", encoded(picture(1)))
    shard_dataset(tmp_path / "source", tmp_path / "dataset", shard_size=40_000)
    return tmp_path / "dataset"


def edit(dataset, change):
    manifest = json.loads((dataset / "manifest.json").read_text())
    change(manifest)
    (dataset / "manifest.json").write_text(json.dumps(manifest))


def drop_newer_columns(dataset):
    def change(manifest):
        del manifest["window"], manifest["window_open"]
        for index in (split["index"] for split in manifest["splits"].values()):
            columns = load_file(dataset / index["path"])
            del columns["group"], columns["fingerprint"], columns["class_ids"]
            data = write(dataset / index["path"], save(columns)).read_bytes()
            index |= {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    edit(dataset, change)


@pytest.mark.parametrize("old", [False, True])
def test_inspect_lists_near_copies(dataset, capsys, old):
    if old:
        drop_newer_columns(dataset)
    inspect(str(dataset), as_json=True)
    printed = json.loads(capsys.readouterr().out)

    def paths(kind, where):
        return sorted(sorted(copy["path"] for copy in copies) for copies in printed[kind][where])

    same = ["test/ant/same.png", "train/ant/1.png"]
    assert paths("duplicates", "across_labels") == [["train/ant/0.png", "train/cat/small.jpg"]]
    assert paths("duplicates", "across_splits") == [same, ["test/bee/large.webp", "train/bee/0.png"]]
    assert (paths("identical", "across_labels"), paths("identical", "across_splits")) == ([], [same])


def test_an_old_index_is_inspected_without_its_tars(dataset, capsys):
    drop_newer_columns(dataset)
    (dataset / "train-000000.tar").unlink()
    inspect(str(dataset))
    printed = capsys.readouterr()
    assert "Only identical files" in printed.err
    assert "Identical images in two splits: 1" in printed.out
    assert "near-copies" not in printed.out


def test_an_old_index_groups_identical_files_and_survives_the_same_command(tmp_path):
    source = class_folders(tmp_path / "source", {"ant": 3, "bee": 3})
    write(source / "bee/twin.png", encoded(picture(0)))
    shard_dataset(source, tmp_path / "dataset")
    drop_newer_columns(tmp_path / "dataset")
    before = open_dataset(tmp_path / "dataset")
    origins = before.origins("train")
    groups = dict(zip(origins.paths, origins.groups, strict=True))
    assert groups["ant/0.png"] == groups["bee/twin.png"]
    assert set(groups.values()) == set(range(6))
    assert shard_dataset(source, tmp_path / "dataset").splits == before.manifest.splits
    verify(str(tmp_path / "dataset"))


def lose_a_class_and_its_counts(manifest):
    for entries in (manifest["classes"], *(split["class_counts"] for split in manifest["splits"].values())):
        del entries[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["classes"].pop(0),
        lambda manifest: manifest["classes"].pop(),
        lambda manifest: manifest["classes"].insert(0, {"id": "new", "text": "new"}),
        lambda manifest: manifest["classes"].insert(0, manifest["classes"].pop(1)),
        lambda manifest: manifest["classes"][1].update(id="ant"),
        lambda manifest: manifest["splits"]["train"]["class_counts"].reverse(),
        lambda manifest: manifest["splits"]["train"]["shards"].pop(0),
        lambda manifest: manifest.update(window=[5, 5]),
        lambda manifest: manifest.update(splits=[]),
        lose_a_class_and_its_counts,
    ],
)
def test_a_manifest_that_disagrees_with_its_index_is_refused(dataset, change):
    edit(dataset, lambda manifest: manifest["classes"][0].update(text="a text may be edited"))
    verify(str(dataset))
    edit(dataset, change)
    with pytest.raises(DatasetError, match="damaged"):
        verify(str(dataset))
    with pytest.raises(DatasetError, match="damaged"):
        open_dataset(dataset).index("train")


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("checking-data.md", "python")[0], {})
    run_examples("checking-data.md", Path.cwd(), numbers=True)
