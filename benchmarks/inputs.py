"""What benchmarks run on: real images from `--data`, or else generated ones of the same size and number."""

import io
import re
from collections.abc import Sequence
from itertools import count, cycle, islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from PIL import Image

from benchmarks.harness import unpack
from tdma_scale.shards.write.sharding import shard_dataset
from tdma_scale.text.word_sets import ATTRIBUTE_SETS, TEMPLATE_SETS

CIFAR_100_LT = [int(500 * 100 ** (-k / 99)) for k in range(100)]


def photos(data: Path | None, scratch: Path) -> list[Path]:
    if data is not None:
        return sorted(unpack(data, "imagenet-sample", scratch).glob("imagenet-sample/*/*"))
    return _generated(scratch / "photos", (500, 375), "jpg")


def thumbnails(data: Path | None, scratch: Path) -> list[Path]:
    if data is not None:
        return sorted(unpack(data, "cifar100-test", scratch).glob("cifar100/test/*/*"))
    return _generated(scratch / "thumbnails", (32, 32), "png")


def dataset_of(
    files: Sequence[Path], counts: Sequence[int], into: Path, short_side: int | None = None
) -> Path:
    """A dataset with these class counts, of `files` taken in turn. Its class folders are at `into/images`."""
    shard_dataset(class_folders(files, counts, into / "images"), into / "dataset", short_side=short_side)
    return into / "dataset"


def class_folders(files: Sequence[Path], counts: Sequence[int], folder: Path) -> Path:
    """Each copy carries its own number, so that no cache takes two of them for one image."""
    names = map("".join, product(ascii_lowercase, repeat=3))
    sources = enumerate(cycle(files))
    for name, images in zip(names, counts, strict=False):
        (folder / name).mkdir(parents=True)
        for number, file in islice(sources, images):
            (folder / name / f"{number}{file.suffix}").write_bytes(_numbered(file.read_bytes(), number))
    return folder


def offline_encoder(folder: Path) -> str:
    """An untrained one-layer BERT of CLIP's width. Timings depend on a bank's shape, not on its values."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = re.findall(r"\w+", " ".join([*TEMPLATE_SETS["full"], *ATTRIBUTE_SETS["full"]]))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *ascii_lowercase]
    vocabulary = dict(zip(dict.fromkeys(pieces + [f"##{letter}" for letter in ascii_lowercase]), count()))
    BertTokenizer(vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 8, "intermediate_size": 64}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    return str(folder)


def _numbered(data: bytes, number: int) -> bytes:
    if data.startswith(b"\xff\xd8"):
        return data[:2] + b"\xff\xfe\x00\x0a%08d" % number + data[2:]  # a JPEG's comment
    return data + b"%d" % number


def _generated(folder: Path, size: tuple[int, int], extension: str) -> list[Path]:
    """Smooth colour with grain, which as a 500 × 375 JPEG is about as large as ImageNet's mean file."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(64):
        smooth = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize(size)
        grainy = np.asarray(smooth) + random.normal(0, 14, (size[1], size[0], 1))
        encoded = io.BytesIO()
        kind = "JPEG" if extension == "jpg" else "PNG"
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(encoded, kind, quality=94)
        (folder / f"{number}.{extension}").write_bytes(encoded.getvalue())
    return sorted(folder.iterdir())
