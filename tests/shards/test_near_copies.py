import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from benchmarks.near_copies import KINDS, made_up
from tdma_scale.shards.near_copies import FINGERPRINT, clusters, renumbered, with_groups
from tdma_scale.shards.write.checking import Rendering, check_image
from tests.images import encoded, heic, picture


def numbers(files, rendering=None):
    fingerprints = b"".join(check_image(data, rendering or Rendering()).fingerprint for data in files)
    return clusters(np.arange(len(files), dtype=np.uint64), np.frombuffer(fingerprints, FINGERPRINT)).tolist()


@pytest.mark.parametrize("short_side", [None, 100])
def test_copies_of_every_kind_are_one_cluster(short_side):
    photo, turned = picture(0, (301, 227)), Image.Exif()
    turned[274] = 6
    copies = [
        encoded(photo),
        encoded(photo, "JPEG", quality=20),
        encoded(photo.resize((90, 70)), "WEBP"),
        encoded(photo.resize((1200, 1200)), "JPEG"),
        encoded(photo.convert("CMYK"), "JPEG"),
        encoded(photo.convert("L"), "JPEG"),
        encoded(photo.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=turned),
        encoded(photo.point(lambda level: 0.8 * level), "JPEG"),
        encoded(photo.crop((3, 3, 298, 224)), "JPEG"),
        heic(photo.resize((128, 96))),
    ]
    others = [encoded(ImageOps.mirror(photo)), *(encoded(picture(seed)) for seed in range(1, 30))]
    assert numbers(copies + others, Rendering(short_side)) == [0] * len(copies) + list(range(1, 31))


def spot(x, colour, ground="white"):
    image = Image.new("RGB", (128, 128), ground)
    ImageDraw.Draw(image).ellipse((x, 50, x + 20, 70), colour)
    return image


@pytest.mark.parametrize(
    "images",
    [
        [spot(x, "black") for x in range(0, 100, 7)],
        [spot(50, colour) for colour in ("#ff0000", "#008200", "#3030ff")],
        [Image.new("L", (64, 64), level) for level in range(100, 120)],
        [Image.fromarray(np.random.default_rng(n).integers(120, 136, (200, 200), "u1")) for n in range(20)],
        [picture(0).point(lambda level, n=n: level // 2 + 5 * n) for n in range(20)],
    ],
    ids=["place", "colour", "flat", "noise", "brightness"],
)
def test_images_that_differ_in_one_plain_way_are_distinct(images):
    assert numbers([encoded(image) for image in images]) == list(range(len(images)))


@pytest.mark.parametrize("kind", KINDS)
def test_planted_copies_are_found_however_the_hashes_are_spread(kind):
    fingerprints, originals = made_up(kind, 5000)
    assert (clusters(np.arange(5000, dtype=np.uint64), fingerprints) == originals).all()


@pytest.mark.parametrize("seed", range(10))
def test_groups_and_clusters_join_as_connected_components(seed):
    random = np.random.default_rng(seed)
    copies, names = renumbered(random.integers(0, 150, 200)), random.integers(0, 120, 200)
    linked = (copies == copies[:, None]) | ((names == names[:, None]) & (names > 20))
    expected = renumbered(connected_components(coo_array(linked))[1])
    assert (with_groups(copies, [str(name) if name > 20 else "" for name in names]) == expected).all()
