import json
import os
import subprocess
import sys
from pathlib import Path


def test_the_kernels_compile_for_sm_80_and_sm_90_to_tensor_cores_without_spills(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_gpus"],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    rows = json.loads(done.stdout)
    products = [row for row in rows if row["multiplies"]]
    assert len({(row["kernel"], row["capability"]) for row in rows}) == 4 * 2
    assert len({(row["kernel"], row["precision"], row["capability"]) for row in products}) == 2 * 4 * 2
    assert [row for row in products if row["tensor_cores"] == (row["precision"] == "fp32")] == []
    assert [row for row in products if row["tf32"] != (row["precision"] == "tf32")] == []
    assert [row for row in rows if row["spilled"] or row["atomics"]] == []
    sm_86_limit = 99 * 1024
    assert [row for row in rows if row["capability"] == 80 and row["shared"] > sm_86_limit] == []
