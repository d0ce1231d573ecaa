import numpy as np
import pytest
from sklearn import metrics as reference

from tdma_scale.results import metrics, operating
from tdma_scale.results.predictions import Predictions


def answers(seed, count=307, classes=7, present=5):
    random = np.random.default_rng(seed)
    labels = np.minimum(random.geometric(0.45, count) - 1, present - 1).astype(np.int32)
    chances = np.exp(random.normal(size=(count, classes)) + 2 * np.eye(classes)[labels])
    chances /= chances.sum(1, keepdims=True)
    return Predictions.of(labels, chances), chances


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(4))
def test_scores_agree_with_scikit_learn(seed):
    found, chances = answers(seed)
    pair, every = (found.labels, chances.argmax(1)), list(range(7))
    scores = metrics.scores(found, [5, 90, 9, 9, 9, 9, 0], 0)
    assert [scores["all"], scores["balanced"], scores["macro_f1"]] == pytest.approx(
        100
        * np.array(
            [
                reference.accuracy_score(*pair),
                reference.balanced_accuracy_score(*pair),
                reference.f1_score(*pair, average="macro"),
            ]
        ),
        abs=1e-3,
    )
    assert scores["commonest"] == pytest.approx(
        {"all": 100 * (found.labels == 1).mean(), "balanced": 20}, abs=1e-3
    )
    matrix = reference.confusion_matrix(*pair, labels=every)
    assert metrics.confusion_matrix(found, 7).tolist() == matrix.tolist()
    wanted = reference.precision_recall_fscore_support(*pair, labels=every, average=None, zero_division=0)
    for number, row in enumerate(metrics.class_scores(found, "abcdefg")):
        precision, recall, _, support = (column[number] for column in wanted)
        assert [row["precision"], row["recall"]] == pytest.approx([100 * precision, 100 * recall], abs=1e-3)
        assert (row["support"], row["too_few"]) == (support, support < 10)
        others = matrix[number] * (np.arange(7) != number)
        assert row["taken_for"] == ("abcdefg"[others.argmax()] if others.any() else None)


def test_groups_are_means_over_classes_and_all_over_images():
    labels = np.array([0, 0, 0, 0, 1, 2, 2, 3], np.int32)
    found = Predictions(labels, np.array([0, 0, 0, 1, 1, 2, 0, 0], np.int32), np.ones(8, np.float32))
    wanted = {"all": 62.5, "many": 75, "medium": 75, "few": 0, "ece": 37.5, "samples": 8, "seconds": 1}
    assert wanted.items() <= metrics.scores(found, [101, 100, 20, 19, 3], 1).items()
    assert metrics.scores(found, [101] * 4, 1)["few"] is None


def test_intervals_hold_the_truth_about_as_often_as_they_say():
    truth = metrics.scores(answers(0, 200_000, 5)[0], [1] * 5, 0)
    spans = [metrics.scores(answers(seed, 150, 5)[0], [1] * 5, 0)["intervals"] for seed in range(1, 201)]
    for name in ("all", "balanced", "macro_f1"):
        assert 0.89 < np.mean([span[name][0] <= truth[name] <= span[name][1] for span in spans]) < 0.99


def test_another_prior_is_bayes_rule_and_the_true_class_is_always_kept():
    found, chances = answers(0)
    shifted = chances * np.exp(offsets := np.linspace(-2, 2, 7))
    shifted /= shifted.sum(1, keepdims=True)
    assert found.shifted(offsets).predicted.tolist() == shifted.argmax(1).tolist()
    np.testing.assert_allclose(found.shifted(offsets).chance_of(3), shifted[:, 3], atol=1e-6)
    found, chances = answers(0, classes=301)
    np.testing.assert_allclose(
        found.chance_of(found.labels), chances[np.arange(307), found.labels], rtol=1e-6
    )
    assert found.chances.shape == (307, 10)
    found = Predictions.of(found.labels, chances, also=77)
    np.testing.assert_allclose(found.chance_of(77), chances[:, 77], rtol=1e-6)
    assert found.chance_of(found.labels).all()


def test_operating_points_hold_on_new_images():
    new, alike = answers(0, 50_000)[0], np.ones(50_000)
    found, right = [], []
    for seed in range(1, 61):
        held = answers(seed, 400)[0]
        found.append(
            operating.cost_of_finding(new, alike, 3, operating.threshold_to_find(held, 3, 90))["found"]
        )
        least = operating.threshold_to_be_right(held, np.ones(400), 85)
        right.append(operating.cost_of_passing_on(new, alike, least)["right"])
    assert 89 < np.mean(found) < 94
    assert 83.5 < np.mean(right) < 86.5
    assert operating.threshold_to_find(answers(1, 40)[0], 3, 95) is None
