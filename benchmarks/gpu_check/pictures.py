"""The short run's images: seven classes that a colour tells apart, in every kind of JPEG."""

from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

COUNTS = {"ant": 24, "bee": 18, "cat": 12, "dog": 9, "eel": 7, "fox": 5, "gnu": 4}
KINDS: list[tuple[str, dict[str, Any]]] = [
    *[("RGB", {})] * 6,
    ("RGB", {"subsampling": "4:4:4"}),
    ("RGB", {"subsampling": "4:2:2"}),
    ("RGB", {"progressive": True}),
    ("RGB", {"restart_marker_rows": 1}),
    ("RGB", {"format": "PNG"}),
    ("L", {}),
    ("CMYK", {}),
]


def awkward_jpegs(folder: Path) -> Path:
    random, kinds = np.random.default_rng(0), cycle(KINDS)
    for name, count in COUNTS.items():
        (folder / name).mkdir()
        colour = random.integers(0, 128, 3)
        for number in range(count):
            coarse = (colour + random.integers(0, 128, (4, 5, 3))).astype(np.uint8)
            size = int(random.integers(66, 80)), int(random.integers(56, 70))
            mode, options = next(kinds)
            image = Image.fromarray(coarse).resize(size).convert(mode)
            image.save(folder / name / f"{number}.jpg", quality=95, **options)
    return folder
