"""Old work is never passed off as new, whatever has changed since."""

import json
import random
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from tdma_scale.cli.comparing import sweep
from tdma_scale.distributed.stopping import Stopped
from tdma_scale.errors import UserError
from tdma_scale.report.gathering import write_report
from tdma_scale.runs import checkpoints
from tdma_scale.runs.folder import RunFolder
from tests.training import TINY_BERT, Runs, stop_after

QUICK = {"stages": {"representation": {"max_steps": 3, "augment": "none"}, "crt": {"max_steps": 3}}}


@pytest.fixture
def runs(odd_digits, tmp_path):
    return Runs(odd_digits, tmp_path)


def save_backbone(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": {}}))


def test_settings_and_data_are_refused_by_name_and_new_stages_are_not(runs, digits):
    runs.train("run", QUICK)
    before = (runs.folder / "run/crt/model.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match=r"stages.crt.lr: was 0.1, is now 0.3"):
        runs.train("run", QUICK, {"stages": {"crt": {"lr": 0.3}}})
    with pytest.raises(UserError, match="train split is not the same"):
        runs.train("run", QUICK, {"data": {"root": str(digits)}})
    more = {"log_every": 2, "stages": {"again": {"train": "tau_norm", "start": "representation"}}}
    assert list(runs.train("run", QUICK, more)["stages"]) == ["representation", "crt", "again"]
    assert list(runs.train("run", QUICK)["stages"]) == ["representation", "crt"]
    assert (runs.folder / "run/crt/model.safetensors").stat().st_mtime_ns == before


@pytest.mark.parametrize("stopped", [False, True])
def test_replaced_backbone_weights(runs, monkeypatch, stopped):
    save_backbone(folder := runs.folder / "weights", 0)
    settings = QUICK | {"model": {"backbone": f"local-dir:{folder}", "pretrained": True}}
    if stopped:
        stop_after(monkeypatch, 2)
        with pytest.raises(Stopped):
            runs.train("run", settings)
    else:
        runs.train("run", settings)
    save_backbone(folder, 1)
    with pytest.raises(UserError, match="the backbone is not the same"):
        runs.train("run", settings)
    save_backbone(folder, 0)
    assert list(runs.train("run", settings)["stages"]) == ["representation", "crt"]


def test_a_replaced_text_encoder(runs):
    from transformers import AutoModel, AutoTokenizer

    folder, encoder = runs.folder / "encoder", AutoModel.from_pretrained(TINY_BERT)
    AutoTokenizer.from_pretrained(TINY_BERT).save_pretrained(folder)
    encoder.save_pretrained(folder)
    settings = {"text": {"encoder": str(folder)}, "stages": {"crt": {"augment": "text"}}}
    runs.train("run", QUICK, settings)
    encoder.embeddings.word_embeddings.weight.data.mul_(2)
    encoder.save_pretrained(folder)
    with pytest.raises(UserError, match=r"(?s)stage crt.*the text encoder is not the same"):
        runs.train("run", QUICK, settings)


def test_a_replaced_start_model_gives_no_gain_in_a_sweep(runs):
    for seed in (0, 1):
        runs.train(f"source{seed}", QUICK, {"seed": seed})
    start = shutil.copytree(runs.folder / "source0/representation", runs.folder / "start")
    recipe = runs.recipe("base", QUICK, {"stages": {"representation": None, "crt": {"start": str(start)}}})
    (file := runs.folder / "grid.yaml").write_text(
        f"recipe: {recipe}\nseeds: [0]\nrows: {{old: {{}}, new: {{}}}}"
    )
    sweep(str(file), [f"output={runs.folder / 'grid'}", "rows.new=null"])
    shutil.copytree(runs.folder / "source1/representation", start, dirs_exist_ok=True)
    with pytest.raises(
        UserError, match=r"(?s)1 of 2 cells failed.*the model at stages.crt.start is not the same"
    ):
        sweep(str(file), [f"output={runs.folder / 'grid'}"])
    assert not torch.equal(
        runs.weights("grid/old/seed0")["head.weight"], runs.weights("grid/new/seed0")["head.weight"]
    )


def test_a_copied_stage_counts_only_if_it_is_this_work(runs, capfd):
    runs.train("other", QUICK, {"seed": 1})
    shutil.copytree(runs.folder / "other/representation", runs.folder / "run/representation")
    with pytest.raises(UserError, match="seed: was 1, is now 0"):
        runs.train("run", QUICK)
    runs.train("run", QUICK, {"seed": 1})
    assert "Stage representation is finished" in capfd.readouterr().err
    shutil.copy(runs.folder / "run/representation/model.safetensors", runs.folder / "run/crt")
    with pytest.raises(UserError, match=r"crt/model.safetensors is not the file that the stage saved"):
        runs.train("run", QUICK, {"seed": 1})
    with pytest.raises(UserError, match="crt is not this run's work"):
        write_report([runs.folder / "run"], runs.folder / "page.html")


def test_a_stage_is_held_to_the_model_that_it_started_from(runs):
    runs.train("run", QUICK)
    shutil.rmtree(runs.folder / "run/representation")
    with pytest.raises(UserError, match=r"the model at stages.crt.start is not the same"):
        runs.train("run", QUICK, {"device_batch": 6})  # which gives BatchNorm other statistics


def test_a_report_never_outlives_its_results(runs):
    page, more = runs.folder / "run/report.html", {"stages": {"added": {"train": "tau_norm"}}}
    runs.train("run", QUICK, {"report": True})
    written = page.stat().st_mtime_ns
    runs.train("run", QUICK, {"report": True})
    assert page.stat().st_mtime_ns == written
    old = page.read_bytes()
    runs.train("run", QUICK, more)
    assert not page.exists()
    page.write_bytes(old)
    runs.train("run", QUICK, more, {"report": True})
    assert "added" in page.read_text()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_any_history_ends_as_a_new_run_would_or_is_refused(runs, digits, seed, monkeypatch):
    chance, output, weights = random.Random(seed), runs.folder / "run", runs.folder / "weights"
    world = {"weights": 0, "lr": 0.1, "seed": 0, "data": 0, "crt": True, "tau": False}
    options = {
        "weights": [0, 1],
        "lr": [0.1, 0.2],
        "seed": [0, 1],
        "data": [0, 1],
        "crt": [True, False],
        "tau": [True, False],
    }
    outcomes = []

    def train(name):
        save_backbone(weights, world["weights"])
        return runs.train(
            name,
            QUICK,
            {"seed": world["seed"], "checkpoint": {"every_steps": 1}, "stages": {"crt": {"lr": world["lr"]}}},
            {"data": {"root": str([runs.dataset, digits][world["data"]])}},
            {"model": {"backbone": f"local-dir:{weights}", "pretrained": True}},
            {
                "stages": {
                    "crt": {} if world["crt"] else None,
                    "tau": {"train": "tau_norm"} if world["tau"] else None,
                }
            },
        )

    def new_run():
        name = "new" + "".join(map(str, world.values()))
        return name, (runs.results(name) if (runs.folder / name).exists() else train(name))

    def kill_at(patch, owner, function, calls):
        plain, left = getattr(owner, function), iter(range(calls, -1, -1))

        def dying(*arguments, **named):
            if next(left, None) == 0:
                raise Killed
            return plain(*arguments, **named)

        patch.setattr(owner, function, dying)

    def change():
        key = chance.choice([*options, "crt", "tau"])
        world[key] = next(value for value in options[key] if value != world[key])

    for action in [
        *chance.choices(["run", "stop", "kill", "change", "change", "copy", "delete"], k=9),
        "run",
        "delete",
        "run",
    ]:
        stages = sorted(path.parent for path in output.glob("*/result.json"))
        if action == "change":
            change()
        elif action == "delete" and stages:
            shutil.rmtree(chance.choice(stages))
        elif action == "copy":
            kept = dict(world)
            change()
            source = chance.choice(sorted((runs.folder / new_run()[0]).glob("*/result.json"))).parent
            shutil.copytree(source, output / source.name, dirs_exist_ok=True)
            world.update(kept)
        elif action != "delete":
            with monkeypatch.context() as patch:
                if action == "stop":
                    stop_after(patch, chance.randint(1, 6))
                elif action == "kill":
                    kill_at(
                        patch,
                        *chance.choice(
                            [(checkpoints, "save_file", chance.randrange(5)), (RunFolder, "write_results", 0)]
                        ),
                    )
                try:
                    results = train("run")
                except Stopped, Killed:
                    continue
                except UserError as error:
                    outcomes.append("made from other inputs" in str(error))
                    continue
            name, wanted = new_run()
            outcomes.append(untimed(results) == untimed(wanted) == untimed(runs.results("run")))
            runs.assert_same_weights("run", name, wanted["stages"])
    assert len(outcomes) >= 2
    assert all(outcomes)


def untimed(results):
    return [(stage, scores | {"seconds": 0}) for stage, scores in results["stages"].items()]
