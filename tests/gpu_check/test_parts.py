"""The reduced `make gpu-check` passes, and each of its parts fails on a planted fault."""

import argparse
import shutil

import pytest
import torch
from torch import nn

from benchmarks.gpu_check.__main__ import PARTS
from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.outcomes import Failed, outcome_of
from benchmarks.gpu_check.parts import distributed, resume
from tdma_scale import TextAugment
from tdma_scale.kernels import routes

# The runs share their references, so they stay with one worker.
pytestmark = [
    pytest.mark.xdist_group("gpu_check"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, `make gpu-check` runs these in full"),
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    options = argparse.Namespace(device=torch.device("cpu"), quick=True, data=None)
    made = Lab(options, tmp_path_factory.mktemp("lab"))
    made.reference({})  # before any fault is planted
    return made


def check(lab, part, name):
    return outcome_of(lambda: PARTS[part].CHECKS[name](lab))


def assert_fails(lab, part, name, because):
    outcome = check(lab, part, name)
    assert outcome.status == "failed"
    assert because in outcome.detail


def overriding(lab, monkeypatch, **changes):
    """A trainer that quietly ignores what it is asked for."""
    train = lab.train
    monkeypatch.setattr(lab, "train", lambda given, **options: train({**given, **changes}, **options))


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("training", "bf16, compiled"),
        ("training", "fp32 without TF32"),
        ("resume", "fp32"),
        ("distributed", "ZeRO 3"),
        ("decoding", "every kind of JPEG"),
        ("decoding", "a busy stream and a refused JPEG"),
        *((part, name) for part in ("memory", "speed") for name in PARTS[part].CHECKS),
    ],
)
def test_a_check_passes(lab, part, name):
    outcome = check(lab, part, name)
    assert outcome.status == "passed", outcome.detail


def test_what_needs_a_gpu_is_skipped_and_not_passed(lab):
    outcomes = [
        check(lab, *key) for key in [("training", "CUDA graphs"), ("training", "fp16"), ("resume", "fp16")]
    ]
    assert {(outcome.status, outcome.detail) for outcome in outcomes} == {("skipped", "needs a GPU")}


def test_training_fails_on_draws_that_a_replay_froze(lab, monkeypatch):
    plain = TextAugment.augmented_losses

    def frozen(*arguments, positions, **options):
        return plain(*arguments, positions=torch.arange(len(positions)), **options)

    monkeypatch.setattr(TextAugment, "augmented_losses", frozen)
    assert_fails(lab, "training", "bf16", "the limits are")  # even the wider ones


@pytest.mark.parametrize(
    ("name", "change", "because"),
    [
        ("bf16, compiled", {"compile": False}, "compile=True"),
        ("bf16", {"precision": "fp32"}, "in torch.float32"),
    ],
)
def test_training_fails_on_a_setting_that_was_dropped(lab, name, change, because, monkeypatch):
    overriding(lab, monkeypatch, **change)
    assert_fails(lab, "training", name, because)


def test_training_fails_on_convolutions_in_tf32(lab, monkeypatch):
    def in_tf32(layer, images):
        rounded = (images.detach().view(torch.int32) & ~0x1FFF).view(torch.float32)
        return nn.functional.conv2d(images + (rounded - images.detach()), layer.weight, padding=layer.padding)

    monkeypatch.setattr(nn.Conv2d, "forward", in_tf32)
    monkeypatch.setattr(lab, "reference", lambda shared: lab.train(shared, inspect=True))
    assert_fails(lab, "training", "fp32 without TF32", "not float32's accuracy")


def test_resume_fails_on_a_stage_that_starts_again(lab, monkeypatch):
    train = lab.train

    def forgetful(overrides, output, **options):
        if "stop_after" not in options:
            shutil.rmtree(output / "checkpoints")
        return train(overrides, output=output, **options)

    monkeypatch.setattr(lab, "train", forgetful)
    assert_fails(lab, "resume", "fp32", "did not go on from its checkpoints")


def test_resume_fails_on_a_loss_scale_that_starts_again():
    falling = [resume.HIGH_SCALE / 2**halvings for halvings in (1, 2, 3, 3)]
    resume.check_scales(falling, falling[-2:])
    with pytest.raises(Failed, match="back to"):
        resume.check_scales(falling, falling)
    with pytest.raises(Failed, match="never fell"):
        resume.check_scales([resume.HIGH_SCALE] * 4, [resume.HIGH_SCALE] * 4)


def test_distributed_fails_on_a_process_that_joins_no_group(lab, monkeypatch):
    monkeypatch.setattr(distributed, "torchrun", lambda _: [])
    assert_fails(lab, "distributed", "DDP", "not under DDP")


def test_decoding_fails_on_one_image_that_was_still_being_written(lab, monkeypatch):
    from torchcodec import decoders

    plain, calls = decoders.decode_jpeg, iter(range(10**6))

    def racing(files, **options):
        images = plain(files, **options)
        if next(calls) == 3:
            images[0][:, 30:] = 0
        return images

    monkeypatch.setattr(decoders, "decode_jpeg", racing)
    assert_fails(lab, "decoding", "every kind of JPEG", "1 of ")


def test_memory_fails_on_a_recipe_that_runs_out(lab, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(nn.BatchNorm2d, "forward", too_large)
    assert_fails(lab, "memory", "cifar100_lt", "memory")


def test_speed_fails_on_a_loss_that_is_fast_because_it_is_wrong(lab, monkeypatch):
    plain = routes.augmented_losses

    def one_draw(logits, weight, projection, sampling, *rest):
        return plain(logits, weight, projection, sampling._replace(draws=1), *rest)

    monkeypatch.setattr(routes, "augmented_losses", one_draw)
    assert_fails(lab, "speed", "loss", "our gradients are not those")
