import base64
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tdma_scale import fit
from tdma_scale.report.contents import RunData, StageData, worst_confusions
from tdma_scale.report.gathering import write_report
from tdma_scale.report.page import render_report
from tdma_scale.results.metrics import calibration, scores
from tdma_scale.results.predictions import Predictions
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
    assert "no pictures" in text


def many_classes(count):
    random = np.random.default_rng(0)
    sizes, labels = (1000 * np.arange(1, count + 1) ** -0.65).astype(int), np.arange(count).repeat(3)
    candidates = (labels[:, None] + np.arange(10)) % count
    answers = Predictions.among(labels, candidates, random.dirichlet([4] + [1] * 9, len(labels)))
    stage = StageData("head", scores(answers, sizes, 1), answers, np.ones(count), [], answers)
    classes = [ClassName(str(number), f"species {number} " + "long" * 20) for number in range(count)]
    return RunData("large", classes, sizes.tolist(), "val", [stage], {}, np.zeros(count))


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def opened(browser, file):
    """The page, once it is seen to ask for nothing, to show every picture and to fit a phone's width."""
    page, asked = browser.new_page(viewport={"width": 420, "height": 800}), []
    page.on("request", lambda request: asked.append(request.url))
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    page.goto(file.as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [file.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    return page


def test_the_page_does_not_grow_with_the_classes(browser, tmp_path):
    (file := tmp_path / "report.html").write_text(render_report([many_classes(5003)], ""))
    assert file.stat().st_size < 1_000_000
    assert opened(browser, file).locator("tr:visible").count() < 60


def test_a_probes_page_says_what_to_do_next(browser, tmp_path):
    photos = class_folders(tmp_path / "images/train", {NAME: 23, "bee": 11})
    class_folders(tmp_path / "images/test", {NAME: 3, "bee": 4}, 100)
    shutil.copy(photos / "bee/0.png", photos / NAME / '"><b>copy.png')
    shard_dataset(tmp_path / "images", tmp_path / "dataset", workers=1)
    settings = {"model": {"backbone": "convnet", "pretrained": False}, "data.image_size": 16}
    results = fit(
        "finetune", settings | {"data.root": str(tmp_path / "dataset"), "output": str(tmp_path / "run")}
    )
    page = opened(browser, tmp_path / "run/report.html")
    balanced = results["stages"]["head"]["balanced"]
    assert page.inner_text("p >> nth=0").startswith(f"The model finds {balanced:.0f}% of the average class")
    assert page.locator("h2").all_inner_texts()[:7] == [
        "The worst classes",
        "Pairs that are confused",
        "Labels that are likely wrong",
        "Near-copies",
        "Where more images would help most",
        "How common will each class be?",
        "Operating points",
    ]
    assert f'train/{NAME}/"><b>copy.png' in page.inner_text("body")
    assert "1 set of copies with different labels" in page.inner_text("body")
    assert page.locator("b").count() == 0 < page.locator("img.thumbnail").count()
