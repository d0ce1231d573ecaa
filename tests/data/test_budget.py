"""Large photos take bounded memory, however many threads decode them."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from tdma_scale import make_loader
from tdma_scale.data import pipeline
from tdma_scale.data.budget import Budget, runs_within
from tdma_scale.data.decode import whole_pixels
from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.shards.read.reader import Reader
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, picture, write

PEAK = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tdma_scale.data.preprocessing import Preprocessing, model_pixels
data = Path(sys.argv[1]).read_bytes()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: model_pixels(data, Preprocessing(224)), range(4)))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def test_threads_share_a_budget_and_a_larger_request_goes_alone():
    budget, inside, seen = Budget(10), [], []

    def hold(amount):
        with budget.room_for(amount):
            inside.append(amount)
            time.sleep(0.002)
            seen.append(inside.copy())
            inside.remove(amount)
            if amount == 7:
                raise KeyError

    with ThreadPoolExecutor(8) as pool:
        for amount in np.random.default_rng(0).integers(1, 14, 100).tolist():
            pool.submit(hold, amount)
    assert len(seen) == 100
    assert all(sum(held) <= 10 or len(held) == 1 for held in seen)
    assert max(map(len, seen)) > 1


def test_runs_are_as_long_as_fits():
    random = np.random.default_rng(0)
    for count in range(40):
        amounts = random.integers(1, 14, count).tolist()
        runs = [amounts[part] for part in runs_within(amounts, 10)]
        assert [amount for run in runs for amount in run] == amounts
        assert all(0 < sum(run) <= 10 or len(run) == 1 for run in runs)
        assert all(sum(run) + following[0] > 10 for run, following in pairwise(runs))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "options", "megabytes"),
    [("JPEG", {}, 120), ("JPEG", {"progressive": True}, 250), ("PNG", {"compress_level": 1}, 300)],
)
def test_four_threads_on_48_megapixels(kind, options, megabytes, tmp_path):
    file = write(tmp_path / "photo", encoded(Image.new("RGB", (8000, 6000), "teal"), kind, **options))
    peak = subprocess.run([sys.executable, "-c", PEAK, file], check=True, capture_output=True).stdout
    assert int(peak) / 1000 < megabytes  # One such image at full scale takes 192.


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_training_cuts_its_views_from_a_reduced_image(kind):
    pixels = whole_pixels(encoded(picture(0, (320, 160)), kind), Preprocessing(16, fit="squash"))
    assert pixels.shape == (40, 80, 3)


def test_files_are_read_a_few_bytes_at_a_time_and_give_the_same_batches(tmp_path, monkeypatch):
    class_folders(tmp_path / "source", {"ant": 14, "bee": 9}, size=(90, 70))
    shard_dataset(tmp_path / "source", tmp_path / "dataset", workers=1)
    largest = max(file.stat().st_size for file in tmp_path.glob("source/*/*"))
    whole = next(iter(make_loader(tmp_path / "dataset", image_size=16)))[0]
    held, totals, read, crop_views = {}, [], Reader.read, pipeline.crop_views

    def counted(*arguments):
        files = read(*arguments)
        held[threading.get_ident()] = sum(map(len, files))
        totals.append(sum(held.copy().values()))
        return files

    def slowly(*arguments):
        time.sleep(0.01)
        crop_views(*arguments)
        del held[threading.get_ident()]

    monkeypatch.setattr(Reader, "read", counted)
    monkeypatch.setattr(pipeline, "crop_views", slowly)
    monkeypatch.setattr(pipeline, "TASK_BYTES", 2 * largest)
    monkeypatch.setattr(pipeline, "READ_BYTES", 5 * largest)
    assert next(iter(make_loader(tmp_path / "dataset", image_size=16, workers=8)))[0].equal(whole)
    assert 2 * largest < max(totals) <= 5 * largest
