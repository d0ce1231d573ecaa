"""The examples of the pages that use the demo's data, and the links between all pages."""

import json
import re
import shutil

import pytest
from PIL import Image
from sklearn.datasets import load_digits

from tdma_scale import fit, load_model
from tdma_scale.data.digits import shard_digits
from tests.export.test_standalone import without_torch
from tests.manual import DOCS, blocks, run_examples


@pytest.mark.parametrize("page", ["recipes.md", "runs.md", "plugins.md", "clusters.md", "formats.md"])
def test_the_examples_print_what_the_page_shows(page, digits, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(digits, tmp_path / "runs/demo/data")
    run_examples(page, tmp_path)


def test_the_pages_that_use_the_demos_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lay_out_the_demo(tmp_path)
    for page in ("knowing.md", "predicting.md"):
        run_examples(page, tmp_path)
    exec(*blocks("predicting.md", "python"), {})
    assert "seven.png ['seven'" in capsys.readouterr().out


def lay_out_the_demo(folder):
    shard_digits(folder / "runs/demo/data")
    fit("demo", {"report": False})
    digits = load_digits()
    Image.fromarray((digits.images[digits.target == 7][0] * 15).astype("uint8")).save(folder / "seven.png")


def lay_out_photos(waste, folder):
    for source in (waste / "train").iterdir():
        (copies := folder / "photos" / source.name).mkdir(parents=True)
        files = sorted(source.iterdir())
        for file in files[: max(8, len(files) // 10)]:
            shutil.copy(file, copies / f"{source.name}-{file.name}")
    for true, given in (("glass", "paper"), ("paper", "metal")):
        min((folder / "photos" / true).glob(f"{true}*")).move_into(folder / "photos" / given)
    shutil.copy(min((waste / "test/glass").iterdir()), folder / "new.jpg")


def test_the_story_on_real_photos(real_data, tmp_path):
    lay_out_photos(real_data("photo-sets-waste") / "photo-sets/waste", tmp_path)
    run_examples("own-data.md", tmp_path)
    scores = json.loads((tmp_path / "runs/mended/results.json").read_text())["stages"]["head"]
    assert scores["cross_validated"]["balanced"] > 75
    (theirs,) = without_torch(tmp_path / "shipped", tmp_path / "new.jpg")
    (ours,) = load_model(tmp_path / "runs/mended/head").predict(
        tmp_path / "new.jpg", right=95, unknown_above=0.99
    )
    assert (theirs["label"], theirs["answer"]) == ("glass", ours["answer"])
    assert [theirs["score"], theirs["novelty"]] == pytest.approx([*ours["scores"], ours["novelty"]], abs=3e-3)


def test_every_link_leads_to_a_page_and_heading():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for file, anchor in re.findall(
            r"\]\(([\w/.-]*\.md)?(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")
        ):
            text = (page.parent / file if file else page).read_text(encoding="utf-8")
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
                for line in re.findall(r"^#+ (.*)", text, re.M)
            ]
            assert not anchor or anchor in headings, f"{page.name}: {file}#{anchor}"
