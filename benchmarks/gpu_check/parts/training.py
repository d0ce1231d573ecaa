"""The short run, compiled or in half precision, against the eager fp32 run; and that one against a CPU's."""

from functools import partial

from benchmarks.gpu_check.comparing import FP32, HALF, STAGES, compare
from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.outcomes import expect

FP32_ERROR = 5e-5  # TF32's is about 3e-4


def exact_fp32(lab: Lab) -> str:
    seen = lab.reference({}).seen
    summary = f"convolutions are within {seen.convolution_error:.1e} of float64"
    expect(0 < seen.convolution_error < FP32_ERROR, f"{summary}, which is not float32's accuracy")
    expect(not seen.tf32_products, "matrix products were allowed TF32")
    return summary


def against_a_cpu(lab: Lab) -> str:
    lab.require_gpu()
    on_cpu = lab.train({}, environment={"CUDA_VISIBLE_DEVICES": ""})
    expect(lab.reference({}).seen.triton_launches, "the augmentation did not go through Triton")
    return compare(lab, lab.reference({}), on_cpu, FP32)


def compiled(lab: Lab) -> str:
    shared = {"device_batch": 9}  # gradients accumulate, which rules out CUDA graphs
    trial = lab.train(shared | {"compile": True})
    expect(trial.seen.compiled, "the backbone was not compiled")
    return compare(lab, trial, lab.reference(shared), FP32)


def cuda_graphs(lab: Lab) -> str:
    lab.require_gpu()
    trial = lab.train({"compile": True})
    replays = trial.seen.graph_replays
    expect(replays >= STAGES["representation"], f"CUDA graphs were replayed only {replays} times")
    return f"{compare(lab, trial, lab.reference({}), FP32)}, with {replays} replays"


def half(precision: str, dtype: str, compile: bool, lab: Lab) -> str:
    if precision == "fp16":
        lab.require_gpu()
    # At the usual first loss scale, fp16 may skip a step that the reference takes.
    scale = 2.0**10 if precision == "fp16" else None
    trial = lab.train({"precision": precision, "compile": compile}, loss_scale=scale)
    expect(trial.seen.dtype == dtype, f"the backbone computed in {trial.seen.dtype}")
    expect(trial.seen.compiled == compile, f"the backbone did not follow compile={compile}")
    expect(trial.seen.channels_last, "the backbone was not channels-last")
    return compare(lab, trial, lab.reference({}), HALF)


CHECKS = {
    "compiled": compiled,
    "CUDA graphs": cuda_graphs,
    "bf16, compiled": partial(half, "bf16", "torch.bfloat16", True),
    "bf16": partial(half, "bf16", "torch.bfloat16", False),
    "fp16": partial(half, "fp16", "torch.float16", False),
    "fp32 against a CPU": against_a_cpu,
    "fp32 without TF32": exact_fp32,
}
