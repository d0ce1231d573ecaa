"""Every engine and number of processes gives the run that one process gives."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from PIL import Image
from sklearn.datasets import load_digits

from tdma_scale.data.digits import NAMES
from tdma_scale.recipe.files import BUNDLED
from tdma_scale.results.metrics import Predictions
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.write.sharding import shard_dataset
from tests.runs import NO_BATCH_NORM, Runs, accelerate, finish, free_port, start, torchrun

TRAIN = ("-m", "tdma_scale.train")
SHORT = {"epochs": 1, "batch_size": 90, "start": "representation"}
EVERY_KIND = {
    "stages": {
        "representation": {"epochs": 1, "mix": "manifold_mixup", "text_anchor": 1.0},
        "crt": {"augment": "text"},
        "published": SHORT | {"train": "classifier", "cache_features": False, "augment": "noise"},
        "lws": SHORT | {"train": "scales", "sampler": "square_root", "augment": "text", "clip_norm": 0.05},
        "lora": SHORT | {"train": "lora", "mix": "cutmix", "sampler": "progressive", "lr": 0.02},
        "borrowed": SHORT
        | {"train": "classifier", "augment": "borrowed", "standardize": True, "logit_adjustment": 1.0},
        "tau": {"train": "tau_norm", "start": "representation"},
        "means": {"train": "class_means"},
        "prior": {"train": "prior", "start": "representation"},
    }
}
STAGES = list(EVERY_KIND["stages"])
ROUNDING = 2e-5  # a step moves weights by about 1e-2


@pytest.fixture(scope="module")
def shared(digits, tmp_path_factory):
    runs = Runs(digits, tmp_path_factory.mktemp("engines"))
    runs.train("single", NO_BATCH_NORM, EVERY_KIND)
    return runs


def assert_equals_single(runs, name, processes, engine):
    results = runs.results(name)
    assert (results["processes"], results["engine"]) == (processes, engine)
    runs.assert_same_weights("single", name, STAGES, atol=ROUNDING)
    for ours, theirs in zip(runs.log("single"), runs.log(name), strict=True):
        assert [ours[key] for key in ("stage", "step", "lr", "images")] == [
            theirs[key] for key in ("stage", "step", "lr", "images")
        ]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)


def test_the_tolerance_tells_runs_apart(shared):
    shared.train("other rate", NO_BATCH_NORM, EVERY_KIND, {"stages": {"representation": {"lr": 0.0202}}})
    with pytest.raises(AssertionError):
        shared.assert_same_weights("single", "other rate", atol=ROUNDING)


def test_accumulation_and_workers_change_nothing(shared):
    shared.train("parts", NO_BATCH_NORM, EVERY_KIND, {"device_batch": 14, "data": {"workers": 0}})
    assert_equals_single(shared, "parts", 1, "single")


def test_ddp_under_accelerate(shared):
    recipe = shared.recipe("ddp", NO_BATCH_NORM, EVERY_KIND)
    finish(start(*accelerate(2, "--config_file", BUNDLED / "launch/ddp.yaml"), *TRAIN, recipe))
    assert_equals_single(shared, "ddp", 2, "ddp")


@pytest.mark.parametrize("level", [1, 2, 3])
def test_zero(shared, level):
    recipe = shared.recipe(
        f"zero{level}", NO_BATCH_NORM, EVERY_KIND, {"device_batch": 10 if level > 1 else None}
    )
    finish(start(*accelerate(2, "--config_file", BUNDLED / f"launch/zero{level}.yaml"), *TRAIN, recipe))
    assert_equals_single(shared, f"zero{level}", 2, "deepspeed")


def test_zero_in_bf16_with_batch_norm_equals_ddp(runs, monkeypatch):
    monkeypatch.setenv("TDMA_SCALE_CACHE", str(runs.folder / "cache"))  # ZeRO-3 must build the bank
    for name in ("zero3", "ddp"):
        launch = accelerate(2, "--config_file", BUNDLED / f"launch/{name}.yaml", "--mixed_precision", "bf16")
        assert "bfloat16" in finish(start(*launch, *TRAIN, runs.recipe(name, {"precision": "auto"})))
    assert (runs.results("zero3")["processes"], runs.results("zero3")["engine"]) == (2, "deepspeed")
    runs.assert_same_weights("ddp", "zero3", atol=ROUNDING)


@contextmanager
def two_hosts():
    """Each host's command prefix, and the first one's address."""
    names = [f"tdma{os.getpid()}{side}" for side in "ab"]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    try:
        isolated = shutil.which("ip") and all(ip(f"netns add {name}") for name in names)
        isolated = isolated and ip(f"link add v0 netns {names[0]} type veth peer name v1 netns {names[1]}")
        for number, name in enumerate(names if isolated else []):
            assert ip(f"-n {name} addr add 10.213.0.{number + 1}/24 dev v{number}")
            assert ip(f"-n {name} link set v{number} up")
            assert ip(f"-n {name} link set lo up")
        yield (
            ([["ip", "netns", "exec", name] for name in names], "10.213.0.1")
            if isolated
            else ([[], []], "127.0.0.1")
        )
    finally:
        for name in names if shutil.which("ip") else []:
            ip(f"netns delete {name}")


def test_two_hosts_with_accumulation_and_no_shared_output(shared):
    recipe, port = shared.recipe("hosts", NO_BATCH_NORM, EVERY_KIND, {"device_batch": 10}), free_port()
    with two_hosts() as (prefixes, address):
        hosts = [
            start(
                *prefix,
                *accelerate(
                    2, "--num_machines", 2, "--machine_rank", rank, "--main_process_ip", address, port=port
                ),
                *TRAIN,
                recipe,
                *[f"output={shared.folder / 'elsewhere'}"] * rank,
            )
            for rank, prefix in enumerate(prefixes)
        ]
        for host in hosts:
            finish(host)
    assert_equals_single(shared, "hosts", 2, "ddp")
    assert not (shared.folder / "elsewhere").exists()


def test_a_prime_sized_split_in_one_shard_scores_the_same_on_1_2_and_3_ranks(tmp_path):
    digits = load_digits()
    for row in range(200 + 101):
        folder = tmp_path / "images" / ("train" if row < 200 else "test") / NAMES[digits.target[row]]
        folder.mkdir(parents=True, exist_ok=True)
        # Sizes differ, so the images go through the workers, of which there are more than shards.
        Image.fromarray((digits.images[row] * 15).astype("uint8")).resize((16 + row % 3, 16)).save(
            folder / f"{row}.png"
        )
    shard_dataset(tmp_path / "images", tmp_path / "dataset", workers=1)
    assert len(open_dataset(tmp_path / "dataset").manifest.split("train").shards) == 1
    runs = Runs(tmp_path / "dataset", tmp_path)
    first = {"train": "classifier", "start": str(tmp_path / "trained/representation"), "batch_norm": "frozen"}
    runs.train("trained", {"stages": {"representation": {"epochs": 8}, "crt": None}})
    again = {"device_batch": 8, "data": {"workers": 4}, "stages": {"representation": None, "crt": first}}
    runs.train("1", again)
    finish(start(*torchrun(2), *TRAIN, runs.recipe("2", again)))
    finish(start(*accelerate(3), *TRAIN, runs.recipe("3", again)))
    answers = [Predictions.load(tmp_path / name / "crt/predictions.safetensors") for name in "123"]
    assert len(set(answers[0].predicted)) > 5
    for ranks, answer in enumerate(answers, 1):
        assert runs.results(str(ranks))["processes"] == ranks
        assert runs.results(str(ranks))["stages"]["crt"]["samples"] == 101
        assert answer.predicted.tolist() == answers[0].predicted.tolist()
