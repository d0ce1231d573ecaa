"""Each published method against its paper's equation, written out with loops."""

import math

import pytest
import torch
from torch.nn.functional import normalize

from tdma_scale import register
from tdma_scale.engine.run import run
from tdma_scale.errors import UserError
from tdma_scale.methods.losses.balanced_contrastive import BalancedContrastive
from tdma_scale.methods.optimizers.filter_muon import FilterMuon
from tdma_scale.model.backbones.building import create_backbone
from tdma_scale.model.backbones.small_nets import ConvNet
from tdma_scale.model.heads import TrainedHead
from tdma_scale.recipe.loading import load_recipe

COUNTS = [500, 61, 17, 5, 0]
LABELS = [0, 0, 1, 3, 0, 2, 3]


@pytest.fixture
def batch():
    random = torch.Generator().manual_seed(0)
    features, weight = torch.randn(7, 6, generator=random), torch.randn(5, 6, generator=random)
    return features @ weight.T + 0.3, features, weight


def loss(name, **options):
    counts = torch.tensor(COUNTS, dtype=torch.float32)
    return register.loss.built_in[name].build(options, class_counts=counts, feature_dim=6)


def softmax(row):
    return [math.exp(one) / sum(map(math.exp, row)) for one in row]


def assert_rows(found, wanted):
    assert found.tolist() == pytest.approx(wanted, rel=2e-4, abs=1e-6)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal(batch, gamma):
    right = [softmax(row)[label] for row, label in zip(batch[0].tolist(), LABELS, strict=True)]
    wanted = [-((1 - p) ** gamma) * math.log(p) for p in right]
    assert_rows(loss("focal", gamma=gamma)(batch[0], torch.tensor(LABELS)), wanted)
    certain = torch.tensor([[90.0, 0.0]], requires_grad=True)
    loss("focal", gamma=gamma)(certain, torch.tensor([0])).sum().backward()
    assert certain.grad.isfinite().all()


@pytest.mark.parametrize(("sigmoid", "gamma"), [(False, 0), (True, 0), (True, 1.5)])
def test_class_balanced(batch, sigmoid, gamma):
    inverse = [(1 - 0.99) / (1 - 0.99**count) for count in COUNTS[:4]]
    wanted = []
    for row, label in zip(batch[0].tolist(), LABELS, strict=True):
        signed = [(one - math.log(4)) * (1 if at == label else -1) for at, one in enumerate(row)]
        right = [1 / (1 + math.exp(-one)) for one in signed] if sigmoid else [softmax(row)[label]]
        wanted.append(-4 * inverse[label] / sum(inverse) * sum((1 - p) ** gamma * math.log(p) for p in right))
    criterion = loss("class_balanced", beta=0.99, gamma=gamma, sigmoid=sigmoid)
    assert_rows(criterion(batch[0], torch.tensor(LABELS)), wanted)


@pytest.mark.parametrize("progress", [0.79, 0.8])
def test_ldam_defers_its_weights(batch, progress):
    logits, features, weight = batch
    inverse = [(1 - 0.9999) / (1 - 0.9999**count) for count in COUNTS[:4]]
    mean = sum(one * count for one, count in zip(inverse, COUNTS, strict=False)) / sum(COUNTS)
    offsets, wanted = [0.7, 0.0, -0.2, -1.5, 0.7], []
    for feature, label in zip(features, LABELS, strict=True):
        cosines = [float(torch.cosine_similarity(feature, row, 0)) for row in weight]
        cosines[label] -= 0.5 * 5**0.25 / COUNTS[label] ** 0.25
        plain = -math.log(
            softmax([30 * one + offset for one, offset in zip(cosines, offsets, strict=True)])[label]
        )
        wanted.append(plain * (inverse[label] / mean if progress >= 0.8 else 1))
    more = features, weight, torch.tensor(progress), torch.tensor(offsets)
    assert_rows(loss("ldam")(logits, torch.tensor(LABELS), *more), wanted)


@pytest.mark.parametrize("form", ["concave", "linear", "convex"])
def test_label_aware_smoothing(batch, form):
    wanted = []
    for row, label in zip(batch[0].tolist(), LABELS, strict=True):
        place = (COUNTS[label] - 5) / (500 - 5)
        epsilon = {
            "concave": 0.1 + 0.3 * math.sin(math.pi * place / 2),
            "linear": 0.1 + 0.3 * place,
            "convex": 0.4 + 0.3 * math.sin(3 * math.pi / 2 + math.pi * place / 2),
        }[form]
        targets = [1 - epsilon if at == label else epsilon / 4 for at in range(5)]
        wanted.append(-sum(q * math.log(p) for q, p in zip(targets, softmax(row), strict=True)))
    assert_rows(loss("label_aware", form=form)(batch[0], torch.tensor(LABELS)), wanted)


