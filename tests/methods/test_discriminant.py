"""The blend of a trained head and a linear discriminant."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn

from tdma_scale.errors import UserError
from tdma_scale.methods.stages.discriminant import DiscriminantBlend


def problem(counts, width=6, seed=0):
    torch.manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = torch.randn(len(counts), width)[labels] + torch.randn(len(labels), width) @ torch.rand(
        width, width
    )
    return nn.Linear(width, len(counts)), features + 3, labels


def blended(head, features, labels, **options):
    counts = labels.bincount(minlength=head.out_features).float()
    parts = zip(features.split(7), labels.split(7), strict=True)
    return DiscriminantBlend(**{"temperature": 1} | options).compute(
        head, counts, torch.ones(len(counts)), parts
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_whole_share_ranks_by_cosine_in_the_whitened_space(seed):
    head, features, labels = problem([40, 9, 3, 2], seed=seed)
    weight, bias, _ = blended(head, features, labels, share=1, ridge=1e-9, rarity=0)
    fitted = LinearDiscriminantAnalysis(solver="lsqr").fit(features.double(), labels)
    whitening, centre = np.linalg.cholesky(np.linalg.inv(fitted.covariance_)), fitted.means_.mean(0)
    classes, queries = (fitted.means_ - centre) @ whitening, 3 + torch.randn(50, 6).double()
    wanted = (queries.numpy() - centre) @ whitening @ (classes.T / np.linalg.norm(classes, axis=1))
    found = (queries @ weight.T + bias).numpy()
    found, wanted = (one - one.mean(1, keepdims=True) for one in (found, wanted))
    np.testing.assert_allclose(found / found.std(), wanted / wanted.std(), atol=1e-5)


def test_both_heads_have_one_spread_and_are_blended_by_the_share():
    head, features, labels = problem([12] * 4)
    own, half, whole = (blended(head, features, labels, share=share) for share in (0, 0.5, 1))
    torch.testing.assert_close(own, (head.weight.double(), head.bias.double(), torch.ones(4)))
    torch.testing.assert_close(half, [(one + other) / 2 for one, other in zip(own, whole, strict=True)])
    assert whole[2].tolist() == [0] * 4  # the discriminant holds no prior
    spreads = [(features.double() @ (weight - weight.mean(0)).T).var(0).sum() for weight, *_ in (own, whole)]
    torch.testing.assert_close(*spreads)


def test_the_temperature_divides_the_logits_and_the_prior_that_they_hold():
    plain, cooled = (blended(*problem([9, 4, 2]), temperature=temperature) for temperature in (1, 2))
    torch.testing.assert_close(cooled, [part / 2 for part in plain])


def test_rarity_raises_the_rare_classes():
    head, features, labels = problem([16, 4, 1])
    plain, raised = (blended(head, features, labels, share=0.25, rarity=rarity)[1] for rarity in (0, 2))
    assert (raised - plain).tolist() == pytest.approx([-np.log(2), 0, np.log(2)])


@pytest.mark.parametrize("counts", [[1, 1, 1, 0], [5, 0, 0, 0], [9, 2, 1, 0]])
def test_a_class_without_images_keeps_its_row_and_lone_images_are_answered(counts):
    head, features, labels = problem(counts, width=20)
    weight, bias, _ = blended(head, features, labels, share=1, rarity=0)
    assert torch.equal(weight[3].float(), head.weight[3])
    assert bias[3] == head.bias[3]
    seen = int(labels.max()) + 1
    assert weight.isfinite().all()
    assert torch.equal((features.double() @ weight.T + bias)[:, :seen].argmax(1), labels)


@pytest.mark.parametrize("options", [{"share": 1.5}, {"share": -0.1}, {"ridge": 0}, {"temperature": 0}])
def test_options_out_of_range_are_refused(options):
    with pytest.raises(UserError, match="share from 0 to 1"):
        DiscriminantBlend(**options)
