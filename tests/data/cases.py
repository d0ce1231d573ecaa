"""What the tests of loading share."""

import numpy as np
from PIL import Image, ImageOps

from tdma_scale.data.augment.views import Views
from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.shards.images import open_upright_rgb

MID_TONES = (50, 200)  # No filter clips these, so the order of its two passes does not matter.


def raw_views(size=32, interpolation="bilinear", **augment):
    """Normalising leaves their values from 0 to 255."""
    return Views(
        Preprocessing(size, (0, 0, 0), (1 / 255,) * 3, 1.0, interpolation), ImageAugment(**augment), 0, "s"
    )


def pillow_views(files, views):
    """Each file's box, cut from the whole image and resized by Pillow."""
    images, positions = [open_upright_rgb(data) for data in files], np.arange(len(files))
    boxes = views.boxes(positions, np.array([image.size[::-1] for image in images])).tolist()
    size, resampling = (
        views.preprocessing.image_size,
        Image.Resampling[views.preprocessing.interpolation.upper()],
    )
    crops = []
    for image, (top, left, height, width), flip in zip(images, boxes, views.flips(positions), strict=True):
        crop = image.crop((left, top, left + width, top + height)).resize((size, size), resampling)
        crops.append(np.asarray(ImageOps.mirror(crop) if flip else crop, float))
    return np.stack(crops)


def noise(seed, size, values=(0, 256)):
    """An image in which no pixel can stand in for its neighbour."""
    return Image.fromarray(np.random.default_rng(seed).integers(*values, (size[1], size[0], 3), np.uint8))
