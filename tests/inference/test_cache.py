"""No image is encoded twice, and nothing kept is ever wrong."""

import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tdma_scale.data.transforms import ImageAugment
from tdma_scale.inference.cache import Cache, cache_key
from tdma_scale.inference.encoding import SplitEncoder
from tdma_scale.inference.kept_features import KeptFeatures
from tests.inference.models import features_of, reader_of, sharded, small_model


@pytest.fixture
def encoded_rows(monkeypatch):
    """Grows by one for each image that goes through a network. It stops the run at `stop_at`."""

    class Rows(list):
        stop_at = None

    rows, original = Rows(), SplitEncoder._encoded

    def counted(*arguments):
        for row in original(*arguments):
            if len(rows) == rows.stop_at:
                raise SystemExit(143)
            rows.append(row)
            yield row

    monkeypatch.setattr(SplitEncoder, "_encoded", counted)
    return rows


@pytest.mark.parametrize("precision", ["fp32", "fast"])
def test_new_labels_shards_and_classes_cost_only_the_new_images(
    precision, pictures, tmp_path, encoded_rows, request
):
    if precision == "fast":
        request.getfixturevalue("long_job")
    model = small_model()
    features_of(reader_of(pictures, precision), model)
    changed = sharded(tmp_path, {"a": range(9), "b": range(9, 23), "new": [100, 101, 102]})
    encoded_rows.clear()
    warm = features_of(reader_of(changed, precision), model)
    assert model.config.plan.precision == {"fast": "int8"}.get(precision, precision)
    assert 3 <= len(encoded_rows) <= (6 if precision == "fast" else 3)  # the guard may want a new one in fp32
    assert torch.equal(warm, features_of(reader_of(changed, precision, tmp_path / "cold"), model))


def test_whatever_changes_the_features_misses_the_cache(pictures, tmp_path, encoded_rows):
    model, reader = small_model(), reader_of(pictures)
    trained, padded, other = (copy.deepcopy(model) for _ in range(3))
    trained.backbone.norm.bias.data[0] += 1e-3
    padded.config = replace(model.config, preprocessing=replace(model.config.preprocessing, fit="pad"))
    other.config = replace(model.config, architecture=replace(model.config.architecture, options={"a": 1}))
    views = [(ImageAugment(), 0), (ImageAugment(), 1), (ImageAugment(flip=False), 0)]
    cases = [(one, None) for one in (model, trained, padded, other)] + [(model, view) for view in views]
    found = [features_of(reader, *case) for case in cases]
    assert len(encoded_rows) == 23 * len(cases)
    assert all(torch.equal(features_of(reader, *case), one) for case, one in zip(cases, found, strict=True))
    assert len(encoded_rows) == 23 * len(cases)
    twice = reader.features(model, "train", "", np.array([0, 0]), views=views[0])
    assert torch.equal(twice[0], found[4][0])
    assert not torch.equal(twice[0], twice[1])


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_stop_keeps_what_is_done_and_changes_no_bit(name, pictures, tmp_path, encoded_rows):
    model = small_model(name)
    encoded_rows.stop_at = 13
    with pytest.raises(SystemExit):
        features_of(reader_of(pictures), model)
    encoded_rows.stop_at = None
    resumed = features_of(reader_of(pictures), model)
    assert len(encoded_rows) == 23
    assert torch.equal(resumed, features_of(reader_of(pictures, features_dir=tmp_path / "cold"), model))


def test_a_damaged_file_is_never_used(pictures, cache, encoded_rows):
    model, reader, chance = small_model(), reader_of(pictures), random.Random(0)
    right = features_of(reader, model)
    (file,) = (cache / "features").iterdir()
    whole = file.read_bytes()
    places = [0, 20, 26, 40, len(whole) - 1, *chance.sample(range(len(whole)), 4)]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :] for at in places]
    for damaged in [b"", whole[:-4], whole + b"more", *flipped]:
        file.write_bytes(damaged)
        encoded_rows.clear()
        assert torch.equal(features_of(reader, model), right)
        assert len(encoded_rows) == 23
        assert file.read_bytes() == whole


def test_scoring_a_backbone_in_training_keeps_nothing_and_leaves_it_as_it_was(pictures, cache, long_job):
    model, reader = small_model().train(), reader_of(pictures, "fast")
    model.backbone.norm.eval()
    modes, before = [part.training for part in model.modules()], copy.deepcopy(model.state_dict())
    reader.evaluate(model, "train")
    assert not cache.exists()
    assert [part.training for part in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    features_of(reader, model)
    files = sorted(cache.rglob("*"))
    for _ in range(2):  # as eval_every does while a head trains
        model.head.reset_parameters()
        reader.evaluate(model, "train")
    assert sorted(cache.rglob("*")) == files


def test_the_least_recently_used_go_first_and_only_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("TDMA_SCALE_CACHE_SIZE", "3500")
    kept, keys = Cache(tmp_path), [cache_key(number) for number in range(4)]
    theirs = [tmp_path / name for name in ("notes.txt", ".x.partial", f"{'0' * 32}-{'1' * 32}.cached")]
    for file in theirs:
        file.write_text("mine")
        os.utime(file, (0, 0))
    for age, key in enumerate(keys[:3], 1):
        kept.write(key, bytes(1000))
        os.utime(kept.files(key)[0], (age, age))
    assert kept.read(kept.files(keys[0])[0]) == bytes(1000)
    kept.write(keys[3], bytes(1000))
    kept.write(cache_key("too large"), bytes(4000))
    assert [len(kept.files(key)) for key in keys] == [1, 0, 1, 1]
    assert [file.read_text() for file in theirs] == ["mine"] * 3
    assert len(list(tmp_path.iterdir())) == 6


def test_a_cache_that_cannot_be_written_is_named_and_the_job_goes_on(pictures, tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    model = small_model()
    found = features_of(reader_of(pictures, features_dir=tmp_path / "file/features"), model)
    assert f"Cannot write the cache in {tmp_path}/file/features" in capsys.readouterr().err
    assert torch.equal(found, features_of(reader_of(pictures), model))


def test_runs_that_share_a_small_cache_get_right_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("TDMA_SCALE_CACHE_SIZE", "4000")
    truth = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)

    def use(seed):
        chance, hits = np.random.default_rng(seed), 0
        for _ in range(15):
            wanted = chance.integers(0, 60, 20)
            keys, rows = [int(one).to_bytes(32) for one in wanted], np.zeros((20, 5), np.float32)
            with KeptFeatures(Cache(tmp_path), cache_key()) as kept:
                missing = kept.fill(rows, keys)
                for row in missing:
                    rows[row] = truth[wanted[row]]
                    kept.add(keys[row], rows[row])
            assert np.array_equal(rows, truth[wanted])
            hits += 20 - len(missing)
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(4)))
