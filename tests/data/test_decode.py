import sys

import numpy as np
import pytest
import torch

from tdma_scale.data import device_decode
from tdma_scale.data.augment.views import Views
from tdma_scale.data.decode import crop_views
from tdma_scale.data.device_decode import crop_views_on_device, prepare, require_decoder
from tdma_scale.data.preprocessing import Preprocessing, model_pixels
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.errors import UserError
from tests.data.cases import MID_TONES, noise, pillow_views, raw_views
from tests.images import encoded, ordinary_files, picture
from tests.kernels.cases import DEVICE


def by_workers(files, views):
    out = np.zeros((len(files), views.preprocessing.image_size, views.preprocessing.image_size, 3), np.uint8)
    crop_views(files, np.arange(len(files)), views, out)
    return out


def by_device(files, views):
    positions = np.arange(len(files))
    prepared = prepare(files, positions, views)
    return crop_views_on_device(prepared, positions, views, torch.device(DEVICE)).cpu().numpy()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_at_full_scale_a_view_is_pillows_to_within_rounding(interpolation):
    files = [encoded(noise(seed, (61, 50), MID_TONES), "JPEG" if seed % 2 else "PNG") for seed in range(12)]
    files += [files[1], files[2], encoded(noise(0, (50, 61), MID_TONES).convert("L"), "JPEG")]
    views = raw_views(32, interpolation)
    assert np.abs(by_workers(files, views) - pillow_views(files, views)).max() <= 2


@pytest.mark.parametrize("route", [by_workers, by_device])
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_training_crops_show_what_pillow_would(real, route, request):
    files, views = list(ordinary_files((400, 300)).values()), raw_views()
    if real:
        photos = request.getfixturevalue("real_data")("imagenet-sample").glob("imagenet-sample/*/*")
        files = [path.read_bytes() for path in sorted(photos)[:60]]
    # A decoder's reduced scale moves a box by under one output pixel, so blocks of pixels are compared.
    differences = (route(files, views) - pillow_views(files, views)).reshape(-1, 4, 8, 4, 8, 3).mean((2, 4))
    assert np.abs(differences).mean() < 3
    assert np.abs(differences).mean((1, 2, 3)).max() < 12  # another box of the image is off by tens


def test_a_reduced_scale_never_leaves_a_box_to_be_enlarged():
    files, views = [encoded(noise(0, (400, 300)), "JPEG", quality=95)] * 30, raw_views()
    ours, wanted = (
        np.diff(crops.astype(float), axis=2).std((1, 2, 3))
        for crops in (by_workers(files, views), pillow_views(files, views))
    )
    assert (ours > 0.75 * wanted).all()


def test_an_uncropped_view_is_evaluations_centre():
    files, preprocessing = [encoded(noise(0, (80, 40)))], Preprocessing(32, crop_fraction=0.8)
    views = Views(preprocessing, ImageAugment("none", flip=False), 0, "s")
    assert np.array_equal(by_workers(files, views)[0], model_pixels(files[0], preprocessing))


@pytest.fixture
def calls(monkeypatch):
    """The sizes of the calls to TorchCodec's decoder, and whether each went through."""
    from torchcodec import decoders

    seen, decode = [], decoders.decode_jpeg

    def watched(files, **options):
        seen.append([len(files), False])
        images = decode(files, **options)
        seen[-1][1] = True
        return images

    monkeypatch.setattr(decoders, "decode_jpeg", watched)
    return seen


@pytest.mark.parametrize("refused", [[5], [0, 7], range(8)])
def test_a_jpeg_that_the_device_refuses_is_decoded_on_the_host(refused, calls, monkeypatch):
    monkeypatch.setattr(torch.cpu, "synchronize", lambda _: calls.append("waited"))
    files, views = [encoded(picture(seed, (60, 50)), "JPEG") for seed in range(8)], raw_views()
    wanted = pillow_views(files, views)
    for row in refused:  # TorchCodec minds the loss of the end marker, and simplejpeg does not
        files[row] = files[row][:-2]
    assert np.abs(by_device(files, views) - wanted).max() <= (2 if DEVICE == "cpu" else 12)
    if DEVICE == "cpu":
        made = [call for call in calls if call != "waited"]
        assert sum(count for count, passed in made if passed) == 8 - len(refused)
        assert calls == [step for call in made for step in ([call] if call[1] else [call, "waited"])]


def test_the_device_gets_a_bounded_number_of_pixels_at_a_time(calls, monkeypatch):
    files = [encoded(picture(seed, (60, 50)), "JPEG") for seed in range(5)]
    files += [encoded(picture(0, (70, 50)), "JPEG"), encoded(noise(0, (60, 50)), "JPEG", quality=100)]
    whole = by_device(files, raw_views()).astype(int)
    monkeypatch.setattr(device_decode, "CALL_PIXELS", 6000)
    monkeypatch.setattr(device_decode, "MAX_PIXELS", 3000)
    monkeypatch.setattr(device_decode, "MAX_FILE_BYTES", len(files[-1]) - 1)
    assert np.abs(by_device(files, raw_views()) - whole).mean() < 1
    assert [count for count, _ in calls] == [7, 2, 2, 1]


def test_a_decoder_that_cannot_work_is_reported_at_the_start(monkeypatch):
    require_decoder(torch.device(DEVICE))
    with pytest.raises(UserError, match=r"data\.decode=workers"):
        require_decoder(torch.device("meta"))
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(UserError, match="needs TorchCodec"):
        require_decoder(torch.device(DEVICE))
