"""Every bundled recipe runs all its stages, on a tiny net and for two steps each."""

import pytest

from tdma_scale.engine.run import run
from tdma_scale.recipe.files import bundled_files
from tdma_scale.recipe.loading import load_recipe
from tests.training import TINY_BERT


@pytest.mark.parametrize("name", [name for name in bundled_files() if "/" not in name])
def test_a_shortened_recipe_finishes_every_stage(name, digits, tmp_path):
    stages = list(load_recipe(f"recipes/{name}", ["data.root=somewhere"]).stages)
    overrides = [
        f"output={tmp_path}",
        "report=false",
        f"data={{root: {digits}, image_size: 16, eval_split: train}}",
        "model={backbone: convnet, pretrained: false, options: {widths: [4, 4, 128]}}",
        f"text={{encoder: {TINY_BERT}, templates: ['a {{}}'], attributes: [thin, thick]}}",
        *(f"stages.{stage}={{max_steps: 2, batch_size: 8}}" for stage in stages),
    ]
    scores = run(load_recipe(f"recipes/{name}", overrides))["stages"]
    assert {stage: score["samples"] for stage, score in scores.items()} == dict.fromkeys(stages, 405)
