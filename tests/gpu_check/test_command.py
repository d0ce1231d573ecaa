"""The command around the parts, and the wheels for a machine with no network."""

import argparse
import ensurepip
import json
import re
import shutil
import time
import zipfile
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import lab, wheels
from benchmarks.gpu_check.outcomes import Failed
from tests.manual import blocks

# As on a machine that has nothing but torch, Triton and pytest. NumPy is for Triton's interpreter.
BARE = """
import sys
sys.modules.update(dict.fromkeys("accelerate timm transformers scipy PIL safetensors torchvision".split()))
"""
WRONG_SUM = """
import pytest

@pytest.fixture(autouse=True)
def last_draw_is_lost(where_triton_runs, monkeypatch):
    from tdma_scale.kernels.gpu import augment
    plain = augment.sum_draws
    monkeypatch.setattr(augment, "sum_draws", lambda terms: plain(terms[:, :-1]))
"""


def bare_check(folder, *flags, **variables):
    (folder / "sitecustomize.py").write_text(BARE)
    command = ["-m", "benchmarks.gpu_check", "--device", "cpu", "--json", str(folder / "out.json"), *flags]
    status, printed = lab.python(command, {"PYTHONPATH": str(folder), **variables})
    return status, printed, json.loads((folder / "out.json").read_text())


def test_the_manuals_example_on_a_bare_machine(tmp_path):
    command, *shown = blocks("gpu.md", "console")[0].splitlines()
    status, printed, found = bare_check(tmp_path, *command.split()[4:])
    assert status == 0, printed
    assert found["reduced"]
    assert found["parts"]["kernels"]["each dtype"]["status"] == "passed"
    for line in shown:
        assert "…" in line or re.sub(r"[\d.]+", "0", line) in re.sub(r"[\d.]+", "0", printed), printed


def test_a_wrong_kernel_fails_the_command_which_goes_on_and_names_what_it_skipped(tmp_path):
    (tmp_path / "wrong_sum.py").write_text(WRONG_SUM)
    status, printed, found = bare_check(tmp_path, PYTEST_PLUGINS="wrong_sum")
    assert status == 1
    assert "Tensor-likes are not close" in found["parts"]["kernels"]["each dtype"]["detail"]
    assert "Failed: kernels, each dtype." in printed
    assert "skipped  resume, fp32: needs accelerate, timm, transformers" in printed
    assert found["parts"]["speed"]["loss"]["status"] == "passed"


def test_a_process_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(lab, "PATIENCE", 0.2)
    started = time.monotonic()
    with pytest.raises(Failed, match="had not ended"):
        lab.python(["-c", "import time; time.sleep(100)"])
    assert time.monotonic() - started < 30


def test_what_checks_share_is_not_tried_again_after_it_failed(tmp_path):
    shared = lab.Lab(argparse.Namespace(device=torch.device("cpu")), tmp_path)
    with pytest.raises(ZeroDivisionError):
        shared.once("a quotient", lambda: 1 / 0)
    with pytest.raises(Failed, match="it needs a quotient, which failed in another check"):
        shared.once("a quotient", lambda: 1)


def test_wheels_come_first_but_never_replace_torch(tmp_path):
    for name in ("torch", "triton", "extra"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(
                f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
            )
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    with pytest.raises(SystemExit, match="does not hold the wheels"):
        wheels.run_with(tmp_path, tmp_path / "site", [])
    for bundled in Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"):
        shutil.copy(bundled, tmp_path)
        break
    else:
        pytest.skip("this Python bundles no wheel of pip")
    assert wheels.run_with(tmp_path, tmp_path / "site", ["-c", "import extra"]) == 0
    assert [path.name for path in (tmp_path / "site").glob("*.py")] == ["extra.py"]


def test_no_lower_bound_rules_out_an_older_torch():
    wanted = wheels.requirements()
    assert {"torchvision", "deepspeed", "pytest"} <= set(wanted)
    assert not any(">=" in line for line in wanted)
