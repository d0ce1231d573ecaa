import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms import functional

from tdma_scale.data.preprocessing import FITS, Preprocessing, model_pixels
from tdma_scale.errors import UserError
from tests.data.cases import noise
from tests.images import encoded, ordinary_files, picture
from tests.manual import blocks, run_examples

SIZES = [(300, 100), (67, 200), (50, 50), (9, 14), (33, 32)]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", SIZES)
def test_each_fit_is_its_usual_form(size, interpolation):
    image, resampling = noise(0, size), Image.Resampling[interpolation.upper()]
    wanted = {
        "crop": functional.center_crop(functional.resize(image, 36, resampling), 32),
        "squash": image.resize((32, 32), resampling),
        "pad": ImageOps.pad(image, (32, 32), resampling, color=(124, 116, 104)),
    }
    for fit in FITS:
        ours = model_pixels(encoded(image), Preprocessing(32, interpolation=interpolation, fit=fit))
        assert ours.dtype == np.uint8
        assert np.array_equal(ours, wanted[fit]), fit


@pytest.mark.parametrize("size", [(3000, 1), (2, 3000)])
def test_a_thin_strip(size):
    image = Image.new("RGB", size, (9, 99, 199))
    shown = [(model_pixels(image, Preprocessing(8, fit=fit)) == (9, 99, 199)).all(2).sum() for fit in FITS]
    assert shown == [64, 64, 8]


def test_the_centre_of_a_long_strip():
    image = noise(0, (20, 900))
    wanted = functional.center_crop(functional.resize(image, 9), 8)
    assert np.abs(model_pixels(image, Preprocessing(8)) - np.asarray(wanted, int)).max() <= 1


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("fit", FITS)
def test_a_file_and_its_opened_image_give_the_same_pixels(fit):
    preprocessing = Preprocessing(16, fit=fit)
    for name, data in ordinary_files((320, 160)).items():
        ours, image = model_pixels(data, preprocessing), Image.open(io.BytesIO(data))
        assert np.array_equal(model_pixels(image, preprocessing), ours), name
        at_full_scale = model_pixels(image.copy(), preprocessing)
        assert np.abs(ours - at_full_scale.astype(int)).mean() <= (0 if fit == "crop" else 1.5), name
        assert sorted(image.convert("RGB").size) == [160, 320]  # the caller's is as it was


def test_an_image_that_the_caller_changed_is_taken_as_it_is():
    pages = encoded(noise(0, (8, 8)), "TIFF", save_all=True, append_images=[noise(1, (8, 8))])
    image, preprocessing = Image.open(io.BytesIO(pages)), Preprocessing(8, fit="squash")
    image.seek(1)
    assert np.array_equal(model_pixels(image, preprocessing), noise(1, (8, 8)))
    image = Image.open(io.BytesIO(encoded(picture(0), "JPEG")))
    image.paste("black", (0, 0, *image.size))
    assert not model_pixels(image, preprocessing).any()


@pytest.mark.parametrize(
    ("fit", "shape", "reduction"),
    [
        ("crop", (3000, 4000), 1),
        ("crop", (6000, 8000), 8),
        ("crop", (2000, 9000), 2),
        ("squash", (895, 4000), 1),
        ("squash", (4000, 896), 2),
        ("pad", (896, 4000), 8),
    ],
)
def test_a_reduced_scale_keeps_twice_the_pixels_needed(fit, shape, reduction):
    assert Preprocessing(224, fit=fit).reduction(*shape) == reduction


def test_a_stored_preprocessing_is_checked_and_comes_back_equal():
    assert {Preprocessing(8, [0, 0, 0], window=[0, 1023])} == {Preprocessing(8, (0, 0, 0), window=(0, 1023))}
    with pytest.raises(UserError, match="crop, squash or pad, not 'stretch'"):
        Preprocessing(8, fit="stretch")


def test_the_manuals_example(tmp_path):
    (tmp_path / "fits.py").write_text(blocks("images.md", "python")[0])
    run_examples("images.md", tmp_path, numbers=True)


def test_it_needs_no_torch():
    script = "import sys, tdma_scale.data.preprocessing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
