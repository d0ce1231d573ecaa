"""Pictures to measure a network's activations on. They are the same for every dataset."""

import numpy as np
from PIL import Image, ImageDraw

from tdma_scale.data.preprocessing import Pixels, Preprocessing
from tdma_scale.inference.network import Floats
from tdma_scale.inference.runtime.session import normalized

SHAPES = 300


def probes(count: int, preprocessing: Preprocessing) -> list[Floats]:
    return [normalized(pixels, preprocessing) for pixels in drawn_pictures(count, preprocessing.image_size)]


def drawn_pictures(count: int, size: int) -> list[Pixels]:
    """Overlapping shapes of all sizes ("dead leaves"), which have the edges and flat areas of photos."""
    random, side, images = np.random.default_rng(0), 2 * size, []
    for _ in range(count):
        picture = Image.new("RGB", (side, side))
        canvas = ImageDraw.Draw(picture)
        for across in np.sort(side * np.exp(random.uniform(-4.5, -0.3, SHAPES)))[::-1]:
            (x, y), down = random.uniform(0, side, 2), across * random.uniform(0.3, 1)
            colour = np.clip(random.uniform(0, 255) + random.normal(0, 35, 3), 0, 255).astype(int)
            canvas.ellipse((x - across, y - down, x + across, y + down), fill=tuple(colour.tolist()))
        images.append(np.array(picture.resize((size, size))))
    return images
