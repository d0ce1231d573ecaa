"""The kernels' own tests against float64. They need torch, Triton and pytest alone."""

from functools import partial

from benchmarks.gpu_check.lab import Lab, python, tail
from benchmarks.gpu_check.outcomes import Skipped, expect, require


def tests(file: str, chosen: str, reduced: str | None, lab: Lab) -> str:
    require("triton", "pytest")
    if not lab.on_gpu:
        require("numpy")  # for Triton's interpreter
    if lab.options.quick and reduced is None:
        raise Skipped("left out of a reduced run")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--confcutdir", "tests/kernels"]
    selection = reduced if lab.options.quick and reduced else chosen
    status, printed = python(["-m", "pytest", *options, f"tests/kernels/{file}", "-k", selection])
    summary = next((line for line in reversed(printed.splitlines()) if " in " in line), "")
    # Where Triton cannot launch, every test skips, and pytest calls that success.
    expect(status == 0 and "passed" in summary, f"{summary}\n{tail(printed)}")
    return summary


# Three processes, because each shape and dtype is compiled anew.
CHECKS = {
    "each dtype": partial(tests, "test_augment.py", "dtype", "37-7-130-70-True-dtype0"),
    "strides, draws and large banks": partial(tests, "test_augment.py", "not dtype", None),
    "losses and graph replays": partial(tests, "test_loss.py", "test", None),
}
