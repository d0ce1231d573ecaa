"""Compiles the kernels for GPUs that are not here, with the arguments that the product launches them with.

Run as a script, because Triton cannot compile in a process that has its interpreter on. Prints JSON.
"""

import io
import json
import re
from contextlib import redirect_stdout
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tdma_scale.kernels.draws import Sampling
from tdma_scale.kernels.gpu.augment import augment, projection_gradient, sum_draws
from tdma_scale.kernels.gpu.cross_entropy import cross_entropy_

PRECISIONS = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def launch_all(dtype, batch=32, draws=30, width=2048, text_dim=512, classes=1008):
    """By default for a ResNeXt's features and a float32 CLIP bank."""
    labels, bank = torch.zeros(batch, dtype=torch.int64), torch.empty(16, 96, text_dim)
    sampling = Sampling(labels, bank, labels[0], labels, draws, 1.0)
    augment(torch.empty(batch, text_dim, dtype=dtype), None, sampling, dtype)
    features, projection = torch.empty(batch, width, dtype=dtype), torch.empty(width, text_dim, dtype=dtype)
    out, picks, alpha = augment(features, projection, sampling, dtype)
    projection_gradient(out, bank, picks, alpha, dtype)
    sum_draws(out)
    cross_entropy_(torch.empty(batch, draws, classes, dtype=dtype), torch.empty(batch, classes))


def compiled_for(capability, precision, **sizes):
    """What each launch would build. A kernel that was built before is left out."""
    rows, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        with redirect_stdout(io.StringIO()) as log:
            built = run(kernel, *arguments, warmup=True, **options)
        if spills := re.findall(r"(\d+) bytes spill stores", log.getvalue()):
            ptx = built.asm["ptx"]
            rows.append(
                {
                    "kernel": kernel.__name__,
                    "precision": precision,
                    "capability": capability,
                    "multiplies": "tt.dot" in built.asm["ttir"],
                    "tensor_cores": "wgmma" in ptx if capability == 90 else "mma.sync" in ptx,
                    "tf32": "tf32" in ptx,
                    "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
                    "spilled": sum(map(int, spills)),
                    "shared": built.metadata.shared,
                }
            )

    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(gpu)
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    triton.JITFunction.run = compile_only
    launch_all(PRECISIONS[precision], **sizes)
    triton.JITFunction.run = run
    return rows


if __name__ == "__main__":
    found = [row for gpu in (80, 90) for precision in PRECISIONS for row in compiled_for(gpu, precision)]
    # On a GPU, but not in the interpreter, an argument of 1 becomes a constant and loses its methods.
    compiled_for(90, "bf16", batch=1, draws=1, width=1, text_dim=1, classes=1)
    print(json.dumps(found))
