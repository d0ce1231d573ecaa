"""Adds a split `val` to CIFAR-100-LT, made of training images that its long tail leaves unused.

python -m benchmarks.validation_split cifar100/train data/cifar100_lt
"""

import argparse
import tempfile
from pathlib import Path

from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.write.sharding import shard_dataset

IMAGES_PER_CLASS = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the class folders that the train split was thinned from")
    parser.add_argument("dataset", type=Path)
    options = parser.parse_args()
    used = {Path(path).parts[-2:] for path in open_dataset(options.dataset).origins("train").paths}
    lines = []
    for folder in sorted(options.source.iterdir()):
        unused = [file for file in sorted(folder.iterdir()) if file.parts[-2:] not in used]
        lines += [f"{folder.name}/{file.name},{folder.name}\n" for file in unused[:IMAGES_PER_CLASS]]
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "val.csv")
        table.write_text("".join(["path,label\n", *lines]), encoding="utf-8")
        manifest = shard_dataset(options.source, options.dataset, split="val", list_file=table)
    print(f"{manifest.split('val').samples} validation images")


if __name__ == "__main__":
    main()
