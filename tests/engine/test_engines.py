"""Every engine and number of processes gives the run that one process gives, at sizes that none divides."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_digits

from tdma_scale.data.digits import NAMES
from tdma_scale.recipe.files import BUNDLED
from tdma_scale.results.predictions import Predictions
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.write.sharding import shard_dataset
from tests.engine.children import on_ranks, train_compiled, train_until, train_until_scoring, zero
from tests.training import BIN, NO_BATCH_NORM, Runs, accelerate, finish, free_port, start

TRAIN = ("-m", "tdma_scale.train")
PLUGINS = {"plugins": [str(Path(__file__).parents[1] / "plugins/outside.py")]}
SHORT = {"epochs": 1, "batch_size": 61, "start": "representation"}
EVERY_KIND = PLUGINS | {
    "stages": {
        "representation": {
            "epochs": 2,
            "batch_size": 37,
            "mix": "manifold_mixup",
            "text_anchor": 1.0,
            "eval_every": 1,
            "hooks": ["channels_last"],
        },
        "crt": {"augment": "text", "batch_size": 37},
        "published": SHORT | {"train": "classifier", "cache_features": False, "augment": "noise"},
        "lws": SHORT | {"train": "scales", "sampler": "square_root", "augment": "text", "clip_norm": 0.05},
        "lora": SHORT | {"train": "lora", "mix": "cutmix", "sampler": "progressive", "lr": 0.02},
        "borrowed": SHORT
        | {"train": "classifier", "augment": "borrowed", "standardize": True, "logit_adjustment": 1.0},
        "plugged": SHORT
        | {
            "train": "biases",
            "epochs": 2,
            "loss": "centred",
            "augment": "axes",
            "hooks": ["max_norm"],
            "ema": 0.5,
        },
        "ldam": SHORT
        | {"loss": "ldam", "loss_options": {"scale": 3, "defer": 0}, "lr": 0.002, "eval_every": 1},
        "tau": {"train": "tau_norm", "start": "representation"},
        "means": {"train": "class_means"},
        "prior": {"train": "prior", "start": "representation"},
    }
}
STAGES = list(EVERY_KIND["stages"])
ROUNDING = 2e-5  # a step moves weights by about 1e-2
STOPPED = 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def shared(odd_digits, tmp_path_factory):
    runs = Runs(odd_digits, tmp_path_factory.mktemp("engines"))
    runs.train("single", NO_BATCH_NORM, EVERY_KIND)
    return runs


@pytest.fixture
def odd(odd_digits, tmp_path):
    return Runs(odd_digits, tmp_path)


def train_on(world, runs, recipe, environment=None, stop_after=None):
    statuses, said = on_ranks(world, runs.folder, train_until, recipe, stop_after, environment=environment)
    assert statuses == [STOPPED if stop_after else 0] * world, said
    return said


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


@pytest.mark.parametrize(("name", "engine"), [("ddp", "ddp"), ("zero3", "deepspeed")])
def test_three_ranks_under_accelerate(shared, name, engine, monkeypatch):
    monkeypatch.setenv(
        "TDMA_SCALE_CACHE", str(shared.folder / f"{name}-cache")
    )  # one rank must build the bank
    recipe = shared.recipe(name, NO_BATCH_NORM, EVERY_KIND, {"device_batch": 10})
    finish(start(*accelerate(3, "--config_file", BUNDLED / f"launch/{name}.yaml"), *TRAIN, recipe))
    assert_equals_single(shared, name, 3, engine)


def test_zero_2_with_an_offloaded_optimizer_runs_the_recipes(shared):
    config = {
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "gradient_clipping": 0.01,
    }
    (file := shared.folder / "deepspeed.json").write_text(json.dumps(config | {"train_batch_size": 8}))
    environment = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": file}
    said = train_on(3, shared, shared.recipe("offloaded", NO_BATCH_NORM, EVERY_KIND), environment)
    assert "train_batch_size (see batch_size), gradient_clipping (see clip_norm)" in said
    assert_equals_single(shared, "offloaded", 3, "deepspeed")


def test_a_run_goes_on_from_engine_to_engine(odd):
    stage = {
        "epochs": 4,
        "batch_size": 37,
        "optimizer": "adamw",
        "lr": 0.002,
        "optimizer_options": {"eps": 1e-3},
    }
    settings = NO_BATCH_NORM, {"log_every": 1, "stages": {"representation": stage, "crt": None}}
    odd.train("whole", *settings)
    recipe = odd.recipe("moved", *settings)
    for number, (world, environment) in enumerate([(2, None), (3, zero(3)), (3, zero(1)), (2, zero(2))], 1):
        # The ranks learn of a stop during the step after it.
        assert f"Saved representation at step {4 * number}." in train_on(world, odd, recipe, environment, 3)
    odd.train("moved", *settings)
    odd.assert_same_weights("whole", "moved", ["representation"], atol=ROUNDING)
    assert [line["step"] for line in odd.log("moved")] == list(range(1, 21))


@pytest.mark.parametrize("environment", [None, zero(3)], ids=["ddp", "zero3"])
def test_three_ranks_resume_bit_identically_in_each_stage(odd, environment):
    own = {"batch_size": 37, "loss": "remembering", "ema": 0.7}
    settings = PLUGINS | {"stages": {"representation": own, "crt": own | {"augment": "text", "epochs": 2}}}
    train_on(3, odd, odd.recipe("whole", settings), environment)
    recipe = odd.recipe("stopped", settings)
    assert "Saved representation at step 4" in train_on(3, odd, recipe, environment, 3)
    assert "Saved crt at step 3" in train_on(3, odd, recipe, environment, 6 + 2)
    train_on(3, odd, recipe, environment)
    odd.assert_same_weights("whole", "stopped")


def test_a_hook_that_freezes_and_a_term_that_comes_and_goes_resume_on_two_ranks(odd):
    stage = {"batch_size": 37, "loss": "occasional", "hooks": ["thawing"], "augment": "none"}
    settings = NO_BATCH_NORM, PLUGINS | {"log_every": 1, "stages": {"representation": stage, "crt": None}}
    odd.train("whole", *settings)
    for stop_after in (2, None):
        train_on(2, odd, odd.recipe("ranks", *settings), stop_after=stop_after)
    odd.assert_same_weights("whole", "ranks", ["representation"], atol=ROUNDING)
    whole, ranks = ([line.get("rare", 0) for line in odd.log(name)] for name in ("whole", "ranks"))
    assert ranks == pytest.approx(whole, abs=1e-4)
    assert min(whole) == 0 < max(whole)


def test_zero_in_bf16_with_batch_norm_equals_ddp(odd):
    for name, environment in (("zero3", zero(3)), ("ddp", {})):
        launched = environment | {"ACCELERATE_MIXED_PRECISION": "bf16"}
        assert "bfloat16" in train_on(2, odd, odd.recipe(name, {"precision": "auto"}), launched)
    assert (odd.results("zero3")["processes"], odd.results("zero3")["engine"]) == (2, "deepspeed")
    odd.assert_same_weights("ddp", "zero3", atol=ROUNDING)


@pytest.mark.parametrize("level", [2, 3])
def test_a_stage_is_compiled_under_zero(odd, level):
    settings = {"stages": {"representation": {"max_steps": 3, "batch_size": 37}, "crt": None}}
    train_on(2, odd, odd.recipe("eager", settings))
    recipe = odd.recipe("compiled", settings, {"compile": True})
    statuses, said = on_ranks(2, odd.folder, train_compiled, recipe, environment=zero(level))
    assert (statuses, said.count("convolutions were compiled")) == ([0, 0], 2), said
    odd.assert_same_weights("eager", "compiled", ["representation"], atol=ROUNDING)


def test_a_stop_while_ranks_score_gives_no_traceback(odd):
    statuses, said = on_ranks(2, odd.folder, train_until_scoring, odd.recipe("run"))
    assert statuses == [1, STOPPED], said
    assert "Another process of this run has ended" in said
    assert "Traceback" not in said


@contextmanager
def two_hosts(folder):
    """Each host's command prefix, and the first one's name. As on Debian, it has that name for 127.0.1.1."""
    names = [f"tdma{os.getpid()}{side}" for side in "ab"]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    try:
        isolated = shutil.which("ip") and all(ip(f"netns add {name}") for name in names)
        isolated = isolated and ip(f"link add v0 netns {names[0]} type veth peer name v1 netns {names[1]}")
        prefixes = []
        for number, name in enumerate(names if isolated else []):
            assert ip(f"-n {name} addr add 10.213.0.{number + 1}/24 dev v{number}")
            assert ip(f"-n {name} link set v{number} up")
            assert ip(f"-n {name} link set lo up")
            hosts = folder / f"hosts{number}"
            hosts.write_text(f"127.0.0.1 localhost\n{'10.213.0.1' if number else '127.0.1.1'} node0\n")
            # `ip netns exec` gives the command mounts of its own.
            prefixes.append(
                ["ip", "netns", "exec", name, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
            )
        yield (prefixes, "node0") if isolated else ([[], []], "localhost")
    finally:
        for name in names if shutil.which("ip") else []:
            ip(f"netns delete {name}")


def test_the_slurm_script_on_two_named_hosts_with_no_shared_output(shared, tmp_path):
    recipe = shared.recipe("hosts", NO_BATCH_NORM, EVERY_KIND, {"device_batch": 10})
    with two_hosts(tmp_path) as (prefixes, main):
        stand_ins = {
            "scontrol": f"echo {main}; echo node1",
            "srun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT s"; shift; exec "$@"',
        }
        for name, body in stand_ins.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        job = {"JOB_NODELIST": "both", "JOB_NUM_NODES": 2, "GPUS_ON_NODE": 1, "JOB_ID": free_port()}
        environment = os.environ | {
            "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "",
        }
        hosts = [
            start(
                *prefix,
                *("bash", BUNDLED / "launch/slurm.sbatch", BUNDLED / "launch/ddp.yaml", recipe),
                *[f"output={shared.folder / 'elsewhere'}"] * rank,
                env=environment
                | {f"SLURM_{key}": str(value) for key, value in (job | {"NODEID": rank}).items()},
            )
            for rank, prefix in enumerate(prefixes)
        ]
        try:
            assert all(finish(host).startswith("115 s") for host in hosts)
        finally:
            hosts[1].terminate()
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
    for world in (2, 3):
        train_on(world, runs, runs.recipe(str(world), again))
    answers = [Predictions.load(tmp_path / name / "crt/predictions.safetensors") for name in "123"]
    assert len(set(answers[0].predicted)) > 5
    for ranks, answer in enumerate(answers, 1):
        assert runs.results(str(ranks))["processes"] == ranks
        assert runs.results(str(ranks))["stages"]["crt"]["samples"] == 101
        assert answer.predicted.tolist() == answers[0].predicted.tolist()
