"""`augment_features`: the choice of backend, and the Triton kernels as custom ops."""

import logging
import os
import shutil
import subprocess
import sysconfig
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from tdma_scale.kernels import reference
from tdma_scale.kernels.draws import Sampling, checked_sampling, describe, empty_draws

Backend = Literal["auto", "triton", "reference"]

_BACKENDS = get_args(Backend)


def augment_features(
    features: Tensor,
    labels: Tensor,
    bank: Tensor,
    projection: Tensor | None,
    seed: Tensor,
    draws: int = 30,
    backend: Backend = "auto",
    *,
    positions: Tensor | None = None,
    strength: float = 1.0,
) -> Tensor:
    """features + strength · α · projection @ bank[label, variant], as [batch, draws, feature_dim].

    `bank` is [classes, variants, text_dim], and `projection` [feature_dim, text_dim], or None for the
    identity. A row's variants and α depend only on `seed` (an int64 tensor) and on its entry in `positions`
    (0, 1, … by default), and are the same on every backend. The result has the features' dtype.
    """
    if positions is None:
        positions = torch.arange(features.shape[0], device=features.device)
    sampling = checked_sampling(features, labels, bank, seed, positions, draws, strength)
    return augment(features, projection, sampling, backend)


def augment(features: Tensor, projection: Tensor | None, sampling: Sampling, backend: Backend) -> Tensor:
    """`augment_features`, for a sampling that is already checked."""
    width, text_dim = features.shape[1], sampling.bank.shape[2]
    if projection is None:
        if width != text_dim:
            raise ValueError(
                f"Features of width {width} and a bank of width {text_dim} need a projection "
                f"of shape [{width}, {text_dim}]."
            )
    elif projection.shape != (width, text_dim) or projection.device != features.device:
        raise ValueError(
            f"The projection must have shape [{width}, {text_dim}] and be on {features.device}, "
            f"not {describe(projection)} on {projection.device}."
        )
    else:
        projection = projection.to(product_dtype(features))
    if not uses_triton(backend, features, sampling.bank):
        return reference.augment(features, projection, sampling)
    result: Tensor = fused_augment(features, projection, *sampling)[0]
    return result


def uses_triton(backend: Backend, rows: Tensor, bank: Tensor) -> bool:
    if backend not in _BACKENDS:
        raise ValueError(f"There is no backend {backend!r}. Use one of {', '.join(_BACKENDS)}.")
    supported = rows.dtype != torch.float64 and not bank.requires_grad
    if backend == "auto":
        return supported and _triton_suits(rows.device)
    if backend == "triton":
        refusal = _refusal(rows.device) if supported else "it takes no float64, and gives a bank no gradient"
        if refusal:
            raise ValueError(f"The Triton backend cannot run: {refusal}. Use backend='auto'.")
    return backend == "triton"


@cache
def triton_obstacle() -> str | None:
    """Why Triton cannot launch a kernel here, for us or for torch.compile. None if it can."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    # Its first launch builds a C extension, with this compiler and these headers.
    compiler = shutil.which(os.environ.get("CC") or shutil.which("gcc") or "clang")
    if compiler is None:
        return "Triton needs a C compiler (install gcc, or name one in CC)"
    command = [compiler, "-fsyntax-only", "-I", sysconfig.get_path("include", "posix_prefix"), "-xc", "-"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        return "Triton needs Python.h and the C library's headers (install python3-dev and libc6-dev)"
    if torch.cuda.is_available():
        from triton.runtime import driver

        try:
            driver.active.get_current_target()
        except Exception as error:  # a missing libcuda or a read-only cache, among others
            return f"Triton could not start ({' '.join(str(error).split())})"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _triton_suits(device: torch.device) -> bool:
    if _is_interpreted(device):
        return True
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    if obstacle := triton_obstacle():
        _say_once(f"The augmentation runs in plain PyTorch, which is slower: {obstacle}.")
    return obstacle is None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refusal(device: torch.device) -> str | None:
    if device.type == "cuda":
        return triton_obstacle()
    return None if _is_interpreted(device) else "it needs a CUDA GPU, or a CPU with TRITON_INTERPRET=1"


def _is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1" and bool(find_spec("triton"))


@cache
def _say_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply `tensor` by a matrix here."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


# Triton is imported inside the ops: it is slow to import, and exists on Linux only.
@torch.library.custom_op("tdma_scale::augment", mutates_args=())
def fused_augment(
    features: Tensor,
    projection: Tensor | None,
    labels: Tensor,
    bank: Tensor,
    seed: Tensor,
    positions: Tensor,
    draws: int,
    strength: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from tdma_scale.kernels.gpu import augment as triton_augment

    sampling = Sampling(labels, bank, seed, positions, draws, strength)
    return triton_augment.augment(features, projection, sampling, features.dtype)


@fused_augment.register_fake
def _(features: Tensor, projection: Tensor | None, *sampling: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_draws(features, Sampling(*sampling).draws, features.dtype)


@torch.library.custom_op("tdma_scale::sum_draws", mutates_args=())
def sum_draws(gradient: Tensor) -> Tensor:
    from tdma_scale.kernels.gpu import augment as triton_augment

    return triton_augment.sum_draws(gradient)


@sum_draws.register_fake
def _(gradient: Tensor) -> Tensor:
    return gradient.new_empty((gradient.shape[0], gradient.shape[2]), dtype=torch.float32)


@torch.library.custom_op("tdma_scale::projection_gradient", mutates_args=())
def projection_gradient(
    gradient: Tensor, bank: Tensor, picks: Tensor, alpha: Tensor, dtype: torch.dtype
) -> Tensor:
    from tdma_scale.kernels.gpu import augment as triton_augment

    return triton_augment.projection_gradient(gradient, bank, picks, alpha, dtype)


@projection_gradient.register_fake
def _(gradient: Tensor, bank: Tensor, picks: Tensor, alpha: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty((gradient.shape[2], bank.shape[2]), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, projection, _, bank, *_ = inputs
    _, picks, alpha = output
    ctx.mark_non_differentiable(alpha)
    ctx.save_for_backward(bank, picks, alpha)
    ctx.product_dtype = None if projection is None else projection.dtype


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    to_features = to_projection = None
    if ctx.needs_input_grad[0]:
        to_features = sum_draws(gradient)
    if ctx.needs_input_grad[1]:
        to_projection = projection_gradient(gradient, *ctx.saved_tensors, ctx.product_dtype)
    return to_features, to_projection, *[None] * len(Sampling._fields)


fused_augment.register_autograd(_backward, setup_context=_save)
