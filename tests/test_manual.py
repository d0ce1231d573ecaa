"""The examples of the pages that use the demo's data, and the links between all pages."""

import re
import shutil

import pytest

from tests.manual import DOCS, run_examples


@pytest.mark.parametrize("page", ["recipes.md", "runs.md", "plugins.md", "clusters.md", "formats.md"])
def test_the_examples_print_what_the_page_shows(page, digits, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(digits, tmp_path / "runs/demo/data")
    run_examples(page, tmp_path)


def test_own_data_on_real_photos(real_data, tmp_path):
    waste = real_data("photo-sets-waste") / "photo-sets/waste"
    for folder in (waste / "train").iterdir():
        (copies := tmp_path / "photos" / folder.name).mkdir(parents=True)
        files = sorted(folder.iterdir())
        for file in files[: max(8, len(files) // 12)]:
            shutil.copy(file, copies)
    shutil.copy(min((waste / "test/glass").iterdir()), tmp_path / "new.jpg")
    run_examples("own-data.md", tmp_path)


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
