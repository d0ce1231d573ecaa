from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from tdma_scale.probe import evidence
from tdma_scale.probe.fitting import TEXT, fit_probe
from tdma_scale.probe.folds import FOLDS, deal_folds, even_sample
from tdma_scale.probe.gaussian import Spread, class_means
from tdma_scale.probe.second_round import audited_answers
from tdma_scale.results.metrics import calibration
from tdma_scale.results.predictions import Predictions
from tdma_scale.results.suspicion import suspects
from tests.probe.cases import WIDTH, World, examples_of

TAIL = [151, 83, 47, 29, 23, 17, 13, 11, 1, 1, 1]


def chosen(probe):
    return [row["evidence"] for row in probe.compared if row["chosen"]]


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_spread_each_class(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(0, 97, 401)
    labels = groups % 7
    folds = deal_folds(labels, groups, random)
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))
    for label in range(7):
        dealt = [len(set(groups[(labels == label) & (folds == fold)])) for fold in range(FOLDS)]
        assert max(dealt) - min(dealt) <= 1


def test_an_even_sample_takes_only_from_the_common_classes():
    labels, random = np.repeat(np.arange(4), [100, 3, 50, 9]), np.random.default_rng(0)
    sizes = {
        size: np.bincount(labels[even_sample(np.arange(162), labels, size, random)]) for size in (2, 52, 999)
    }
    assert [one.tolist() for one in sizes.values()] == [[1, 1, 1, 1], [20, 3, 20, 9], [100, 3, 50, 9]]


@pytest.mark.parametrize("count", [5, 60])  # fewer images than columns, and more
def test_the_first_term_is_linear_discriminant_analysis(count):
    features, labels = World(3).draw([count] * 3)
    rows = np.arange(len(labels))
    found = evidence.from_images(
        Spread.of(features, labels, rows), 0.02, *class_means(features, labels, rows, 3)
    )
    means = torch.stack([features[labels == label].mean(0) for label in range(3)])
    covariance = (features - means[labels]).T.cov(correction=0)
    precision = (covariance + 0.02 * covariance.trace() * torch.eye(WIDTH)).inverse()
    apart = features[:, None] - means
    wanted = -torch.einsum("rcv,vw,rcw->rc", apart, precision, apart) / 2
    torch.testing.assert_close(
        found.terms(features)[..., 0].log_softmax(1), wanted.log_softmax(1), atol=2e-3, rtol=0
    )
    weight, bias = found.head(weights := torch.tensor([0.3, -2, 5, 7, 0.1, -1]))
    torch.testing.assert_close(features @ weight.T + bias, found.terms(features) @ weights, atol=1e-3, rtol=0)


