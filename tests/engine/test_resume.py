"""A run survives kills, signals and a full disk, and goes on as if it had never stopped."""

import itertools
import random
import shutil
import signal
import time
from functools import partial

import psutil
import pytest
import torch

from tdma_scale.data.loader import TrainStream
from tdma_scale.distributed.stopping import Stopped
from tdma_scale.errors import UserError
from tdma_scale.runs import checkpoints
from tests.engine.children import CHILDREN, train_in_child
from tests.training import NO_BATCH_NORM, finish, start, stop_after, torchrun, wait_until

TRAIN = ("-m", "tdma_scale.train")
TIMINGS = ("images_per_second", "data_wait_share")


def untimed(log):
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in log]


def test_twenty_kills_end_bit_identical(runs):
    stages = {"representation": {"epochs": 12, "mix": "mixup"}, "crt": {"epochs": 14, "augment": "text"}}
    settings = {"checkpoint": {"every_steps": 3}, "stages": stages}
    runs.train("whole", settings)
    recipe, folder, chance = runs.recipe("killed", settings), runs.folder / "killed", random.Random(0)
    inside_a_save = 0
    for kill in range(20):
        saving = CHILDREN.Event()
        # Every other child lingers in a save, with half of the file written.
        child = CHILDREN.Process(target=train_in_child, args=(recipe, saving, chance.randint(2, 6), kill % 2))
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
    monkeypatch.setattr("tdma_scale.engine.stages.outcome.Outcome.known", lambda *_: None)  # which reads too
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


def test_crt_resumes_on_the_statistics_that_it_began_with(runs, monkeypatch):
    runs.train("whole", {"device_batch": 36})
    stop_after(monkeypatch, 24 + 5)
    with pytest.raises(Stopped):
        runs.train("stopped", {"device_batch": 36})
    runs.train(
        "stopped", {"device_batch": 6}
    )  # as another number of ranks would, this gives other statistics
    runs.assert_same_weights("whole", "stopped", atol=1e-5)


def test_a_stop_during_the_last_checkpoint_starts_no_other_stage(runs, monkeypatch):
    save_file = checkpoints.save_file

    def signalled(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        save_file(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", signalled)
        with pytest.raises(Stopped):
            runs.train("stopped")
    assert [path.name for path in runs.checkpoints("stopped")] == ["representation.0000000024.safetensors"]
    assert {line["stage"] for line in runs.log("stopped")} == {"representation"}
    runs.train("stopped")
    runs.train("whole")
    runs.assert_same_weights("whole", "stopped")


def test_a_stop_ends_a_wait_for_data_and_saves(runs, monkeypatch):
    batches = TrainStream.batches

    def starving(self, start):
        yield from itertools.islice(batches(self, start), 3)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    monkeypatch.setattr(TrainStream, "batches", starving)
    monkeypatch.setattr("tdma_scale.engine.step.loop.DATA_PATIENCE", 0.5)
    with pytest.raises(Stopped):
        runs.train("run")
    assert [path.name for path in runs.checkpoints("run")] == ["representation.0000000003.safetensors"]


def test_fp16_resumes_with_its_loss_scale(runs, monkeypatch):
    monkeypatch.setattr("tdma_scale.engine.run.choose_dtype", lambda *_: torch.float16)
    # So large a scale overflows, and is halved for each step that is skipped.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**20))
    settings = {"stages": {"representation": {"max_steps": 12}, "crt": None}}
    runs.train("whole", settings)
    stop_after(monkeypatch, 9)
    with pytest.raises(Stopped):
        runs.train("stopped", settings)
    assert (
        checkpoints.read_checkpoint(runs.checkpoints("stopped")[0]).optimizer["loss_scale"]["scale"] < 2**20
    )
    runs.train("stopped", settings)
    runs.assert_same_weights("whole", "stopped", ["representation"])


@pytest.mark.parametrize(
    "name", ["nadam", "rmsproptf", "adagrad", "madgrad", "lamb", "adafactor", "muon", "filter_muon"]
)
def test_other_optimizers_resume_exactly(runs, monkeypatch, name):
    stage = {"optimizer": name, "lr": 0.003, "max_steps": 5, "augment": "none"}
    settings = {"data": {"eval_split": "none"}, "stages": {"representation": stage, "crt": None}}
    runs.train("whole", settings)
    stop_after(monkeypatch, 2)
    with pytest.raises(Stopped):
        runs.train("stopped", settings)
    runs.train("stopped", settings)
    runs.assert_same_weights("whole", "stopped", ["representation"])
