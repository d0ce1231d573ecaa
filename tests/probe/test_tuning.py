"""A tuned member must earn its place on images that it has not seen."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from tdma_scale import fit, load_model
from tdma_scale.engine.stages import computed, tuned_member
from tdma_scale.errors import UserError
from tdma_scale.probe import tuning
from tdma_scale.probe.fitting import fit_probe, folds_of
from tdma_scale.probe.folds import FOLDS
from tests.inference.models import call
from tests.inference.test_runtime import TINY
from tests.probe.cases import World, examples_of


@pytest.mark.parametrize("name", ["vit_small_patch14_reg4_dinov2", "vit_base_patch16_siglip_224"])
@torch.no_grad()
def test_a_tail_on_its_tokens_is_the_whole_network(name):
    vit = timm.create_model(name, num_classes=0, img_size=48, **TINY | {"depth": 3}).eval()
    tail, images = tuning.Tail(vit, 2), torch.randn(3, 3, 48, 48)
    torch.testing.assert_close(tail(tail.tokens(images)), vit(images))
    assert {name[:8] for name in tail.tuned_weights()} == {"blocks.1", "blocks.2"}


def test_a_part_that_has_only_memorised_the_labels_is_judged_by_its_stand_ins():
    features, labels = World(3, noise=5).draw([61, 43, 29])
    noise = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(0))
    known = noise + 9 * torch.eye(3)[labels]
    parts = {"frozen": slice(0, 41), "tuned": slice(41, 44)}
    both = torch.cat([features, known], 1), labels, 3
    folds = torch.from_numpy(folds_of(examples_of(*both), 0))[:, None]
    twins = {"tuned": [noise.where(folds == fold, known) for fold in range(FOLDS)]}
    misled, warned = (fit_probe(examples_of(*both, parts=parts, stand_ins=one), 0) for one in ({}, twins))
    assert misled.answers.right.all()
    assert warned.answers.right.mean() < 0.85
    assert warned.compared[0]["evidence"] == "frozen"


def speckled(folder, labelled_by_chance):
    """Noise, whose class is whether just one of red and green is stronger. No linear head can tell that."""
    random = np.random.default_rng(0)
    for split, count in {"train": 91, "test": 60}.items():
        for number in range(count):
            pixels, red = random.integers(0, 200, (32, 32, 3), np.uint8), random.integers(2)
            green = random.integers(2) if labelled_by_chance else red ^ number % 2
            pixels += np.uint8([red, green, 0]) * 12
            (place := folder / "photos" / split / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(place / f"{number}.png")
    call("shard", folder / "photos", folder / "data", "--workers", 1)
    members = [{"backbone": "vit_tiny_patch16_224", "options": TINY | {"patch_size": 4}}]
    return {
        "data": {"root": str(folder / "data"), "image_size": 32},
        "model": {"pretrained": False, "options": {"members": members}},
        "stages.head.train_options.tuned_layers": 1,
        "output": str(folder / "run"),
        "precision": "fp32",
        "report": False,
    }


@pytest.fixture
def thorough(monkeypatch):
    """A random network needs more than a pretrained one."""
    monkeypatch.setattr(tuning, "RATE", 3e-3)
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 60)


def test_a_tuned_member_that_helps_is_saved_and_predicts(tmp_path, thorough, capsys):
    settings = speckled(tmp_path, labelled_by_chance=False)
    plain = {"output": str(tmp_path / "frozen"), "stages.head.train_options.tune_below": 0}
    frozen, tuned = (fit("finetune_best", settings | more)["stages"]["head"] for more in (plain, {}))
    assert tuned["all"] > frozen["all"] + 5
    assert [member.tuned for member in load_model(tmp_path / "frozen/head").backbone.members] == [0]
    assert [member.tuned for member in load_model(tmp_path / "run/head").backbone.members] == [0, 1]
    call("audit", tmp_path / "run/head", tmp_path / "data")
    assert "do without it" in capsys.readouterr().err
    start = {"stages.head.start": str(tmp_path / "run/head"), "output": str(tmp_path / "again")}
    fit("finetune_best", settings | start)
    first, again = (load_model(tmp_path / name / "head").backbone for name in ("run", "again"))
    assert [member.tuned for member in again.members] == [0, 1]
    torch.testing.assert_close(again.state_dict(), first.state_dict())  # tuned from the frozen one again
    capsys.readouterr()
    call("predict", tmp_path / "run/head", tmp_path / "photos/test", "--json")
    right = [f"/{row['labels'][0]}/" in row["path"] for row in json.loads(capsys.readouterr().out)]
    assert 100 * np.mean(right) == pytest.approx(tuned["all"], abs=0.01)


def test_tuning_on_labels_that_mean_nothing_is_cross_validated_as_chance(tmp_path, thorough):
    scores = fit("finetune_best", speckled(tmp_path, labelled_by_chance=True))["stages"]["head"]
    assert scores["cross_validated"]["all"] < 65
    assert "layers tuned" in (tmp_path / "run/head/result.json").read_text()


@pytest.mark.parametrize("flip_average", [False, True])
def test_stand_ins_that_learn_nothing_give_the_members_own_features(tmp_path, monkeypatch, flip_average):
    monkeypatch.setattr(tuning, "RATE", 0)
    seen = []
    monkeypatch.setattr(
        computed, "augmented_examples", lambda examples, *_: seen.append(examples) or examples
    )
    fit("finetune_best", speckled(tmp_path, labelled_by_chance=True) | {"model.flip_average": flip_average})
    ((part, by_fold),) = seen[0].stand_ins.items()
    for features in by_fold:
        torch.testing.assert_close(features, seen[0].features[:, seen[0].parts[part]], atol=1e-4, rtol=0)


def test_running_out_of_memory_while_tuning_names_the_remedy(tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuned_member, "tune", exhausted)
    with pytest.raises(UserError, match=r"Lower stages\.head\.train_options\.tuned_layers"):
        fit("finetune_best", speckled(tmp_path, labelled_by_chance=True))
