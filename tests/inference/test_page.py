"""The manual's page, and the benchmark that it names."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tdma_scale.model.folder import load_config
from tests.manual import blocks, run_examples


def test_the_examples_on_real_photos(real_data, tmp_path, monkeypatch, capsys):
    waste = real_data("photo-sets-waste") / "photo-sets/waste"
    for split, count in (("train", 16), ("test", 4)):
        for folder in (waste / split).iterdir():
            (copies := tmp_path / "waste" / split / folder.name).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:count]:
                shutil.copy(file, copies)
    shutil.copy(min((waste / "test/glass").iterdir()), tmp_path / "bottle.jpg")
    run_examples("predicting.md", tmp_path)
    assert load_config(tmp_path / "runs/finetune/head").plan.precision == "int8"
    assert json.loads((tmp_path / "runs/finetune/results.json").read_text())["stages"]["head"]["all"] > 60
    monkeypatch.chdir(tmp_path)
    exec(*blocks("predicting.md", "python"), {})
    assert "bottle.jpg ['glass'" in capsys.readouterr().out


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
