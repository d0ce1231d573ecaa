"""The `shard` command against a script that checks with Pillow and runs a `ShardWriter` on every core.

Each contender is a whole command in a new process. The script is given what a careful user would give it:
it keeps webdataset from importing torch, forks its workers after its imports (by forkserver each would
repeat them), and decodes JPEGs at a reduced scale. It writes no index, checksums or fingerprints.
"""

import io
import multiprocessing
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

PEER = "ShardWriter on every core"


def write_part(pattern: str, samples: Sequence[tuple[int, Path, int]], short_side: int | None) -> None:
    import webdataset
    from PIL import Image

    with webdataset.ShardWriter(pattern, maxsize=1e8, verbose=0) as writer:
        for key, file, label in samples:
            data, extension = file.read_bytes(), file.suffix[1:].lower()
            image = Image.open(io.BytesIO(data))
            if short_side is not None and min(image.size) > short_side:
                scale = short_side / min(image.size)
                size = round(image.width * scale), round(image.height * scale)
                image.draft(None, (2 * short_side, 2 * short_side))
                encoded = io.BytesIO()
                image.convert("RGB").resize(size).save(encoded, "JPEG", quality=90)
                data, extension = encoded.getvalue(), "jpg"
            else:
                image.draft("L", (1, 1))
                image.load()
            writer.write({"__key__": f"{key:09d}", extension: data, "cls": label})


def shard_with_a_script(source: str, dataset: str, cores: str, short_side: str | None = None) -> None:
    sys.modules["torch"] = None
    for module in ("webdataset", "PIL.JpegImagePlugin", "PIL.PngImagePlugin"):
        import_module(module)
    labels = {folder.name: number for number, folder in enumerate(sorted(Path(source).iterdir()))}
    files = sorted(Path(source).glob("*/*"))
    random.Random(0).shuffle(files)
    samples = [(key, file, labels[file.parent.name]) for key, file in enumerate(files)]
    Path(dataset).mkdir()
    count, side = int(cores), int(short_side) if short_side else None
    parts = [(f"{dataset}/train-{n}-%06d.tar", samples[n::count], side) for n in range(count)]
    with multiprocessing.get_context("fork").Pool(count) as pool:
        pool.starmap(write_part, parts)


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
    from tdma_scale.shards.workers import usable_cores

    options = arguments(__doc__).parse_args()
    ours = "from tdma_scale.cli.main import main; main()"
    peer = "import sys, benchmarks.sharding as script; script.shard_with_a_script(*sys.argv[1:])"

    def python(code: str, *words: object) -> None:
        subprocess.run([sys.executable, "-c", code, *map(str, words)], check=True, capture_output=True)

    def compare(work: str, source: Path, *flags: object, short_side: int | None = None) -> Row:
        shrink = ["--short-side", short_side] if short_side else []
        with tempfile.TemporaryDirectory() as output:
            # A new folder each time, so that nobody is timed while deleting the last one.
            folders = (Path(output, str(number)) for number in range(100))
            contenders = {
                OURS: lambda: python(ours, "shard", source, next(folders), *flags, *shrink),
                PEER: lambda: python(peer, source, next(folders), usable_cores(), *shrink[1:]),
            }
            repeats, warmup = (1, 0) if options.quick else (3, 1)
            return Row(work, side_by_side(contenders, repeats=repeats, warmup=warmup))

    def rows(scratch: Path) -> Iterator[Row]:
        photos = unpack(options.data, "imagenet-sample", scratch) / "imagenet-sample"
        count = 40 if options.quick else 10_000
        many = repeated(photos, scratch / "many", count)
        yield compare(f"{count:,} ImageNet JPEGs", many)
        count = 40 if options.quick else 3_000
        fewer = repeated(photos, scratch / "fewer", count)
        yield compare(f"{count:,} ImageNet JPEGs to 256 pixels", fewer, short_side=256)
        if not options.quick:
            small = unpack(options.data, "cifar100-test", scratch) / "cifar100" / "test"
            yield compare("10,000 CIFAR PNGs", small)
            yield compare("10,000 CIFAR PNGs, ours with --holdout", small, "--holdout", 0.1)

    with tempfile.TemporaryDirectory() as scratch:
        report(rows(Path(scratch)), options)


if __name__ == "__main__":
    main()
