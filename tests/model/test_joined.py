"""Backbones side by side."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tdma_scale.errors import UserError
from tdma_scale.inference.guard import relative_error
from tdma_scale.inference.runtime.vit import written_graph
from tdma_scale.model.folder import load_model, save_model
from tests.inference.models import small_model
from tests.inference.test_runtime import TINY, exact, images_for, run

VITS = [
    {"backbone": "vit_base_patch16_siglip_224", "options": TINY, "depths": [0.5]},
    {
        "backbone": "vit_small_patch14_dinov2",
        "options": TINY,
        "depths": [1],
        "image_size": 56,
        "view": "turned",
    },
    {"backbone": "test_vit", "image_size": 96, "view": "mirrored"},
]


def joined(members):
    return small_model("joined", options={"members": members})


def test_the_written_graph_gives_pytorchs_features():
    model = joined(VITS)
    model.backbone.members[1] = replace(model.backbone.members[1], scale=[1, 2, 3], shift=[0.1, 0, -1])
    with torch.no_grad():
        graph = written_graph(model.backbone, 80).SerializeToString()
    assert relative_error(run(graph, images_for(model)), exact(model, images_for(model))) < 1e-3


@torch.no_grad()
def test_a_convnets_parts_are_its_output_and_its_pooled_patches():
    model, images = (
        joined([{"backbone": "test_resnet", "depths": [1], "view": "mirrored"}]),
        torch.randn(2, 3, 80, 80),
    )
    net, (output, pooled) = model.backbone.backbones[0], model.backbone.parts()
    patches = net.forward_features(images.flip(3)).flatten(2)
    patches = (patches - patches.mean(1, keepdim=True)) / (
        patches.var(1, keepdim=True, correction=0) + 1e-6
    ).sqrt()
    wanted = torch.cat([patches.mean(2), patches.std(2, correction=0), patches.amax(2)], 1)
    torch.testing.assert_close(model.backbone(images)[:, pooled.columns], wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.backbone(images)[:, output.columns], net(images.flip(3)))


def test_some_members_are_saved_and_opened_alone(tmp_path):
    model = joined(VITS)
    save_model(model.with_members([1, 2]), tmp_path)
    first, images = model.backbone.parts()[2].columns.start, images_for(model)
    np.testing.assert_allclose(
        exact(load_model(tmp_path), images), exact(model, images)[:, first:], atol=1e-5
    )


@pytest.mark.parametrize(
    "member", [{"backbone": "test_vit", "view": "side"}, {"backbone": "test_vit", "size": 3}]
)
def test_a_wrong_member_is_refused(member):
    with pytest.raises(UserError, match=r"view is one of|'size'"):
        joined([member])
