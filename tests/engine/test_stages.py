"""What each kind of stage does to a model."""

import json
import math
import subprocess
import sys

import pytest
import torch

from tdma_scale import load_model, make_loader
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.engine.step.schedule import Schedule
from tdma_scale.errors import UserError
from tdma_scale.recipe.schema import Stage
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders
from tests.training import NO_BATCH_NORM, Runs

ONE_STAGE = {"stages": {"crt": None}}


def test_one_step_is_plain_sgd(runs):
    still = {"data": {"images": {"crop": "none"}}, "stages": {"crt": None}}
    stage = {"epochs": 1, "batch_size": 405, "augment": "none", "weight_decay": 0.01}
    for name, lr in (("start", 0.0), ("stepped", 0.5)):
        runs.train(name, NO_BATCH_NORM, still, {"stages": {"representation": stage | {"lr": lr}}})
    model = load_model(runs.folder / "start/representation")
    ((images, labels),) = make_loader(
        runs.dataset, "train", 405, 32, augment=ImageAugment("none", flip=False)
    )
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    torch.optim.SGD(model.parameters(), 0.5, weight_decay=0.01).step()
    torch.testing.assert_close(
        model.state_dict(), runs.weights("stepped", "representation"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("cached", [True, False])
def test_crt_keeps_the_backbones_weights_and_updates_its_statistics(runs, cached):
    scores = runs.train(
        "run", {"stages": {"representation": {"epochs": 8}, "crt": {"cache_features": cached, "epochs": 6}}}
    )
    before, after = runs.weights("run", "representation"), runs.weights("run")
    for name in before:
        assert torch.equal(before[name], after[name]) != any(
            part in name for part in ("head.", "running", "tracked")
        )
    assert scores["stages"]["crt"]["few"] > scores["stages"]["representation"]["few"] + 5
    assert {"clean_loss", "augmented_loss", "images_per_second", "data_wait_share"} <= runs.log("run")[
        0
    ].keys()


def test_crt_from_another_runs_model_and_kept_features(runs, monkeypatch):
    from tdma_scale.inference.eager import EagerNetwork

    runs.train("first")
    start = {"stages": {"representation": None, "crt": {"start": str(runs.folder / "first/representation")}}}
    kept = {"data": {"features_dir": str(runs.folder / "features")}}
    runs.train("second", start, kept)
    with monkeypatch.context() as patch:
        patch.delattr(EagerNetwork, "_run")
        runs.train("third", start, kept)
    for name in ("second", "third"):
        runs.assert_same_weights("first", name, ["crt"])
        assert runs.results(name)["stages"]["crt"]["all"] == runs.results("first")["stages"]["crt"]["all"]
    runs.train("fourth", start, kept, {"data": {"images": {"padding": 2}}})
    assert len(list((runs.folder / "features").iterdir())) == 2 * 3  # views, test images and known ones


@pytest.mark.parametrize(
    ("sampler", "adjusted", "remaining"), [("instance", 0, 1), ("instance", 1, 0), ("class_balanced", 0, 0)]
)
def test_the_prior_comes_from_the_sampler_and_is_never_removed_twice(runs, sampler, adjusted, remaining):
    first = {"sampler": sampler, "logit_adjustment": adjusted, "epochs": 1}
    runs.train(
        "run",
        ONE_STAGE,
        {"stages": {"representation": first, "prior": {"train": "prior"}, "again": {"train": "prior"}}},
    )
    counts = torch.tensor(load_model(runs.folder / "run/prior").config.train_counts)
    shift = runs.weights("run", "representation")["head.bias"] - runs.weights("run", "again")["head.bias"]
    torch.testing.assert_close(shift, remaining * (counts / counts.float().mean()).log())


def test_the_authors_sign_is_the_opposite_shift(runs):
    """With a learned projection, −Δ and a projection of −P are the same, so the sign shows under identity."""
    settings = {"model": {"options": {"widths": [8, 128]}}, "text": {"projection": "identity"}}
    losses = {}
    for name, sign, strength in (("paper", "paper", 1), ("authors", "authors", 1), ("none", "paper", 0)):
        stage = {"lr": 0.0, "max_steps": 1, "strength": 0.02 * strength, "combine": "sum"}
        runs.train(name, ONE_STAGE, settings, {"text": {"sign": sign}, "stages": {"representation": stage}})
        (line,) = runs.log(name)
        assert line["loss"] == pytest.approx(line["clean_loss"] + line["augmented_loss"])
        losses[name] = line["augmented_loss"] - line["clean_loss"]
    assert abs(losses["none"]) < 2e-6 < abs(losses["paper"]) / 10
    assert losses["authors"] == pytest.approx(-losses["paper"], rel=0.2)


def test_schedules():
    def factors(**settings):
        schedule = Schedule.of(Stage(epochs=2, batch_size=10, **settings), 35, world=1, most_rows=64)
        return [schedule.rate_factor(step) for step in range(schedule.steps)]

    assert factors(schedule="step") == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert factors(schedule="linear", warmup=0.5) == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]
    assert factors() == pytest.approx([math.cos(math.pi * step / 16) ** 2 for step in range(8)])
    fitted = [Schedule.of(Stage(batch_size=None), images, 1, 32) for images in (200, 10_000, 200_000)]
    assert [(one.batch_size, one.accumulation) for one in fitted] == [(16, 1), (128, 4), (256, 8)]


def test_tensorboard_gets_speed_and_waiting(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs.train("run", {"tracking": "tensorboard"})
    events = EventAccumulator(str(runs.folder / "run/tracking/tdma_scale")).Reload()
    logged = [line["images_per_second"] for line in runs.log("run") if line["stage"] == "crt"]
    assert [event.value for event in events.Scalars("crt/images_per_second")] == pytest.approx(logged)
    assert all(0 <= event.value <= 1 for event in events.Scalars("representation/data_wait_share"))


def test_numbered_classes_refuse_text_before_any_step(tmp_path):
    shard_dataset(class_folders(tmp_path / "images", {"001": 3, "002": 3}), tmp_path / "dataset", workers=1)
    runs = Runs(tmp_path / "dataset", tmp_path)
    with pytest.raises(UserError, match="--class-names"):
        runs.train("run", {"stages": {"representation": {"augment": "none"}, "crt": {"augment": "text"}}})
    assert not (tmp_path / "run/representation").exists()
    assert (
        runs.train("run", {"stages": {"representation": {"augment": "none"}}})["stages"]["crt"]["all"] is None
    )


def test_training_from_a_built_bank_imports_no_text_library(runs):
    runs.train("first", ONE_STAGE)
    code = (
        "import json, sys; from tdma_scale.cli.training import train; train(sys.argv[1]);"
        "print(json.dumps([name in sys.modules for name in ('transformers', 'open_clip')]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, runs.recipe("second", {"report": True})], capture_output=True
    )
    assert json.loads(done.stdout.splitlines()[-1]) == [False, False]


def test_a_compiled_stage_ends_at_the_same_weights(runs, monkeypatch):
    compile_module = torch.nn.Module.compile
    # Tracing is what our code can break. Generating code for the trace would take a minute.
    monkeypatch.setattr(
        torch.nn.Module,
        "compile",
        lambda self, **_: compile_module(self, backend="aot_eager", fullgraph=True),
    )
    stage = {"stages": {"representation": {"max_steps": 4, "mix": "mixup"}}}
    runs.train("eager", ONE_STAGE, stage)
    runs.train("compiled", ONE_STAGE, stage, {"compile": True})
    runs.assert_same_weights("eager", "compiled", ["representation"], atol=2e-5)


def test_a_start_is_checked_before_any_work_and_takes_this_recipes_evaluation(runs):
    runs.train("first", ONE_STAGE)
    later = {"stages": {"crt": {"start": str(runs.folder / "first/representation")}}}
    with pytest.raises(UserError, match="trained at 16 pixels"):
        runs.train("run", later, {"data": {"image_size": 32}})
    with pytest.raises(UserError, match="nor one of the stages: representation"):
        runs.train("run", {"stages": {"crt": {"start": "representaton"}}})
    assert not (runs.folder / "run").exists()
    runs.train("run", later, {"model": {"flip_average": True}, "data": {"crop_fraction": 0.5}})
    config = load_model(runs.folder / "run/crt").config
    assert (config.flip_average, config.preprocessing.crop_fraction) == (True, 0.5)


def test_nothing_is_downloaded_into_a_folder_of_the_users(runs, monkeypatch):
    monkeypatch.delattr("tdma_scale.shards.write.download.download_cifar")
    photos = class_folders(runs.folder / "photos", {"ant": 1})
    with pytest.raises(UserError, match="is not a dataset"):
        runs.train("run", {"data": {"root": str(photos), "download": "cifar100"}})


def test_running_out_of_memory_names_the_remedy(runs, monkeypatch):
    def step(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("tdma_scale.engine.step.stepper.Stepper.step", step)
    with pytest.raises(UserError, match="device_batch=16"):
        runs.train("run", {"device_batch": 32})
