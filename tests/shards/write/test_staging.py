import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.write.adopting import index_shards
from tdma_scale.shards.write.sharding import shard_dataset
from tdma_scale.shards.write.staging import STAGING_NAME
from tests.images import class_folders, write


@pytest.fixture
def source(tmp_path):
    return class_folders(tmp_path / "source", {"ant": 9, "bee": 9})


@pytest.mark.parametrize("kind", ["folder", "link", "file"])
def test_what_has_the_scratch_folders_name_is_left_alone(source, tmp_path, kind):
    scratch = tmp_path / "dataset" / STAGING_NAME
    places = {"folder": scratch / "lock", "link": tmp_path / "mine/spool", "file": scratch}
    mine = write(places[kind], b"mine")
    if kind == "link":
        scratch.parent.mkdir()
        scratch.symlink_to(mine.parent)
    with pytest.raises(DatasetError, match="in the way"):
        shard_dataset(source, tmp_path / "dataset")
    assert mine.read_bytes() == b"mine"


def test_a_killed_runs_files_are_removed_only_if_they_are_still_its_own(source, tmp_path):
    code = """
import os, sys, pathlib
from tdma_scale.shards.write.sharding import shard_dataset
replace = os.replace
os.replace = lambda old, new: os._exit(9) if str(new).endswith("dataset/manifest.json") else replace(old, new)
shard_dataset(*map(pathlib.Path, sys.argv[1:]), shard_size=30_000, workers=1)
"""
    dataset = tmp_path / "dataset"
    assert subprocess.run([sys.executable, "-c", code, source, dataset]).returncode == 9
    mine = [write(dataset / name, b"mine") for name in ("train-000001.tar", f"{STAGING_NAME}/notes.txt")]
    assert (dataset / "train-000002.tar").exists()
    shard_dataset(source, dataset)
    assert not (dataset / "train-000002.tar").exists()
    assert [file.read_bytes() for file in mine] == [b"mine"] * 2


@pytest.mark.parametrize(
    "options", [{}, {"shard_size": 1, "short_side": 4}, {"holdout": 0.2, "short_side": 25}]
)
def test_a_full_disk_is_named_and_nothing_is_left(tmp_path, options):
    source = class_folders(tmp_path / "source", {"ant": 20, "bee": 20})
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Python ignores the signal, so a write past this fails as it would on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (11_000, before[1]))
    try:
        with pytest.raises(UserError, match=f"Could not write in {tmp_path / 'dataset'}: "):
            shard_dataset(source, tmp_path / "dataset", workers=1, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not (tmp_path / "dataset").exists()


def test_the_same_command_mends_a_damaged_index_and_tar(source, tmp_path):
    shard_dataset(source, tmp_path / "dataset")
    before = {file: file.read_bytes() for file in (tmp_path / "dataset").glob("train*")}
    for file in before:
        file.write_bytes(b"damaged")
    shard_dataset(source, tmp_path / "dataset")
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter2@data.invalid/x",
        "me:hunter2@data.invalid/x",
        "hunter2@data.invalid/x",
        "data.invalid/x?token=hunter2",
        "s3://bucket/hunter2",
    ],
)
def test_a_url_is_neither_repeated_nor_made_into_folders(source, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for command in (
        lambda: shard_dataset(Path(url), Path("dataset")),
        lambda: shard_dataset(source, Path(url)),
        lambda: shard_dataset(source, Path("dataset"), list_file=Path(url)),
        lambda: index_shards([url], Path("dataset"), split="train"),
    ):
        with pytest.raises(UserError, match="on a mounted disk") as refusal:
            command()
        assert "hunter2" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == [source]
    assert shard_dataset(source, Path("photos@256"), workers=1).splits["train"].samples == 18
