"""Sharding with every image checked, against a `ShardWriter` loop that checks with Pillow.

Each contender is a whole command in a new process, so both pay for their own imports. The rows marked
"already imported" leave imports out, and those marked "one worker" also leave out our parallelism.
"""

import io
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

PEER = "ShardWriter + Pillow"


def shard_with_a_loop(source: Path, dataset: Path, short_side: int | None = None) -> None:
    import webdataset
    from PIL import Image

    labels = {folder.name: number for number, folder in enumerate(sorted(source.iterdir()))}
    files = sorted(source.glob("*/*"))
    random.Random(0).shuffle(files)
    dataset.mkdir()
    with webdataset.ShardWriter(str(dataset / "train-%06d.tar"), maxsize=1e8, verbose=0) as writer:
        for key, file in enumerate(files):
            data, extension = file.read_bytes(), file.suffix[1:].lower()
            image = Image.open(io.BytesIO(data))
            image.load()
            if short_side is not None and min(image.size) > short_side:
                scale = short_side / min(image.size)
                size = round(image.width * scale), round(image.height * scale)
                encoded = io.BytesIO()
                image.convert("RGB").resize(size).save(encoded, "JPEG", quality=90)
                data, extension = encoded.getvalue(), "jpg"
            writer.write({"__key__": f"{key:09d}", extension: data, "cls": labels[file.parent.name]})


def repeated(source: Path, into: Path, images: int) -> Path:
    """Class folders of `images` files, which are hard links to the source's, as often as it takes."""
    files = sorted(source.glob("*/*"))
    random.Random(0).shuffle(files)
    for number in range(images):
        file = files[number % len(files)]
        (into / file.parent.name).mkdir(parents=True, exist_ok=True)
        (into / file.parent.name / f"{number}{file.suffix}").hardlink_to(file)
    return into


def main() -> None:
    # Imported here, because the peer's process imports this module and must not pay for ours.
    from benchmarks.harness import OURS, Row, arguments, report, side_by_side, unpack
    from tdma_scale.shards.write.sharding import shard_dataset

    options = arguments(__doc__).parse_args()

    def compare(work: str, ours: Callable[[Path], object], peer: Callable[[Path], object]) -> Row:
        with tempfile.TemporaryDirectory() as output:
            # A new folder each time, so that nobody is timed while deleting the last one.
            folders = (Path(output, str(number)) for number in range(100))
            contenders = {OURS: lambda: ours(next(folders)), PEER: lambda: peer(next(folders))}
            return Row(work, side_by_side(contenders, repeats=1 if options.quick else 3, warmup=0))

    def commands(work: str, source: Path) -> Row:
        ours = "from tdma_scale.cli.main import main; main()"
        peer = (
            "import pathlib, sys; from benchmarks.sharding import shard_with_a_loop; "
            "shard_with_a_loop(*map(pathlib.Path, sys.argv[1:]))"
        )

        def python(code: str, *words: object) -> None:
            subprocess.run([sys.executable, "-c", code, *map(str, words)], check=True, capture_output=True)

        return compare(
            work, lambda to: python(ours, "shard", source, to), lambda to: python(peer, source, to)
        )

    def calls(work: str, source: Path, short_side: int | None = None, workers: int | None = None) -> Row:
        return compare(
            work,
            lambda to: shard_dataset(source, to, short_side=short_side, workers=workers),
            lambda to: shard_with_a_loop(source, to, short_side),
        )

    def rows(scratch: Path) -> Iterator[Row]:
        import webdataset  # noqa: F401

        photos = unpack(options.data, "imagenet-sample", scratch) / "imagenet-sample"
        if options.quick:
            few = repeated(photos, scratch / "few", 40)
            yield commands("40 ImageNet JPEGs", few)
            yield calls("40 ImageNet JPEGs to 256 pixels, already imported", few, short_side=256)
            return
        small = unpack(options.data, "cifar100-test", scratch) / "cifar100" / "test"
        many = repeated(photos, scratch / "many", 1500)
        for work, source in (("10,000 CIFAR PNGs", small), ("1,500 ImageNet JPEGs", many)):
            yield commands(work, source)
            yield calls(f"{work}, already imported", source)
            yield calls(f"{work}, already imported, one worker", source, workers=1)
        yield calls("200 ImageNet JPEGs to 256 pixels, already imported", photos, short_side=256)
        yield calls("1,500 ImageNet JPEGs to 256 pixels, already imported", many, short_side=256)

    with tempfile.TemporaryDirectory() as scratch:
        report(rows(Path(scratch)), options)


if __name__ == "__main__":
    main()
