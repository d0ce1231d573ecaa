import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tdma_scale.model.novelty import Known
from tdma_scale.probe.familiarity import familiar_sample, fit_known
from tests.probe.cases import World

COUNTS = [199, 101, 53, 29, 5, 5, 3, 3, 2, 2]


def test_novelty_is_even_on_known_images_of_any_class_and_high_on_strangers(tmp_path):
    world = World(13, noise=1)
    features, labels = world.draw(COUNTS)
    fit_known(features, labels, np.arange(len(labels))).save(tmp_path)
    new, labels = world.draw([300] * 13)
    novelty = Known.load(tmp_path).novelty(new.numpy())
    common, rare, strangers = (
        novelty[labels < 4],
        novelty[(labels >= 4) & (labels < 10)],
        novelty[labels >= 10],
    )
    assert np.quantile(common, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.1)
    assert (rare > 0.9).mean() < (common > 0.9).mean() + 0.03
    assert roc_auc_score(labels >= 10, novelty) > 0.95
    assert strangers.max() == 1


@pytest.mark.parametrize("counts", [[1, 1], [4, 0, 1], [3]])
def test_the_smallest_datasets_have_a_novelty(counts):
    features, labels = World(3).draw(counts)
    novelty = fit_known(features, labels, labels).novelty(np.concatenate([features, -9 * features[:1]]))
    assert novelty[:-1].min() < novelty[-1] <= 1


def test_a_million_images_need_no_more_than_a_few():
    labels = np.concatenate([np.zeros(10**6, np.int64), np.arange(1, 50)])
    assert len(sample := familiar_sample(labels)) == 2048
    assert len(set(labels[sample])) == 50
