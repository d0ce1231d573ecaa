"""A run survives kills, signals and a full disk, and goes on as if it had never stopped."""

import multiprocessing
import random
import shutil
import signal
import time

import psutil
import pytest

from tdma_scale.distributed.stopping import Stopped, StopRequests
from tdma_scale.errors import UserError
from tdma_scale.recipe.files import BUNDLED
from tdma_scale.runs import checkpoints
from tests.engine.children import train_in_child
from tests.runs import NO_BATCH_NORM, accelerate, finish, start, torchrun, wait_until

TRAIN = ("-m", "tdma_scale.train")
TIMINGS = ("images_per_second", "data_wait_share")


@pytest.fixture(scope="module")
def processes():
    """Children start from a process that has done the imports, so twenty of them take seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.engine.children"])
    return context


def stop_after(monkeypatch, steps):
    answers = iter([0] * (steps - 1) + [signal.SIGTERM])
    monkeypatch.setattr(StopRequests, "pending", lambda _: next(answers, 0))


def untimed(log):
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in log]


def test_twenty_kills_end_bit_identical(runs, processes):
    stages = {"representation": {"epochs": 12, "mix": "mixup"}, "crt": {"epochs": 14, "augment": "text"}}
    settings = {"checkpoint": {"every_steps": 3}, "stages": stages}
    runs.train("whole", settings)
    recipe, folder, chance = runs.recipe("killed", settings), runs.folder / "killed", random.Random(0)
    inside_a_save = 0
    for kill in range(20):
        saving = processes.Event()
        # Every other child lingers in a save, with half of the file written.
        child = processes.Process(
            target=train_in_child, args=(recipe, saving, chance.randint(2, 6), kill % 2)
        )
        child.start()
        assert saving.wait(120)
        time.sleep(chance.uniform(0, 0.02))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        inside_a_save += any(folder.glob("checkpoints/.*"))
        assert len(runs.checkpoints("killed")) <= 3
    assert inside_a_save >= 10
    runs.train("killed", settings)
    runs.assert_same_weights("whole", "killed")
    assert untimed(runs.log("killed")) == untimed(runs.log("whole"))
    assert not list(folder.glob("checkpoints/*"))


@pytest.mark.parametrize("steps", [5, 24, 29])
def test_adamw_and_dropout_resume_exactly_in_either_stage(runs, monkeypatch, steps):
    adamw = {"optimizer": "adamw", "lr": 0.003}
    settings = {
        "model": {"options": {"drop_path_rate": 0.3}},
        "stages": {"representation": adamw, "crt": adamw},
    }
    runs.train("whole", NO_BATCH_NORM, settings)
    stop_after(monkeypatch, steps)
    with pytest.raises(Stopped):
        runs.train("stopped", NO_BATCH_NORM, settings)
    runs.train("stopped", NO_BATCH_NORM, settings)
    runs.assert_same_weights("whole", "stopped")


def test_sigterm_saves_and_the_run_goes_on_under_other_engines(runs):
    settings = NO_BATCH_NORM, {"log_every": 1, "stages": {"representation": {"epochs": 5}}}
    runs.train("whole", *settings)
    recipe, log = runs.recipe("moved", *settings), runs.folder / "moved/metrics.jsonl"
    steps = 0
    for launch in (torchrun(2), accelerate(2, "--config_file", BUNDLED / "launch/zero3.yaml")):
        launcher = start(*launch, *TRAIN, recipe)
        wait_until(lambda steps=steps: log.exists() and log.read_text().count("\n") > steps + 2, launcher)
        max(psutil.Process(launcher.pid).children(), key=lambda rank: rank.pid).terminate()  # one rank only
        assert "Saved representation at step" in finish(launcher, succeeds=False)
        steps = len(runs.log("moved"))
        assert runs.checkpoints("moved")[-1].name == f"representation.{steps:010}.safetensors"
    runs.train("moved", *settings)
    runs.assert_same_weights("whole", "moved", atol=1e-4)
    assert [line["step"] for line in runs.log("moved")] == [line["step"] for line in runs.log("whole")]


def test_a_killed_rank_ends_the_others_and_a_live_run_keeps_others_out(runs):
    endless = {"stages": {"representation": {"epochs": 10_000}}}
    recipe, port = runs.recipe("run", endless), torchrun(1)[-1]
    # A launcher for each rank, as on two hosts, so that no launcher does the ending for them.
    launchers = [
        start(*torchrun(1)[:3], "--nnodes", 2, "--node_rank", rank, "--master_port", port, *TRAIN, recipe)
        for rank in range(2)
    ]
    try:
        log = runs.folder / "run/metrics.jsonl"
        wait_until(lambda: log.exists() and log.stat().st_size, launchers[0])
        with pytest.raises(UserError, match="Another run is live"):
            runs.train("run", endless)
        psutil.Process(launchers[1].pid).children()[0].kill()
        for launcher in launchers:
            finish(launcher, succeeds=False, timeout=60)
    finally:
        for launcher in launchers:
            launcher.terminate()


def test_a_full_disk_loses_nothing_that_was_saved(runs, monkeypatch):
    settings = {"checkpoint": {"every_steps": 5}}
    runs.train("whole", settings)
    save_file = checkpoints.save_file

    def filling(tensors, path, metadata):
        if len(runs.checkpoints("full")) == 2:
            path.write_bytes(b"part")
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", filling)
        with pytest.raises(UserError, match=r"No space left.*intact"):
            runs.train("full", settings)
    assert [path.name.split(".")[1] for path in runs.checkpoints("full")] == ["0000000005", "0000000010"]
    runs.checkpoints("full")[-1].write_bytes(b"damaged by the disk")
    runs.train("full", settings)
    runs.assert_same_weights("whole", "full")


def test_resuming_reads_no_skipped_image(runs, monkeypatch):
    from tdma_scale.shards.read.reader import Reader

    settings = {
        "data": {"eval_split": "none"},
        "stages": {"representation": {"epochs": 1, "batch_size": 27}, "crt": None},
    }
    read, plain_read = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, rows, *rest: read.extend(rows) or plain_read(self, rows, *rest)
    )
    stop_after(monkeypatch, 10)
    with pytest.raises(Stopped):
        runs.train("run", settings)
    read.clear()
    runs.train("run", settings)
    assert 5 * 27 <= len(read) <= 5 * 28  # an odd batch is padded by one row


def test_changes_are_refused_by_name_and_new_stages_are_not(runs, monkeypatch, tmp_path):
    from tdma_scale.data import digits

    runs.train("run")
    before = (runs.folder / "run/crt/model.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match=r"stages.crt.lr: was 0.1, is now 0.3"):
        runs.train("run", {"stages": {"crt": {"lr": 0.3}}})
    monkeypatch.setattr(digits, "IMBALANCE_FACTOR", 10)
    digits.shard_digits(tmp_path / "other")
    with pytest.raises(UserError, match="train split is not the same"):
        runs.train("run", {"data": {"root": str(tmp_path / "other")}})
    more = {
        "log_every": 2,
        "stages": {"again": {"train": "classifier", "start": "representation", "epochs": 1}},
    }
    assert list(runs.train("run", more)["stages"]) == ["representation", "crt", "again"]
    assert (runs.folder / "run/crt/model.safetensors").stat().st_mtime_ns == before


def test_nan_stops_the_run_and_its_remedy_works(runs):
    runs.train("run", {"stages": {"crt": None}})
    good = runs.weights("run", "representation")
    wild = {"checkpoint": {"every_steps": 1}, "stages": {"crt": {"train": "all", "lr": 1e9}}}
    with pytest.raises(UserError, match=r"NaN or infinite.*stages.crt.lr"):
        runs.train("run", wild)
    assert runs.checkpoints("run")
    assert not (runs.folder / "run/crt").exists()
    assert all((runs.weights("run", "representation")[name] == good[name]).all() for name in good)
    tame = {"stages": {"crt": {"lr": 0.01}}}
    runs.train("run", wild, tame)
    runs.train("fresh", wild, tame)
    runs.assert_same_weights("run", "fresh")


def test_files_that_are_not_the_runs_are_left_alone(runs):
    (runs.folder / "run/crt").mkdir(parents=True)
    (runs.folder / "run/crt/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        runs.train("run")
    assert (runs.folder / "run/crt/notes.txt").read_text() == "mine"


def test_nan_that_shows_only_in_evaluation_has_the_same_remedy(runs):
    def stage(lr):
        return {"stages": {"crt": None, "representation": {"max_steps": 1, "lr": lr}}}

    with pytest.raises(UserError, match="outputs are NaN"):
        runs.train("run", stage(1e25))
    assert runs.train("run", stage(0.1))["stages"]["representation"]["samples"] == 500


def test_a_deleted_stage_is_trained_again_in_its_place(runs):
    before = runs.train("run")["stages"]
    shutil.rmtree(runs.folder / "run/representation")
    after = runs.train("run")["stages"]
    assert [(name, after[name]["all"]) for name in after] == [(name, before[name]["all"]) for name in before]
    assert len({file.stat().st_mode for file in (runs.folder / "run/crt").iterdir()}) == 1


def test_every_file_of_a_run_has_the_permissions_of_the_umask(runs, monkeypatch):
    monkeypatch.setattr(checkpoints.Checkpoints, "prune", lambda *_, **__: None)
    runs.train("run", {"data": {"features_dir": str(runs.folder / "run/features")}})
    (runs.folder / "ordinary").touch()
    files = [*(runs.folder / "run").rglob("*.safetensors"), *(runs.folder / "run/features").iterdir()]
    assert {"checkpoints", "features", "crt"} <= {part for file in files for part in file.parts}
    assert {file.stat().st_mode for file in files} == {(runs.folder / "ordinary").stat().st_mode}
