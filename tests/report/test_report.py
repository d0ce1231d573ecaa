import base64
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from tdma_scale.report.contents import RunData, StageData, calibration, worst_confusions
from tdma_scale.report.gathering import write_report
from tdma_scale.report.page import render_report
from tdma_scale.results.metrics import Predictions
from tdma_scale.shards.format.manifest import ClassName
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders
from tests.training import Runs

NAME = "<img src=x onerror=alert(1)> & $x^$"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def predictions(labels, predicted, confidence):
    return Predictions(
        np.array(labels, np.int32), np.array(predicted, np.int32), np.array(confidence, np.float32)
    )


def test_calibration_and_confusions():
    answers = predictions([0, 0, 0, 1], [1, 0, 1, 0], [0.5, 0.9, 0.9, 0.5])
    confidence, accuracy, error = calibration(answers)
    assert [*confidence, *accuracy, error] == pytest.approx([0.5, 0.9, 0, 0.5, (0.5 + 0.4) / 2])
    found = [(one.true, one.predicted, one.share, one.samples) for one in worst_confusions(answers, 2, 5)]
    assert found == [(0, 1, 2 / 3, [2, 0]), (1, 0, 1, [3])]


def test_a_runs_report_is_self_contained_and_names_stay_text(tmp_path):
    for split, first_seed in (("train", 0), ("test", 100)):
        class_folders(tmp_path / "images" / split, {NAME: 12, "bee": 8}, first_seed)
    shard_dataset(tmp_path / "images", tmp_path / "dataset", workers=1)
    runs = Runs(tmp_path / "dataset", tmp_path)
    runs.train("one", {"report": True, "text": {"attributes": ["<b>bold $x^$", "red"]}})
    page = Page((tmp_path / "one/report.html").read_text())
    assert NAME in page.text
    assert not page.tags & {"script", "link", "b"}
    assert all(source.startswith("data:image/") for source in page.sources)
    assert any(source.startswith("data:image/jpeg") for source in page.sources)
    figures = [base64.b64decode(source.partition(",")[2]) for source in page.sources if "svg" in source[:20]]
    assert len(figures) == 6
    assert "<b>bold $x^$" in "".join(ElementTree.fromstring(figures[-1]).itertext())

    runs.train("two", {"seed": 3})
    shutil.rmtree(tmp_path / "dataset")
    write_report([tmp_path / "one", tmp_path / "two"], tmp_path / "both.html")
    text = Page((tmp_path / "both.html").read_text()).text
    assert re.search(r"Settings that differ.*seed03", text, re.DOTALL)
    assert "no thumbnails" in text


def many_classes(count):
    random = np.random.default_rng(0)
    sizes, labels = (1000 * np.arange(1, count + 1) ** -0.65).astype(int), np.arange(count).repeat(3)
    stages = []
    for name, power in (("representation", 0.3), ("crt", 0.1)):
        chance = 0.9 * (sizes[labels] / 1000) ** power
        guesses = np.where(random.random(len(labels)) < chance, labels, random.integers(30, size=len(labels)))
        answers = predictions(labels, guesses, chance)
        stages.append(
            StageData(
                name, answers.scores(sizes, 1), answers, sizes**power * random.normal(1, 0.05, count), []
            )
        )
    classes = [ClassName(str(number), f"species {number}") for number in range(count)]
    return RunData("large", classes, sizes.tolist(), "val", stages, {}, worst_confusions(answers, count, 12))


def test_the_page_does_not_grow_with_the_classes():
    page = render_report([many_classes(8142)])
    assert len(page) < 1_000_000
    assert page.count("<tr>") < 20
