"""Each method against its definition, on values worked out by hand or by another library."""

import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from tdma_scale.engine.step.objective import HeadLoss
from tdma_scale.methods.augmentations.borrowed import borrowed_bank
from tdma_scale.methods.losses.cross_entropy import CrossEntropy
from tdma_scale.methods.losses.ldam import Ldam
from tdma_scale.methods.losses.softmax_bce import SoftmaxBinaryCrossEntropy
from tdma_scale.methods.mixing import Mixer, Target
from tdma_scale.methods.stages.class_means import NearestClassMean
from tdma_scale.methods.stages.lws import WeightScaling
from tdma_scale.methods.stages.tau_norm import TauNormalisation
from tdma_scale.model.augment import TextAugment
from tdma_scale.model.backbones.building import create_backbone, hidden_layers
from tdma_scale.model.heads import TrainedHead, set_head, text_directions

SEED = torch.tensor(5)


def linear(weight, bias):
    head = nn.Linear(len(weight[0]), len(weight))
    set_head(head, torch.tensor(weight), torch.tensor(bias))
    return head


def own_shares(target, labels):
    return target.share.where(target.labels == labels, 1 - target.share)


def test_the_authors_loss_is_the_softmaxs_binary_cross_entropy():
    logits, target = torch.tensor([[0.5, 0.25, 0.25]]).log(), torch.tensor([0])
    assert SoftmaxBinaryCrossEntropy()(logits, target).item() == pytest.approx(
        -math.log(0.5 * 0.75 * 0.75) / 3
    )
    sure_and_wrong = SoftmaxBinaryCrossEntropy()(torch.tensor([[0.0, 200.0]]), target)
    assert sure_and_wrong.item() == pytest.approx(200)


def test_smoothed_and_mixed_cross_entropy():
    logits, one, other = torch.randn(4, 6), torch.tensor([0, 1, 2, 3]), torch.tensor([5, 1, 0, 4])
    share = torch.tensor([0.5, 0.6, 0.9, 1.0])
    first, second = (
        functional.cross_entropy(logits, y, label_smoothing=0.2, reduction="none") for y in (one, other)
    )
    loss = HeadLoss(TrainedHead(linear(torch.eye(6).tolist(), [0.0] * 6)), CrossEntropy(0.2), None, 1.0)
    ours = loss(logits, Target(one, other, share), SEED, SEED)["loss"]
    torch.testing.assert_close(ours, share * first + (1 - share) * second)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0])
def test_mixup_blends_pairs_by_a_beta_share(alpha):
    labels = torch.tensor([0, 1] * 1000)
    images = (10.0 * labels).view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    mixed, target = Mixer("mixup", alpha)(images, labels, SEED, torch.arange(2000))
    share = own_shares(target, labels)
    torch.testing.assert_close(mixed[:, 0, 0, 0], 10 * (share * labels + (1 - share) * (1 - labels)))
    assert (target.share >= 0.5).all()  # Δ is drawn for the heavier label
    assert stats.kstest(share[::2], stats.beta(alpha, alpha).cdf).pvalue > 1e-3


def test_cutmix_pastes_one_box_and_weighs_labels_by_its_area():
    labels = torch.tensor([0, 1] * 200)
    images = labels.float().view(-1, 1, 1, 1).expand(-1, 3, 20, 28)
    mixed, target = Mixer("cutmix", 1.0)(images, labels, SEED, torch.arange(400))
    pasted = (mixed != images)[:, 0]
    assert torch.equal(pasted, pasted.any(2, keepdim=True) & pasted.any(1, keepdim=True))
    torch.testing.assert_close(own_shares(target, labels), 1 - pasted.float().mean((1, 2)))
    # A side of s = √(1 − λ) keeps s − s²/4 inside the image on average, and E[(s − s²/4)²] = 77/240.
    assert pasted.float().mean().item() == pytest.approx(77 / 240, abs=0.04)


@pytest.mark.parametrize("name", ["convnet", "test_resnet", "test_vit"])
def test_manifold_mixup_mixes_each_pair_at_one_layer(name):
    torch.manual_seed(0)
    backbone = create_backbone(name, pretrained=False, image_size=32, options={})[0].eval()
    images, labels, mixer = torch.randn(24, 3, 32, 32), torch.arange(24), Mixer("manifold_mixup", 2.0)

    @torch.no_grad()
    def mixed_at(layer, share):
        def mix(rows):
            weights = share.view(-1, *[1] * (rows.ndim - 1))
            return weights * rows + (1 - weights) * rows[labels ^ 1]

        if layer is None:
            return backbone(mix(images))
        with layer.register_forward_hook(lambda _layer, _inputs, output: mix(output)):
            return backbone(images)

    share = own_shares(mixer(images, labels, SEED, labels)[1], labels)
    candidates = torch.stack([mixed_at(layer, share) for layer in (None, *hidden_layers(backbone))])
    mixer.attach(backbone)
    distances = (backbone(mixer(images, labels, SEED, labels)[0]) - candidates).norm(dim=2)
    nearest, layers = distances.min(0)
    assert (nearest < 1e-3 * distances.amax(0)).all()
    assert len(layers.unique()) >= 3


