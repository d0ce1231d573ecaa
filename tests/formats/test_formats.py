"""What each version wrote keeps opening. The logits were recorded when the files were."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tdma_scale import load_model
from tdma_scale.cli.comparing import sweep
from tdma_scale.engine.run import run
from tdma_scale.recipe.loading import load_recipe
from tdma_scale.results.sweep_table import Outcome, render_tables

IMAGE = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)


def test_a_stopped_run_of_version_1_goes_on_from_its_dataset_bank_model_and_checkpoint(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1"))
    monkeypatch.setenv("TDMA_SCALE_CACHE", "cache")
    monkeypatch.delattr("tdma_scale.text.bank._build")
    assert load_model("run/representation")(IMAGE)[0].tolist() == pytest.approx(
        [0.0318875, 0.1247966], abs=1e-5
    )
    run(load_recipe("recipe.yaml", ["report=true"]))
    assert "Resuming crt from step 3 of 6" in capfd.readouterr().err
    assert load_model("run/crt")(IMAGE)[0].tolist() == pytest.approx([-0.2305603, -0.1916906], abs=1e-4)


def test_a_stopped_run_of_version_2_goes_on_with_its_window_and_its_average(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v2"), tmp_path / "v2"))
    model = load_model("run/representation")
    assert (model.config.preprocessing.fit, model.config.preprocessing.window) == ("squash", (7001, 7686))
    assert model(IMAGE)[0].tolist() == pytest.approx([0.0039029, 0.0576181], abs=1e-5)
    run(load_recipe("recipe.yaml"))
    assert "Resuming crt from step 3 of 6" in capfd.readouterr().err
    assert load_model("run/crt")(IMAGE)[0].tolist() == pytest.approx([-0.4613035, 0.0966751], abs=1e-4)


def test_a_sweep_that_version_1_began_keeps_its_crop_and_replaces_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1"))
    shutil.copytree("run", "grid/only/seed0")
    scores = json.loads(Path("run/representation/result.json").read_text())["scores"]
    for name, text in render_tables([Outcome("only", "", 0, scores, "only", [])]).items():
        Path("grid", name).write_text(text, encoding="utf-8")
    Path("grid.yaml").write_text("recipe: recipe.yaml\nset: {stages.crt: null}\nrows: {only: {}}")
    sweep("grid.yaml", ["output=grid", "seeds=[0,1]"])
    assert "| only | 2 |" in Path("grid/table.md").read_text(encoding="utf-8")
    assert load_model("grid/only/seed1/representation").config.preprocessing.fit == "crop"
