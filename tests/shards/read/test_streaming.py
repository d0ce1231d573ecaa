"""Training from a URL."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tdma_scale.data.loader import TrainStream
from tdma_scale.data.transforms import ImageAugment, Preprocessing
from tdma_scale.errors import DatasetError
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.sampling.plan import Placement
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders
from tests.servers import point_clients_at, s3_serving, serving
from tests.training import BIN, Runs, finish, start, torchrun

COUNTS = {"ant": 150, "bee": 100, "cat": 41, "dog": 12}
IMAGES = sum(COUNTS.values())


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    class_folders(folder / "images/train", COUNTS, size=(70, 66))
    class_folders(folder / "images/test", dict.fromkeys(COUNTS, 5), 1000, size=(70, 66))
    shard_dataset(folder / "images", folder / "dataset", shard_size=80_000, workers=1)
    runs = Runs(folder / "dataset", folder)
    runs.train("local")
    return runs


def stream(dataset, placement=Placement(), epochs=2):  # noqa: B008
    settings = {"preprocessing": Preprocessing(8), "augment": ImageAugment(), "workers": 2, "device": "cpu"}
    return TrainStream(
        dataset, seed=0, stage="s", epochs=epochs, batch_size=20, placement=placement, **settings
    )


def by_epoch(source):
    real = [batch.samples[batch.weights > 0].tolist() for batch in source.batches()]
    steps = source.steps_per_epoch
    return [
        [sample for rows in real[first : first + steps] for sample in rows]
        for first in range(0, len(real), steps)
    ]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_faulty_server_gives_the_local_runs_weights_and_credentials_stay_out(
    local, tmp_path, capfd, ranges
):
    name = f"http{ranges}"
    with serving(local.dataset, faults=0.3, ranges=ranges) as server:
        root = server.url.replace("//", "//ann:hunter2@") + "?token=sesame"
        data = {"root": root, "cache_dir": str(tmp_path)}
        local.train(name, {"data": data, "report": ranges, "tracking": "tensorboard"})
    assert server.faults_made > 3
    local.assert_same_weights("local", name)
    written = [file.read_bytes() for file in (local.folder / name).rglob("*") if file.is_file()]
    for text in (*written, "".join(capfd.readouterr()).encode()):
        assert b"hunter2" not in text
        assert b"sesame" not in text


def test_the_first_batch_of_small_images_asks_the_server_for_no_others(digits, tmp_path):
    with serving(digits) as server:
        server.whole_shards_allowed.clear()
        with closing(stream(open_dataset(server.url, cache_dir=tmp_path)).batches()) as batches:
            next(batches)
            sent = sum(size for name, size in server.sent.items() if name.endswith(".tar"))
            server.whole_shards_allowed.set()
    assert 0 < sent < sum(file.stat().st_size for file in digits.glob("train-*.tar")) / 10


def test_s3_gives_the_local_runs_weights(local, tmp_path, monkeypatch):
    with s3_serving(local.dataset, monkeypatch):
        local.train("s3", {"data": {"root": "s3://bucket/private", "cache_dir": str(tmp_path / "whole")}})
        small = open_dataset("s3://bucket/private", cache_dir=tmp_path / "small", cache_size=700_000)
        assert [sorted(epoch) for epoch in by_epoch(stream(small))] == [list(range(IMAGES))] * 2
    local.assert_same_weights("local", "s3")


def test_ranks_on_the_hub_ask_for_each_shard_once_in_an_epoch(local, tmp_path, monkeypatch):
    def epoch(rank):
        dataset = open_dataset("hf://datasets/ann/birds", cache_dir=tmp_path)
        return by_epoch(stream(dataset, Placement(rank, 3), epochs=1))[0]

    with serving(local.dataset) as server, ThreadPoolExecutor(3) as ranks:
        point_clients_at(server, monkeypatch)
        seen = [sample for samples in ranks.map(epoch, range(3)) for sample in samples]
    assert sorted(seen) == list(range(IMAGES))
    shards = open_dataset(local.dataset).manifest.split("train").shards
    assert len(shards) > 20
    assert len(server.asked_of_hub) == 3 + 1 + len(shards)  # a manifest each, and one index


def test_with_a_small_cache_each_node_fetches_its_share_and_the_epoch_is_exact(local, tmp_path):
    split, cache_size = open_dataset(local.dataset).manifest.split("train"), 500_000
    total, epochs = sum(shard.bytes for shard in split.shards), []
    assert total > 3 * cache_size
    for node in range(2):
        with serving(local.dataset, faults=0.05) as server:
            dataset = open_dataset(server.url, cache_dir=tmp_path / str(node), cache_size=cache_size)
            epochs.append(by_epoch(stream(dataset, Placement(node, 2, node, 2))))
        assert sum(server.sent.values()) / 2 < 0.7 * total
        assert sum(file.stat().st_size for file in (tmp_path / str(node)).rglob("*.cached")) <= cache_size
    for ours, theirs in zip(*epochs, strict=True):
        assert sorted(ours + theirs) == list(range(IMAGES))
    shards = dataset.index("train").shard[epochs[0][0]]
    assert np.mean([len(set(shards[row : row + 10])) for row in range(0, 150, 10)]) > 2


def test_two_ranks_train_through_one_small_cache(local, tmp_path):
    with serving(local.dataset, faults=0.05) as server:
        recipe = local.recipe(
            "small", {"data": {"root": server.url, "cache_dir": str(tmp_path), "cache_size": "500kB"}}
        )
        finish(start(*torchrun(2), "-m", "tdma_scale.train", recipe))
    assert local.results("small")["processes"] == 2
    assert sum(line["images"] for line in local.log("small")) == 3 * IMAGES
    assert local.results("small")["stages"]["crt"]["samples"] == 20


def test_training_starts_before_any_shard_has_arrived(local, tmp_path):
    with serving(local.dataset) as server:
        server.whole_shards_allowed.clear()
        with closing(stream(open_dataset(server.url, cache_dir=tmp_path)).batches()) as batches:
            assert next(batches).images.shape == (20, 3, 8, 8)
            assert len(list(tmp_path.rglob("*.cached"))) == 1  # the index
            server.whole_shards_allowed.set()


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("damage", ["cut short", "altered"])
def test_a_damaged_shard_is_named(local, tmp_path, damage, remote):
    shard = shutil.copytree(local.dataset, tmp_path / "dataset") / "train-000003.tar"
    data = shard.read_bytes()
    shard.write_bytes(data[:-5000] if damage == "cut short" else data[:3000] + b"!!" + data[3002:])
    with serving(shard.parent) as server:
        root = server.url if remote else shard.parent
        with pytest.raises(DatasetError, match=f"train-000003.tar is {damage}"):
            by_epoch(stream(open_dataset(root, cache_dir=tmp_path / "cache"), epochs=1))
        said = finish(start(BIN / "tdma-scale", "verify", root), succeeds=False)
    assert "train-000003.tar" in said
    assert damage in said


def test_a_manifest_cannot_name_another_place(local, tmp_path):
    manifest = json.loads((local.dataset / "manifest.json").read_text())
    with serving(tmp_path) as server:
        manifest["splits"]["train"]["index"]["path"] = f"{server.url}/elsewhere"
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(DatasetError, match="not a relative path"):
            open_dataset(server.url, cache_dir=tmp_path / "cache").index("train")
