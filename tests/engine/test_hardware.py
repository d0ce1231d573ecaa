"""The decisions that only a GPU acts on, tested as far as a CPU can."""

import os

import pytest
import torch
from torch import nn

from tdma_scale.distributed import devices
from tdma_scale.engine.launch import deepspeed_config
from tdma_scale.engine.launch.joining import join
from tdma_scale.engine.stages.feeds import FeatureCache
from tdma_scale.engine.step.memory import training_rows
from tdma_scale.engine.step.optimizer import check_optimizer
from tdma_scale.errors import UserError
from tdma_scale.model.backbones.building import create_backbone
from tdma_scale.recipe.loading import load_recipe
from tdma_scale.recipe.methods import StageMethods

GB = 10**9


@pytest.fixture
def recipe(monkeypatch):
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return load_recipe("demo")


def test_an_old_driver_is_named_and_cpu_ranks_are_refused(recipe, tmp_path, monkeypatch, capfd):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert join(recipe).device.type == "cpu"
    assert "Found NVIDIA A100-SXM4-40GB with driver 535.104.05" in capfd.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(UserError, match=r"driver 580 or later.*CUDA 12.6 build.*ACCELERATE_USE_CPU"):
        join(recipe)


@pytest.mark.parametrize(("capability", "device"), [((7, 0), "cpu"), ((7, 5), "cuda"), ((12, 1), "cuda")])
def test_a_gpu_without_kernels_is_not_used(recipe, monkeypatch, capability, device):
    found = {"is_available": True, "get_arch_list": ["sm_75", "sm_100a"], "get_device_name": "Tesla V100"}
    for name, value in (found | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert devices.best_device().type == device
    assert device == "cuda" or "Tesla V100 (sm_70)" in devices.unusable_gpu()


def test_a_macs_gpu_serves_one_process(recipe, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.best_device().type == "mps"
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert devices.best_device().type == "cpu"


def test_the_batch_of_a_pass_follows_the_backbone_and_the_card():
    # For each image, the convolution keeps its input and the ReLU its output: (3 + 5) × 100² floats.
    plain = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    needed = 320_000 * 1.3 * 1024 / 0.85
    assert [training_rows(plain, 100, torch.float32, int(needed * share)) for share in (0.99, 1.01)] == [
        512,
        1024,
    ]
    resnext = create_backbone("resnext50_32x4d", pretrained=False, image_size=224, options={})[0].train()
    statistics = resnext.bn1.running_var.clone()
    assert [training_rows(resnext, 224, torch.float32, card * GB) for card in (8, 80)] == [32, 256]
    assert torch.equal(statistics, resnext.bn1.running_var)


@pytest.mark.parametrize(("card", "place"), [(4000, "meta"), (3999, "cpu")])
def test_features_take_at_most_a_quarter_of_a_gpu(monkeypatch, card, place):
    monkeypatch.setattr("tdma_scale.engine.stages.feeds.gpu_memory", lambda _: card)
    views = torch.ones(50, dtype=torch.int64)
    assert (
        FeatureCache(torch.zeros(50, 5), views, views.numpy(), torch.device("meta")).features.device.type
        == place
    )


def test_a_run_turns_tf32_off_and_leaves_it_as_it_was(runs, monkeypatch):
    seen, forward = set(), nn.Conv2d.forward
    monkeypatch.setattr(
        nn.Conv2d, "forward", lambda *given: seen.add(torch.backends.cudnn.allow_tf32) or forward(*given)
    )
    runs.train("run", {"stages": {"representation": {"max_steps": 1, "augment": "none"}, "crt": None}})
    assert (seen, torch.backends.cudnn.allow_tf32) == ({False}, True)


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": {"type": "Adam"}},
        {"scheduler": {"type": "WarmupLR"}},
        {"torch_autocast": {"enabled": True}},
        {"communication_data_type": "fp16"},
        {"zero_optimization": {"zero_quantized_gradients": True}},
        {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}},
    ],
)
def test_a_deepspeed_key_that_would_change_the_run_is_refused(config):
    with pytest.raises(UserError, match=f"Remove {next(iter(config))}"):
        deepspeed_config.check(config)


def test_a_usual_deepspeed_config_passes():
    zero = {"stage": 3, "overlap_comm": True, "stage3_max_live_parameters": 1e9, "reduce_bucket_size": "auto"}
    config = {
        "zero_optimization": zero,
        "amp": {"enabled": False},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": True},
    }
    assert deepspeed_config.check(config | {"train_batch_size": "auto", "steps_per_print": 10}) == ["fp16"]


@pytest.mark.parametrize(
    ("name", "elementwise"),
    [
        ("sgd", True),
        ("lion", True),
        ("lamb", False),
        ("muon", False),
        ("adafactor", False),
        ("filter_muon", False),
    ],
)
def test_zero_refuses_an_optimizer_that_needs_whole_layers(name, elementwise):
    methods = StageMethods(load_recipe("demo", [f"stages.crt.optimizer={name}"]), "crt")
    check_optimizer(methods, partitioned=elementwise)
    if not elementwise:
        with pytest.raises(UserError, match="looks at whole layers"):
            check_optimizer(methods, partitioned=True)