def test_no_class_sees_its_own_mean_in_the_map_from_text():
    world, seen = World(7), torch.arange(7) != 4
    text, means = evidence.centred_text(world.text), torch.tensor(world.means).float() * seen[:, None]
    for label, guess in enumerate(evidence._mapped(text, means, seen)):
        others = seen & (torch.arange(7) != label)
        ridge = Ridge(evidence.MAP_RIDGE, fit_intercept=False).fit(
            text[others].numpy(), means[others].numpy()
        )
        np.testing.assert_allclose(guess, ridge.predict(text[label, None].numpy())[0], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_text_helps_a_class_of_one_image_and_meaningless_text_costs_nothing(seed):
    world = World(len(TAIL), seed)
    examples = world.examples(TAIL)
    plain, told, misled = (
        world.recalls(fit_probe(replace(examples, text=text), seed))
        for text in (None, world.text, World(len(TAIL), 99).text)
    )
    assert told[-3:].mean() > plain[-3:].mean() + 20
    assert misled.mean() == plain.mean()


def test_a_class_without_images_is_answered_only_from_its_text():
    world, counts = World(9), [*TAIL[:8], 0]
    assert world.recalls(fit_probe(world.examples(counts, world.text), 0))[-1] > 40
    assert world.recalls(fit_probe(world.examples(counts), 0))[-1] == 0


def test_a_map_brings_text_to_a_backbone_that_has_none():
    world = World(120)
    world.means = world.means[:, :6] @ world.random.normal(size=(6, WIDTH)) / 2
    text = torch.tensor(world.means @ world.random.normal(size=(WIDTH, 17))).float()
    examples = world.examples([9] * 90 + [1] * 30, text, joint=False)
    told, plain = fit_probe(examples, 0), fit_probe(replace(examples, text=None), 0)
    assert TEXT in chosen(told)
    assert world.recalls(told)[90:].mean() > world.recalls(plain)[90:].mean() + 10


def test_probabilities_are_calibrated():
    world = World(5, noise=3)
    probe = fit_probe(world.examples([401, 199, 101, 53, 31]), 0)
    features, labels = world.draw([1000] * 5)
    chances = (features @ probe.weight.T + probe.bias).double().softmax(1).numpy()
    assert calibration(Predictions.of(labels.astype(np.int32), chances))[2] < 0.04


def test_copies_with_random_labels_are_answered_by_chance_if_their_groups_are_known():
    random = np.random.default_rng(0)
    groups = np.arange(60).repeat(5)
    features, labels = torch.tensor(random.normal(size=(60, 200))[groups]).float(), groups % 3
    assert fit_probe(examples_of(features, labels, 3), 0).answers.right.mean() > 0.9
    assert fit_probe(examples_of(features, labels, 3, groups), 0).answers.right.mean() < 0.5


def test_a_part_that_tells_nothing_is_left_out():
    features, labels = World(4).draw([61, 43, 29, 17])
    noise = torch.randn(len(labels), 13, generator=torch.Generator().manual_seed(0))
    parts = {"noise": slice(0, 13), "left": slice(13, 33), "right": slice(33, 54)}
    probe = fit_probe(examples_of(torch.cat([noise, features], 1), labels, 4, parts=parts), 0)
    assert sorted(chosen(probe)) == ["left", "right"]
    assert not probe.weight[:, :13].any()


@pytest.mark.parametrize("counts", [[1, 1], [1, 11, 1], [2, 2, 2], [7, 0, 1], [3, 0], [30, 1]])
@pytest.mark.parametrize("grouped", ["each", "by class", "all"])
def test_the_smallest_datasets_give_a_head_that_knows_its_own_images(counts, grouped):
    world = World(len(counts), noise=0.2)
    features, labels = world.draw(counts)
    groups = {"each": np.arange(len(labels)), "by class": labels, "all": 0 * labels}[grouped]
    probe = fit_probe(examples_of(features, labels, len(counts), groups, text=world.text, joint=True), 0)
    assert (features @ probe.weight.T + probe.bias).argmax(1).tolist() == labels.tolist()
    assert np.isfinite(probe.answers.confidence).all()
    assert probe.answers.labels.tolist() == labels.tolist()
    assert probe.answers.fair.tolist() == [grouped == "each" and counts[label] > 1 for label in labels]


@pytest.mark.parametrize("noise", [0.01, 1.2])
def test_planted_labels_come_first_and_a_lone_image_is_no_suspect(noise):
    world = World(len(TAIL), noise=noise)
    world.text[-3:] = world.text[-3:].roll(1, 0)  # so that the names of the lone images speak against them
    examples = world.examples(TAIL, world.text)
    planted = world.random.choice(sum(TAIL[:4]), 12, replace=False)
    examples.labels[planted] = (examples.labels[planted] + world.random.integers(1, 5, 12)) % 8
    rows = [row for row, _, _ in suspects(audited_answers(examples))]
    assert set(planted) <= set(rows[:18])
    assert max(rows) < sum(TAIL[:8])


@pytest.mark.parametrize("counts", [[1] * 7, [31, 1, 1, 1, 1], [31, 1, 1, 0]])
def test_names_help_where_no_fold_can_be_asked(counts):
    gains = []
    for seed in range(7):
        world = World(len(counts), seed, noise=2.0)
        world.text -= world.text.mean(1, keepdim=True)  # as in a joint space, it favours no class by itself
        examples = world.examples(counts, world.text)
        plain, told = (
            world.recalls(fit_probe(replace(examples, text=text), 0)) for text in (None, world.text)
        )
        gains.append(told.mean() - plain.mean())
    assert np.mean(gains) > 3


@pytest.mark.parametrize("classes", [2, 3, 4, 5, 9])
def test_meaningless_names_seldom_fit_and_true_ones_do(classes):
    def fits(seed, other):
        means = torch.tensor(World(classes, seed).means).float()
        return evidence.names_fit(means, evidence.centred_text(World(classes, other).text))

    assert sum(fits(seed, seed + 500) for seed in range(100)) <= 3
    assert sum(fits(seed, seed) for seed in range(20)) >= 16


def test_a_class_with_no_image_and_no_name_is_never_answered():
    world = World(10)
    world.text[[1, 9]] = 0
    found = world.recalls(fit_probe(world.examples([*TAIL[:8], 0, 0], world.text), 0))
    assert found[9] == 0
    assert min(found[1], found[8]) > 40


def test_cross_validation_of_one_class_gives_no_score():
    answers = fit_probe(World(2).examples([30, 1]), 0).answers
    assert (answers.fair.sum(), len(answers.fair_rows())) == (30, 0)


@pytest.mark.parametrize("seed", range(3))
def test_a_lone_image_beside_one_common_class_is_found_about_as_often(seed):
    world = World(2, seed, noise=2.5)
    common, lone = np.mean([world.recalls(fit_probe(world.examples([61, 1]), 0)) for _ in range(9)], 0)
    assert lone > 55
    assert common > 55
