import gc
import os
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and start processes of their own
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import ONNX Runtime themselves
# A mirror's users may set this to mean "never". httpcore2 hands it to epoll, which overflows past 24 days.
if patience := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(patience), 2_000_000))

import torch

if not torch.cuda.is_available():
    # Before anything else imports Triton. Left set, it would send every run through the slow interpreter.
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton.language  # noqa: F401

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from tdma_scale.data.digits import NAMES, shard_digits
from tdma_scale.shards.write.sharding import shard_dataset
from tests.training import Runs


@pytest.fixture(scope="session", autouse=True)
def own_bank_cache(tmp_path_factory):
    os.environ["TDMA_SCALE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    """So that no test depends on which ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def short_collections():
    """Every stage ends with a garbage collection, which would walk through all that has been imported."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports what it cannot free


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpacks an archive of the real data by name, once, and gives the folder that holds its content."""
    source = os.environ.get("TDMA_SCALE_TEST_DATA")
    if not source:
        pytest.skip("needs real images: set TDMA_SCALE_TEST_DATA (see docs/development.md)")
    folder = tmp_path_factory.mktemp("real")
    unpacked = set()

    def unpack(*names):
        for name in set(names) - unpacked:
            with tarfile.open(Path(source, f"{name}.tar.gz")) as archive:
                archive.extractall(folder, filter="data")
            unpacked.add(name)
        return folder

    return unpack


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo's dataset: 405 long-tailed training images and 500 test images."""
    dataset = tmp_path_factory.mktemp("digits") / "dataset"
    shard_digits(dataset)
    return dataset


@pytest.fixture(scope="session")
def odd_digits(tmp_path_factory):
    """Sizes that no number of ranks divides: 7 classes, 173 training images and 101 test images."""
    folder, digits = tmp_path_factory.mktemp("odd"), load_digits()
    for digit, count in enumerate([71, 43, 23, 17, 11, 5, 3]):
        rows = np.flatnonzero(digits.target == digit)
        for split, chosen in (("train", rows[:count]), ("test", rows[-14 - (digit < 3) :])):
            (place := folder / "images" / split / NAMES[digit]).mkdir(parents=True)
            for row in chosen:
                Image.fromarray((digits.images[row] * 15).astype("uint8")).save(place / f"{row}.png")
    shard_dataset(folder / "images", folder / "dataset", workers=1)
    return folder / "dataset"


@pytest.fixture
def runs(digits, tmp_path):
    return Runs(digits, tmp_path)
