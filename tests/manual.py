"""Runs the manual's examples as they are written."""

import os
import re
import subprocess
from pathlib import Path

from tests.training import BIN

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page, folder, numbers=False):
    """Run each `$ ` line of the page's console blocks in `folder`, and look for the lines shown under it.

    A line that holds `…` is not looked for. Numbers are compared only if asked, since scores and times vary.
    """
    examples = [
        part for block in blocks(page, "console") for part in re.split(r"^\$ ", block, flags=re.M)[1:]
    ]
    assert examples
    for block in blocks(page, "python") + blocks(page, "yaml"):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):  # a file that the page asks the reader to save
            (folder / named[1]).write_text(block, encoding="utf-8")
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "COLUMNS": "200"}
    for example in examples:
        command, *shown = example.splitlines()
        done = subprocess.run(
            command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        printed = done.stdout + done.stderr
        assert (done.returncode != 0) == any(line.startswith("Error:") for line in shown), printed
        for line in shown:
            assert "…" in line or _plain(line, numbers) in _plain(printed, numbers), f"{line}\n\n{printed}"


def _plain(text, numbers):
    text = text if numbers else re.sub(r"[-+−]?\d[\d,.]*", "0", text)
    return re.sub(r"[\s─━-]+", "", text)
