"""Several experts on one trunk, and the loss that holds each to the label alone."""

import json
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from tdma_scale import fit
from tdma_scale.errors import UserError
from tdma_scale.methods.losses.experts import Experts
from tdma_scale.model.backbones.small_nets import ConvNet


@pytest.mark.parametrize(("experts", "smoothing"), [(1, 0), (2, 0), (3, 0.1)])
def test_each_expert_has_the_loss_and_gradients_of_a_net_of_its_own(experts, smoothing):
    torch.manual_seed(experts)
    own = torch.randn(experts, 7, 4, requires_grad=True)
    heads, bias = torch.randn(experts, 5, 4, requires_grad=True), torch.randn(5)
    labels = torch.randint(5, (7,))
    wanted = sum(
        cross_entropy(features @ head.T + bias, labels, reduction="none", label_smoothing=smoothing)
        for features, head in zip(own, heads, strict=True)
    )
    features, weight = torch.cat(list(own), 1) / experts, torch.cat(list(heads), 1)
    found = Experts(experts, smoothing)(features @ weight.T + bias, labels, features, weight)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), (own, heads)) for loss in (found, wanted)))


@pytest.mark.parametrize("features", [0, 7])
@pytest.mark.parametrize("shared", [1, 2])
def test_each_run_of_features_is_one_experts_on_the_shared_trunk(shared, features):
    options = {"widths": (3, 4, 5), "residuals": (1, 0, 1), "features": features}
    net, alone = ConvNet(**options, experts=3, shared=shared).eval(), ConvNet(**options).eval()
    images = torch.randn(2, 3, 16, 16)
    runs = net(images).chunk(3, 1)
    assert net.num_features == 3 * alone.num_features
    assert not torch.allclose(runs[0], runs[1])
    for expert, run in zip(net.experts, runs, strict=True):
        weights = [*net.stages.state_dict().values(), *expert.state_dict().values()]
        alone.load_state_dict(dict(zip(alone.state_dict(), weights, strict=True)))
        torch.testing.assert_close(3 * run, alone(images))


@pytest.mark.parametrize(
    "options", [{"experts": 0}, {"experts": 2, "shared": 0}, {"experts": 2, "shared": 4}]
)
def test_experts_need_a_trunk_and_stages_of_their_own(options):
    with pytest.raises(UserError, match="share some stages but not all"):
        ConvNet(**options)


@pytest.mark.parametrize("experts", [1, 4])
def test_the_trainer_gives_the_loss_the_backbones_number_of_experts(experts, digits, tmp_path):
    overrides = {
        "output": str(tmp_path),
        "report": False,
        "data": {"root": str(digits), "image_size": 16, "eval_split": "train"},
        "model.options": {"widths": [4, 4, 6], "features": 6, "experts": experts},
        "stages": {"finish": None, "blend": None, "representation": {"max_steps": 1, "text_anchor": 0}},
        "stages.representation.logit_adjustment": 0,
    }
    fit("cifar100_lt_best_cpu", overrides)
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] / math.log(10) == pytest.approx(experts, rel=0.1)  # each begins at chance
