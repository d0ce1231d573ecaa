"""These tests need torch, Triton and pytest alone: `pytest --confcutdir tests/kernels tests/kernels`."""

import os
from unittest.mock import patch

import pytest
import torch

INTERPRETER = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}

with patch.dict(os.environ, INTERPRETER):
    import triton.language  # noqa: F401  (its own functions are made for the interpreter, or not, on import)


@pytest.fixture(autouse=True)
def where_triton_runs(monkeypatch):
    from tdma_scale.kernels.op import triton_obstacle

    if not INTERPRETER and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("the kernels need sm_80: set CUDA_VISIBLE_DEVICES= to test them in the interpreter")
    if not INTERPRETER and triton_obstacle():
        pytest.skip(triton_obstacle())
    for name, value in INTERPRETER.items():
        monkeypatch.setenv(name, value)
    matmul = torch.backends.cuda.matmul
    allowed, matmul.fp32_precision = matmul.fp32_precision, "ieee"  # some containers allow TF32 everywhere
    yield
    matmul.fp32_precision = allowed
