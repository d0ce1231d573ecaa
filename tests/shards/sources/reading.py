"""Makes sources out of lists of names, and reads them."""

import io
from functools import cache

from PIL import ImageDraw
from PIL.Image import new

from tdma_scale.shards.sources.reading import SourceOptions, read_source
from tests.images import encoded, picture, write

KINDS = {"png": "PNG", "jpg": "JPEG", "bmp": "BMP", "tif": "TIFF"}


@cache
def photo(suffix, size=(40, 30)):
    return encoded(picture(0, size), KINDS[suffix])


@cache
def mask(suffix, size=(40, 30)):
    image = new("L", size)
    ImageDraw.Draw(image).ellipse((5, 5, 25, 20), fill=255)
    return encoded(image, KINDS[suffix])


def files(root, names, content=photo):
    for name in names:
        write(root / name, content(name.rpartition(".")[2]))
    return root


def folders(root, names):
    """Two images in each of the folders that `names` lists, with commas between them."""
    return files(root, [f"{name.strip()}/{n}.png" for name in names.split(",") for n in range(2)])


def read(source, **options):
    return read_source(source, io.BytesIO(), SourceOptions(**options))


def classes(source):
    return {name: " ".join(sorted({one.label for one in part})) for name, part in source.splits.items()}


def said(source):
    return "\n".join(source.remarks)
