"""Image files made for a test."""

import io

import numpy as np
import pillow_heif
import tifffile
from PIL import Image


def picture(seed, size=(40, 30)):
    """A smooth RGB image, different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


def tiff(values, **options):
    data = io.BytesIO()
    tifffile.imwrite(data, values, **options)
    return data.getvalue()


def heic(image, **options):
    data = io.BytesIO()
    pillow_heif.from_pillow(image).save(data, quality=95, **options)
    return data.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def class_folders(root, counts, first_seed=0, size=(40, 30)):
    seeds = iter(range(first_seed, 10**9))
    for name, count in counts.items():
        for number in range(count):
            write(root / name / f"{number}.png", encoded(picture(next(seeds), size)))
    return root


def ordinary_files(size=(40, 30)):
    """One picture as cameras and editors save it, by file name."""
    image = picture(1, size)
    turned = Image.Exif()
    turned[274] = 6
    return {
        "plain.jpg": encoded(image, "JPEG", quality=95),
        "UPPER.JPEG": encoded(image, "JPEG", quality=95, progressive=True),
        "png in disguise.jpg": encoded(image),
        "v1.2.final.webp": encoded(image, "WEBP", lossless=True),
        "写真.bmp": encoded(image, "BMP"),
        "scan.tiff": encoded(image, "TIFF"),
        "no extension": encoded(image),
        "cmyk.jpg": encoded(image.convert("CMYK"), "JPEG", quality=95),
        "palette.png": encoded(image.quantize(256)),
        "alpha.png": encoded(image.convert("RGBA")),
        "turned.jpg": encoded(image.transpose(Image.Transpose.ROTATE_90), "JPEG", quality=95, exif=turned),
        "broken exif.jpg": encoded(image, "JPEG", quality=95, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    }
