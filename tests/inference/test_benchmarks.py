"""The benchmarks of a frozen backbone still run."""

import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks.frozen",
        "--quick",
        "--rows",
        "one",
        "--json",
        tmp_path / "out",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trained, predicted = json.loads((tmp_path / "out").read_text())["rows"]
    assert list(trained["seconds"]) == ["ours"]
    assert {"ours", "ONNX Runtime, int8"} <= predicted["seconds"].keys()


def test_the_photo_sets_benchmark_scores_each_row(real_data, tmp_path):
    rows = ["finetune", "scikit_learn", "timm_tuning"]
    command = [sys.executable, "-m", "benchmarks.photo_sets", "--quick", "--sets", "waste", "--rows", *rows]
    subprocess.run([*command, "--json", tmp_path / "out"], cwd=Path(__file__).parents[2], check=True)
    found = json.loads((tmp_path / "out").read_text())["rows"]
    assert list(found) == rows
    assert found["finetune"]["waste"]["balanced"] > 100 / 6
