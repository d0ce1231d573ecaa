"""The short run, stopped by SIGTERM in the middle of each stage and resumed, against the run left alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.gpu_check.comparing import FP32, HALF, STAGES, compare
from benchmarks.gpu_check.lab import Lab, Trial
from benchmarks.gpu_check.outcomes import expect
from benchmarks.gpu_check.parts.distributed import accelerate_launch, ranks, same_on

HIGH_SCALE = 2.0**25  # overflows, so the scale has fallen by the time of the stop


def broken(lab: Lab, train: Callable[..., Trial], whole: Trial) -> tuple[list[Trial], str]:
    output, attempts, stops = lab.new_folder() / "run", [], []
    due = 12
    for stage, steps in STAGES.items():
        attempts.append(train(output=output, stop_after=due))
        saved = [int(path.name.split(".")[1]) for path in output.glob(f"checkpoints/{stage}.*.safetensors")]
        step = max(saved, default=0)
        expect(2 < step < steps, f"the stop left no checkpoint in the middle of {stage}, but {saved}")
        stops.append(f"{stage} at step {step}")
        due = steps - step + 8
    attempts.append(train(output=output))
    # A run that began a stage again would end at the same weights. Each resume may take one idle step.
    taken, needed = sum(attempt.seen.backward_passes for attempt in attempts), whole.seen.backward_passes
    expect(taken <= needed + len(stops), f"it did not go on from its checkpoints: {taken} steps for {needed}")
    return attempts, f"went on from {' and '.join(stops)}"


def fp32(lab: Lab) -> str:
    attempts, story = broken(lab, partial(lab.train, {}), lab.reference({}))
    return f"{story}; {compare(lab, attempts[-1], lab.reference({}), FP32)}"


def fp16(lab: Lab) -> str:
    lab.require_gpu()
    train = partial(lab.train, {"precision": "fp16"}, loss_scale=HIGH_SCALE)
    whole = train()
    attempts, story = broken(lab, train, whole)
    check_scales(*(trial.seen.loss_scales for trial in attempts[:2]))
    return f"{story}, at its loss scale; {compare(lab, attempts[-1], whole, HALF)}"


def check_scales(before: list[float], after: list[float]) -> None:
    """Each holds the loss scale after every step of an attempt. One overflow halves it."""
    expect(
        before and before[-1] <= HIGH_SCALE / 8, f"the loss scale never fell, so nothing is shown: {before}"
    )
    # The first entry may be an idle step's.
    expect(after[1:] and after[1] <= before[-1], f"the loss scale went from {before[-1]} back to {after[:2]}")


def zero_3(lab: Lab) -> str:
    shared = same_on(ranks(lab))

    def train(**setup: Any) -> Trial:
        return lab.train(shared, launcher=accelerate_launch(3, ranks(lab)), **setup)

    attempts, story = broken(lab, train, train())
    return f"{story}; {compare(lab, attempts[-1], lab.reference(shared), FP32)}"


CHECKS = {"ZeRO 3": zero_3, "fp16": fp16, "fp32": fp32}
