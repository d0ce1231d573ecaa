"""Compiles the kernels for GPUs that are not here, with the arguments that the product launches them with.

Run as a script, because Triton cannot compile in a process that has its interpreter on. Prints JSON.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tdma_scale.kernels.draws import Sampling
from tdma_scale.kernels.gpu import augment as triton_augment
from tdma_scale.kernels.gpu import cross_entropy as triton_cross_entropy

TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
}


def launches(dtype):
    """Each kernel with its arguments, for a ResNeXt's features, a float32 CLIP bank and 1,008 classes."""
    found = []

    def record(kernel, *arguments, grid, warmup, **options):
        found.append((kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | options))

    triton.JITFunction.run = record
    triton_augment.INTERPRETED, options = True, triton_augment._dot_options

    def real_options(*arguments):
        triton_augment.INTERPRETED = False
        return options(*arguments)

    triton_augment._dot_options = real_options
    labels, bank = torch.zeros(512, dtype=torch.int64), torch.empty(16, 96, 512)
    sampling = Sampling(labels, bank, labels[0], labels, 30, 1.0)
    for width, projection in ((512, None), (2048, torch.empty(2048, 512, dtype=dtype))):
        triton_augment.INTERPRETED = True
        out, picks, alpha = triton_augment.augment(
            torch.empty(512, width, dtype=dtype), projection, sampling, dtype
        )
    triton_augment.projection_gradient(out, bank, picks, alpha, dtype)
    triton_augment.sum_draws(out)
    triton_cross_entropy.cross_entropy_(torch.empty(512, 30, 1008, dtype=dtype), torch.empty(512, 1008))
    triton_augment._dot_options = options
    return found


def compile_kernel(kernel, arguments, capability):
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            signature[name] = f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "i32"
            if torch.is_tensor(value) or value % 16 == 0:
                attributes[(index,)] = [["tt.divisibility", 16]]
    options = {key: arguments[key] for key in ("num_warps", "num_stages") if key in arguments}
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def spilled_bytes(ptx):
    target = re.search(r"\.target (sm_\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "k.ptx", "-o", "k.o"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", said)))


if __name__ == "__main__":
    rows = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for kernel, arguments in launches(dtype):
            for capability in (80, 90):
                compiled = compile_kernel(kernel, arguments, capability)
                ptx = compiled.asm["ptx"]
                rows.append(
                    {
                        "kernel": kernel.__name__,
                        "dtype": TYPES[dtype],
                        "capability": capability,
                        "multiplies": "DOT" in arguments and arguments.get("projection", 0) is not None,
                        "tensor_cores": "wgmma" in ptx if capability == 90 else "mma.sync" in ptx,
                        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
                        "spilled": spilled_bytes(ptx),
                        "shared": compiled.metadata.shared,
                    }
                )
    print(json.dumps(rows))