def test_tau_normalisation():
    weight, bias = TauNormalisation(0.5).compute(linear([[3.0, 4.0], [0.0, 16.0]], [1.0, 1.0]))
    torch.testing.assert_close(weight, 10.5**0.5 * torch.tensor([[3 / 5**0.5, 4 / 5**0.5], [0, 4.0]]))
    assert bias.tolist() == [0, 0]


def test_nearest_class_mean_ranks_by_centred_cosine():
    torch.manual_seed(0)
    features, labels, queries = torch.randn(30, 4) + 2, torch.arange(30) % 7 % 3, torch.randn(50, 4) + 2
    counts = labels.bincount(minlength=4).float()  # the last class has no image
    weight, bias = NearestClassMean().compute(
        nn.Linear(4, 4), counts, [(features[:11], labels[:11]), (features[11:], labels[11:])]
    )
    means = torch.stack([features[labels == label].mean(0) for label in range(3)])
    cosines = functional.cosine_similarity(
        (queries - features.mean(0))[:, None], means - features.mean(0), dim=2
    )
    assert torch.equal((queries.double() @ weight.T + bias).argmax(1), cosines.argmax(1))


def test_lws_trains_one_scale_a_class():
    head = TrainedHead(linear([[1.0, 2.0], [3.0, 4.0]], [1.0, -1.0]))
    WeightScaling().prepare(nn.Identity(), head)
    assert [name for name, value in head.named_parameters() if value.requires_grad] == ["scales"]
    head.scales.data = torch.tensor([2.0, 0.5])
    assert functional.linear(torch.ones(2), *head.linear()).tolist() == [8, 3]


def test_an_anchored_and_standardised_head():
    options = {"anchor": torch.tensor([[1.0, 0.0]]), "centre": torch.tensor([1.0, 1.0]), "spread": 2.0}
    head, feature = linear([[1.0, 4.0]], [0.5]), torch.tensor([3.0, 5.0])
    assert (
        functional.linear(feature, *TrainedHead(head, **options, new=True).linear()).item()
        == 2 * 1 + 4 * 2 + 0.5
    )
    assert functional.linear(feature, *TrainedHead(head, **options).linear()).item() == head(feature).item()


def test_logit_adjustment_adds_the_log_prior_inside_the_loss():
    loss = HeadLoss(TrainedHead(linear([[0.0], [0.0]], [0.0, 0.0])), CrossEntropy(), None, 1.0)
    loss.logit_offset.copy_(torch.tensor([0.9, 0.1]).log())
    assert loss(torch.ones(1, 1), Target(torch.tensor([1])), SEED, SEED)["loss"].item() == pytest.approx(
        math.log(10)
    )


def test_ldam_with_text_gives_no_gradient_to_a_features_length():
    features, labels = torch.randn(7, 6).requires_grad_(), torch.arange(7) % 3
    criterion, augment = Ldam(torch.tensor([50.0, 9, 2]), scale=3), TextAugment(torch.randn(3, 4, 5), 6, 2)
    loss = HeadLoss(TrainedHead(nn.Linear(6, 3)), criterion, augment, 1.0)
    augmented = loss(features, Target(labels), SEED, torch.arange(7))["augmented_loss"]
    drawn = augment.augmented_features(features, labels, seed=SEED, positions=torch.arange(7)).flatten(0, 1)
    weight, labels = loss.head.weight, labels.repeat_interleave(2)
    plain = (
        criterion(drawn @ weight.T, labels, drawn, weight, loss.progress, loss.logit_offset)
        .view(7, 2)
        .mean(1)
    )
    torch.testing.assert_close(augmented, plain)
    found, whole = (torch.autograd.grad(one.sum(), features)[0] for one in (augmented, plain))
    unit = functional.normalize(features.detach())
    along = (whole * unit).sum(1, keepdim=True)
    assert along.abs().max() > 0.01
    torch.testing.assert_close(found, whole - along * unit)


def test_text_directions_keep_their_angles_at_another_width():
    embeddings = torch.randn(9, 40) + 3
    own, turned = text_directions(embeddings, 40, None), text_directions(embeddings, 16, seed=1)
    torch.testing.assert_close(turned @ turned.T, own @ own.T, atol=1e-5, rtol=0)
    torch.testing.assert_close(own.norm(dim=1), torch.ones(9))


def test_a_borrowed_bank():
    features = torch.tensor([[2.0, 1.0], [4.0, 1.0], [3.0, 1.0], [-3.0, 9.0], [0.0, -12.0], [0.0, -8.0]])
    labels, counts = torch.tensor([0, 0, 0, 1, 2, 2]), torch.tensor([3, 1, 2])
    plain = borrowed_bank(features, labels, counts, strength=2, text_directions=None, text_pull=0, seed=0)
    assert set(map(tuple, plain[1].tolist())) == {(2, 0), (-2, 0), (0, 0), (0, 4), (0, -4)}
    text = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    pulled = borrowed_bank(features, labels, counts, strength=2, text_directions=text, text_pull=0.5, seed=0)
    length = (10**0.5 + 90**0.5 + 10) / 3  # of the class means, which are centred already
    torch.testing.assert_close(pulled[1].mean(0), 0.5 * torch.tensor([3, length - 9]))
