"""The short run under real launchers, on up to three GPUs. With one, the process group has one rank."""

import socket
from functools import partial

import torch

from benchmarks.gpu_check.comparing import FP32, HALF, STAGES, compare
from benchmarks.gpu_check.lab import Lab, Overrides, Trial
from benchmarks.gpu_check.outcomes import expect, require


def ranks(lab: Lab) -> int:
    return min(3, torch.cuda.device_count()) if lab.on_gpu else 1


def torchrun(processes: int) -> list[str]:
    alone = ["--standalone", "--local-addr", "127.0.0.1"]
    return ["-m", "torch.distributed.run", *alone, "--nproc-per-node", str(processes)]


def accelerate_launch(zero_stage: int, processes: int) -> list[str]:
    require("deepspeed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--num_processes {processes} --main_process_port {port}".split()
    return [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        f"recipes/launch/zero{zero_stage}.yaml",
        *flags,
    ]


def same_on(processes: int) -> Overrides:
    """BatchNorm normalises over a rank's own rows, so it is held still where there are several ranks."""
    return {f"stages.{stage}.batch_norm": "frozen" for stage in STAGES} if processes > 1 else {}


def ddp(lab: Lab) -> str:
    processes = ranks(lab) if lab.on_gpu else 2  # one CPU process would join no group
    trial = lab.train(same_on(processes), launcher=torchrun(processes))
    expect(trial.seen.ddp, "the model was not under DDP")
    return f"{_group(lab, trial, processes)}; {compare(lab, trial, lab.reference(same_on(processes)), FP32)}"


def zero(stage: int, fast: bool, lab: Lab) -> str:
    processes, settings = ranks(lab), {"precision": "bf16" if fast else "fp32", "compile": fast}
    trial = lab.train({**same_on(processes), **settings}, launcher=accelerate_launch(stage, processes))
    expect(trial.seen.zero_stage == stage, f"DeepSpeed's ZeRO stage was {trial.seen.zero_stage}")
    expect(trial.seen.compiled == fast, f"the backbone did not follow compile={fast}")
    expect(trial.seen.channels_last, "the backbone was not channels-last")
    closeness = compare(lab, trial, lab.reference(same_on(processes)), HALF if fast else FP32)
    return f"{_group(lab, trial, processes)}; {closeness}"


def _group(lab: Lab, trial: Trial, processes: int) -> str:
    backend = "nccl" if lab.on_gpu else "gloo"
    expect(
        backend in trial.seen.backend,
        f"the process group was {trial.seen.backend or 'missing'}, not {backend}",
    )
    expect(trial.seen.triton_launches or not lab.on_gpu, "the augmentation did not go through Triton")
    return f"{processes} ranks over {backend}" if processes > 1 else f"one rank over {backend}, so no traffic"


CHECKS = {
    "ZeRO 3, compiled in bf16": partial(zero, 3, True),
    "ZeRO 2, compiled in bf16": partial(zero, 2, True),
    "ZeRO 3": partial(zero, 3, False),
    "ZeRO 2": partial(zero, 2, False),
    "DDP": ddp,
}
