"""The benchmarks still run. Nothing here looks at how long they took."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


def benchmark(name, folder):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--quick", "--json", folder / "out.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("name", ["convolution", "loading", "planning"])
def test_a_benchmark_reports_rows(name, tmp_path):
    rows = benchmark(name, tmp_path)["rows"]
    assert rows
    assert all("ours" in row["seconds"] for row in rows)


@pytest.mark.parametrize("name", ["crt", "cifar"])
def test_a_training_benchmark_reports_its_peer(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--json", str(tmp_path / "out.json")])
    runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    ours, peer, *_ = row["seconds"]
    assert (ours, "script" in peer) == ("ours", True)
