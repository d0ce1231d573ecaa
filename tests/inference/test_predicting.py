"""One answer for an image, from a run's scoring, `evaluate`, `predict` and Python."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tdma_scale import load_model
from tdma_scale.data.preprocessing import model_pixels
from tdma_scale.data.transforms import normalize
from tdma_scale.errors import UserError
from tdma_scale.inference import guard
from tdma_scale.model.folder import load_config, save_model
from tdma_scale.model.stored import backbone_digest
from tests.images import encoded, picture, write
from tests.inference.models import call, features_of, reader_of, sharded, small_model


def files_of(dataset):
    photos = Path(dataset.name).parent / "photos"
    return [str(photos / path) for path in dataset.origins("train").paths]


def predicted(capsys, *words):
    capsys.readouterr()
    call("predict", *words, "--json")
    return json.loads(capsys.readouterr().out)


def with_close_calls(model, features):
    """A head whose classes all meet at the mean feature, so that small errors show."""
    model.head.weight.data *= 3 / features.std(0).mean()
    model.head.bias.data = -model.head.weight.data @ features.mean(0)


@pytest.mark.parametrize("case", ["int8", "int8 with flips", "pytorch with flips", "thumbnails"])
def test_an_image_gets_the_same_answer_everywhere(case, pictures, tmp_path, cache, capsys, request):
    if "int8" in case:
        request.getfixturevalue("long_job")
    model = small_model(flip_average="flips" in case, fit="crop")
    if case == "thumbnails":
        pictures = sharded(tmp_path, {"a": range(5), "b": range(5, 9)}, (40, 40))
    reader, files = reader_of(pictures, "fast"), files_of(pictures)
    with_close_calls(model, features_of(reader, model))
    scored, _ = reader.evaluate(model, "train")
    save_model(model, folder := tmp_path / "model")
    assert load_config(folder).plan.precision == ("int8" if "int8" in case else "auto")

    rows = predicted(capsys, folder, *files)
    assert [row["labels"][0] for row in rows] == ["abc"[label] for label in scored.predicted]
    assert [row["scores"][0] for row in rows] == pytest.approx(scored.confidence, abs=1e-6)
    assert predicted(capsys, folder, files[5]) == rows[5:6]
    shutil.rmtree(cache)  # as on another machine
    assert load_model(folder).predict(files[::-1]) == rows[::-1]
    assert load_model(folder).predict([Image.open(file) for file in files[:3]]) == rows[:3]
    again, _ = reader_of(pictures).evaluate(load_model(folder), "train", final=True)
    assert np.array_equal(again.confidence, scored.confidence)

    settings = model.config.preprocessing
    pixels = torch.stack(
        [torch.from_numpy(model_pixels(Path(file).read_bytes(), settings)) for file in files]
    )
    images = normalize(pixels.permute(0, 3, 1, 2), settings)
    exact = load_model(folder)(images).softmax(1).amax(1).tolist()
    in_fp32 = predicted(capsys, folder, *files, "--precision", "fp32")
    assert [row["scores"][0] for row in in_fp32] == pytest.approx(exact, abs=1e-4)
    assert (in_fp32 != rows) == ("int8" in case)


def test_predict_needs_no_pytorch_once_the_model_is_compiled(pictures, tmp_path, long_job, cache, capsys):
    model, photo = small_model(), files_of(pictures)[0]
    features_of(reader_of(pictures, "fast"), model)
    save_model(model, tmp_path / "model")
    program = "import sys; sys.modules['torch'] = None; from tdma_scale.cli.main import main; main()"
    command = [sys.executable, "-c", program, "predict", tmp_path / "model", photo, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for file in (cache / "compiled").iterdir():
        file.write_bytes(file.read_bytes()[:-9] + b"overwrote")
    assert predicted(capsys, tmp_path / "model", photo) == json.loads(done.stdout)


def test_other_weights_get_neither_the_plan_nor_the_compiled_form(pictures, tmp_path, long_job, capsys):
    model, other, photo = small_model(), small_model(seed=1), files_of(pictures)[0]
    features_of(reader_of(pictures, "fast"), model)
    save_model(model, tmp_path / "model")
    other.config = model.config
    save_model(other, tmp_path / "other")
    assert load_config(tmp_path / "other").plan is None
    shutil.copy(tmp_path / "other/model.safetensors", tmp_path / "model")
    assert predicted(capsys, tmp_path / "model", photo) == predicted(capsys, tmp_path / "other", photo)

    loaded = load_model(tmp_path / "model")
    before = loaded.predict(photo)
    loaded.backbone.norm.bias.data += 1
    assert copy.deepcopy(loaded).predict(photo) == loaded.predict(photo) != before


def test_a_folders_digest_is_that_of_the_model(tmp_path):
    model = small_model("test_resnet")  # BatchNorm has an integer of no dimensions
    save_model(model.to(memory_format=torch.channels_last), tmp_path)
    assert backbone_digest(tmp_path) == model.backbone_digest()


def test_images_that_int8_cannot_tell_apart_run_at_higher_precision(tmp_path, long_job):
    """They differ in one faint speck, as sound and faulty parts may."""
    for number in range(8):
        pixels = np.array(picture(0, (80, 80)))
        pixels[9 * number, 5 * number] ^= 4
        write(tmp_path / f"photos/{'ab'[number % 2]}/{number}.png", encoded(Image.fromarray(pixels)))
    dataset, model = sharded(tmp_path, {}), small_model()
    fast = features_of(reader_of(dataset, "fast"), model)
    assert model.config.plan.precision == "auto"
    assert torch.equal(fast, features_of(reader_of(dataset, "fp32", tmp_path / "cold"), model))


def test_the_guard_looks_at_the_same_images_in_any_order():
    chance = np.random.default_rng(0)
    digests = chance.integers(0, 2**63, 100, np.uint64).repeat(2)
    shuffled = chance.permutation(digests)
    chosen = set(digests[guard.guard_samples(digests)])
    assert len(chosen) == guard.IMAGES
    assert chosen == set(shuffled[guard.guard_samples(shuffled)])


def test_a_short_job_compiles_nothing(pictures, cache):
    features_of(reader_of(pictures, "fast"), small_model())
    assert [folder.name for folder in cache.iterdir()] == ["features"]


@pytest.mark.parametrize("name", ["head.bias", "backbone.norm.weight"])
def test_every_command_refuses_weights_that_are_nan(name, pictures, tmp_path, capsys):
    model = small_model()
    model.get_parameter(name).data[1] = torch.nan
    save_model(model, tmp_path / "model")
    for words in (
        ["predict", files_of(pictures)[0], "--json"],
        ["evaluate", pictures.name],
        ["export", tmp_path / "out"],
    ):
        with pytest.raises(UserError, match=f"hold NaN, first in {name}"):
            call(words[0], tmp_path / "model", *words[1:])
    assert not capsys.readouterr().out


def test_predict_from_python_gives_a_row_for_each_or_says_why_not(pictures, tmp_path):
    save_model(small_model(), tmp_path)
    model, photo = load_model(tmp_path), Path(files_of(pictures)[0])
    opened = Image.open(photo)
    rows = model.predict([photo, photo, opened, opened, opened.convert("RGBA")], top=9)
    assert [row["path"] for row in rows] == [str(photo)] * 4 + [""]
    assert all(row["scores"] == rows[0]["scores"] for row in rows)
    assert sum(rows[0]["scores"]) == pytest.approx(1, abs=1e-5)
    assert len(model.predict(photo.parent)) == len(list(photo.parent.iterdir()))
    assert model.predict([]) == []
    with pytest.raises(UserError, match=r"gone\.jpg: no such file"):
        model.predict([photo, "gone.jpg"])
    with pytest.raises(UserError, match="paths and Pillow images, not Tensor"):
        model.predict(torch.zeros(1, 3, 80, 80))


def test_the_fit_and_window_are_stored_and_a_first_version_is_a_crop(tmp_path):
    model = small_model(fit="pad", window=(100, 4000))
    save_model(model, tmp_path)
    assert load_config(tmp_path).preprocessing == model.config.preprocessing
    assert json.loads((tmp_path / "config.json").read_text())["version"] == 2
    old = next(Path(__file__).parents[1].glob("formats/v1/run/*/config.json")).parent
    assert (load_config(old).preprocessing.fit, load_config(old).preprocessing.window) == ("crop", None)
