"""Holds a run's losses and weights to those of the eager fp32 run."""

import json
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_check.lab import Lab, Trial
from benchmarks.gpu_check.outcomes import expect

STAGES = {"representation": 20, "crt": 15}  # the short run's steps


class Tolerance(NamedTuple):
    losses: float  # of any step, as a share of the reference's loss
    weights: float  # of any matrix, as a share of how far training moved it: one that never trained is at 1


# On a CPU, another order of sums gives up to 1e-5 and 2e-4, and bfloat16 8e-4 and 9e-3.
FP32, HALF = Tolerance(0.001, 0.01), Tolerance(0.01, 0.1)


def compare(lab: Lab, trial: Trial, reference: Trial, tolerance: Tolerance) -> str:
    ours, wanted = _losses(trial), _losses(reference)
    logged = len(ours) == len(wanted) == sum(STAGES.values())
    expect(logged, f"it logged {len(ours)} steps, and the reference {len(wanted)}")
    losses = float(((ours - wanted).abs() / wanted).max())
    start = _matrices(lab.reference({f"stages.{stage}.lr": 0 for stage in STAGES}))
    found, end = _matrices(trial), _matrices(reference)
    shares = torch.stack(
        [(found[name] - end[name]).norm() / (end[name] - start[name]).norm() for name in end]
    )
    weights, worst = float(shares.max()), list(end)[shares.argmax()]
    summary = f"losses differ by {losses:.1e} and weights by {weights:.1e}"
    close = losses <= tolerance.losses and weights <= tolerance.weights
    expect(close, f"{summary} ({worst}); the limits are {tolerance.losses} and {tolerance.weights}")
    return summary


def _losses(trial: Trial) -> Tensor:
    lines = (trial.output / "metrics.jsonl").read_text().splitlines()
    return torch.tensor([json.loads(line)["loss"] for line in lines], dtype=torch.float64)


def _matrices(trial: Trial) -> dict[str, Tensor]:
    """Convolutions, heads and projections."""
    from safetensors.torch import load_file

    return {
        f"{stage}/{name}": tensor.double()
        for stage in STAGES
        for file in ("model", "training")
        for name, tensor in load_file(trial.output / stage / f"{file}.safetensors").items()
        if tensor.ndim > 1 and (file == "model" or name == "projection")
    }