@torch.no_grad()
def test_balanced_contrast(batch):
    logits, features, weight = batch
    criterion = BalancedContrastive(6, hidden=9, width=4)
    rows, prototypes = normalize(criterion.of_features(features)), normalize(criterion.of_weights(weight))
    wanted = []
    for anchor, label in enumerate(LABELS):
        classes = [
            [prototypes[one], *(rows[at] for at in range(7) if LABELS[at] == one and at != anchor)]
            for one in range(5)
        ]
        scores = [[math.exp(rows[anchor] @ key / 0.1) for key in keys] for keys in classes]
        total = sum(sum(own) / len(own) for own in scores)
        wanted.append(-0.6 * sum(math.log(one / total) for one in scores[label]) / len(scores[label]))
    terms = criterion(logits, torch.tensor(LABELS), features, weight)
    assert_rows(terms["contrast"], wanted)
    rows = zip(logits.tolist(), LABELS, strict=True)
    assert_rows(terms["fit"], [-2 * math.log(softmax(row)[label]) for row, label in rows])


def test_mislas_shifts_the_head_at_a_share_of_the_rate():
    linear = torch.nn.Linear(6, 5)
    head = TrainedHead(linear)
    register.stage.built_in["mislas"].build({"rate": 0.25}).prepare(None, head)
    torch.testing.assert_close(head.linear(), (linear.weight, linear.bias))
    head.linear()[0].sum().backward()
    torch.optim.SGD([one for one in head.parameters() if one.requires_grad], lr=0.1).step()
    scales = 1 - 0.1 * linear.weight.sum(1)
    torch.testing.assert_close(
        head.linear(), (scales[:, None] * (linear.weight - 0.025), scales * linear.bias)
    )


def test_resnet32_has_the_published_size():
    net, *_ = create_backbone("resnet32", pretrained=False, image_size=33, options={})
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in net.modules()) == 31
    assert sum(one.numel() for one in net.parameters()) + 650 == 464_154  # with a head for ten classes


@pytest.mark.parametrize("augment", ["none", "text"])
@pytest.mark.parametrize("name", ["focal", "class_balanced", "ldam", "balanced_contrastive", "label_aware"])
def test_each_method_learns_with_and_without_text(runs, name, augment):
    rate = 0.01 if name == "ldam" else 0.1
    first = {"loss": name, "augment": augment, "epochs": 4, "lr": rate}
    second = {"train": "mislas", "loss": "label_aware", "augment": augment} if name == "label_aware" else None
    stages = run(load_recipe(runs.recipe("run", {"stages": {"representation": first, "crt": second}})))[
        "stages"
    ]
    assert min(scores["all"] for scores in stages.values()) > 35


def test_the_convnets_last_convolution_widens_its_features():
    net = ConvNet([5, 7], [0, 1], pools=1, features=11, activation="silu")
    assert net(torch.randn(2, 3, 8, 8)).shape == (2, net.num_features) == (2, 11)
    assert [one.shape[1:] for one in net.parameters() if one.ndim == 4][-2:] == [(7, 3, 3), (7, 1, 1)]
    assert not any(isinstance(layer, torch.nn.ReLU) for layer in net.modules())
    with pytest.raises(UserError, match="relu or silu"):
        ConvNet(activation="gelu")


@pytest.mark.parametrize("shape", [(7, 5, 3, 3), (31, 7, 1, 1)])
def test_filter_muon_turns_filters_along_the_polar_factor_and_is_sgd_for_the_rest(shape):
    filters = torch.nn.Parameter(torch.randn(shape).contiguous(memory_format=torch.channels_last))
    head, twin = (torch.nn.Parameter(torch.ones(3, 4)) for _ in range(2))
    settings = {"lr": 0.4, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
    optimizers = FilterMuon([filters, head], **settings), torch.optim.SGD([twin], **settings)
    wanted, velocity = filters.detach().flatten(1).clone(), 0
    for _ in range(3):
        filters.grad, head.grad = torch.randn(shape), torch.randn(3, 4)
        twin.grad, gradient = head.grad.clone(), filters.grad.flatten(1)
        velocity = 0.85 * velocity + gradient
        left, values, right = torch.linalg.svd(gradient + 0.85 * velocity, full_matrices=False)
        values = values / values.norm()
        for _ in range(4):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        assert 0.6 < values.min() < values.max() < 1.25
        moved = wanted - 0.05 * wanted.norm() / len(values) ** 0.5 * (left * values @ right)
        wanted = moved * wanted.norm() / moved.norm()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(filters.detach().flatten(1), wanted)
    assert torch.equal(head, twin)
