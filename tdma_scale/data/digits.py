"""The demo's data: scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998), made long-tailed."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tdma_scale.shards.write.sharding import shard_dataset

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEST_IMAGES, TRAIN_IMAGES = 50, 120  # a class, before thinning
IMBALANCE_FACTOR = 20
_LEVELS = 16


def shard_digits(dataset: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / _LEVELS).astype(np.uint8)
    with tempfile.TemporaryDirectory() as source:
        for digit, name in enumerate(NAMES):
            rows = np.flatnonzero(digits.target == digit)
            for split, chosen in (("train", rows[:TRAIN_IMAGES]), ("test", rows[-TEST_IMAGES:])):
                folder = Path(source, split, name)
                folder.mkdir(parents=True)
                for row in chosen:
                    Image.fromarray(pixels[row]).save(folder / f"{row}.png")
        shard_dataset(Path(source), dataset, imbalance_factor=IMBALANCE_FACTOR, workers=1)
