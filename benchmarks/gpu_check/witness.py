"""Runs the trainer's command line and records what it really did, by watching PyTorch and not the engine.

A run that quietly stayed eager, in fp32 or on the host would equal the reference, and prove nothing.
Usage: python -m benchmarks.gpu_check.witness FOLDER, where FOLDER/setup.json holds a `Setup`.
"""

import gc
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import adaptive_avg_pool2d, conv2d


@dataclass(frozen=True)
class Setup:
    arguments: list[str]  # the recipe and its overrides
    stop_after: int | None = None  # backward passes before a SIGTERM
    loss_scale: float | None = None  # fp16's first
    memory_bytes: int | None = None
    inspect: bool = False  # keep the pixels, and repeat each convolution in float64; for eager runs
    decoder: str | None = None  # `watch` TorchCodec, or also `disturb` it


@dataclass
class Seen:
    # The last convolution of an early training step:
    compiled: bool = False
    channels_last: bool = False
    dtype: str = ""
    rows: int = 0
    # At the first backward pass:
    backend: str = ""
    ddp: bool = False
    zero_stage: int | None = None
    tf32_products: bool = False
    # Over the whole run:
    backward_passes: int = 0
    graph_replays: int = 0
    triton_launches: int = 0
    loss_scales: list[float] = field(default_factory=list)
    convolution_error: float = 0.0
    pixels: list[Tensor] = field(default_factory=list)  # of each training batch, averaged to 8 × 8
    decoded_on: str = ""
    refusals: int = 0
    peak_bytes: int = 0


def train(folder: Path) -> None:
    """Ends in the command's own SystemExit, and leaves a `Seen` in `folder`."""
    setup, seen, latest = Setup(**json.loads((folder / "setup.json").read_text())), Seen(), Seen()
    with ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            plain = getattr(owner, name)
            stack.enter_context(patch.object(owner, name, lambda *a, **k: wrapper(plain, *a, **k)))

        stack.enter_context(patch.object(sys, "argv", ["train", *setup.arguments]))
        wrap(torch.autograd, "backward", _backward(setup, seen, latest, folder))
        wrap(nn.Conv2d, "forward", _convolution(setup, seen, latest))
        if setup.loss_scale:
            first = {"init_scale": setup.loss_scale}
            wrap(torch.amp.GradScaler, "__init__", lambda plain, *a, **k: plain(*a, **k | first))
            wrap(torch.amp.GradScaler, "update", _scale_update(seen))
        if setup.decoder:
            from torchcodec import decoders

            wrap(decoders, "decode_jpeg", _decoder(setup, seen))
        if torch.cuda.is_available():
            from tdma_scale.kernels.gpu import augment

            wrap(augment, "augment", _counting(seen, "triton_launches"))
            wrap(torch.cuda.CUDAGraph, "replay", _counting(seen, "graph_replays"))
            if setup.memory_bytes:
                total = torch.cuda.get_device_properties(0).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, setup.memory_bytes / total))
        else:  # Generating a CPU's code would take minutes, and say nothing of a GPU's.
            stack.enter_context(torch.compiler.set_stance(force_backend="eager"))
        try:
            runpy.run_module("tdma_scale.train", run_name="__main__")
        finally:
            _save(seen, folder)


def _save(seen: Seen, folder: Path) -> None:
    seen.peak_bytes = torch.cuda.max_memory_reserved()
    if os.environ.get("RANK", "0") == "0":
        torch.save(vars(seen), folder / "seen.pt")


def _backward(setup: Setup, seen: Seen, latest: Seen, folder: Path) -> Callable[..., None]:
    def backward(plain: Callable[..., None], *arguments: Any, **options: Any) -> None:
        plain(*arguments, **options)
        seen.backward_passes += 1
        if seen.backward_passes <= 4:  # The trainer also probes its backbone, before and after a stage.
            seen.compiled, seen.channels_last = latest.compiled, latest.channels_last
            seen.dtype, seen.rows = latest.dtype, latest.rows
        if seen.backward_passes == 1:
            _look_around(seen)
        if setup.stop_after and seen.backward_passes >= setup.stop_after:
            _save(seen, folder)  # a stopped rank exits without unwinding
        if seen.backward_passes == setup.stop_after:
            signal.raise_signal(signal.SIGTERM)

    return backward


def _look_around(seen: Seen) -> None:
    seen.tf32_products = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if distributed.is_initialized():
        modules = {type(one).__name__: one for one in gc.get_objects() if issubclass(type(one), nn.Module)}
        seen.backend, seen.ddp = str(distributed.get_backend()), "DistributedDataParallel" in modules
        if "DeepSpeedEngine" in modules:
            seen.zero_stage = int(modules["DeepSpeedEngine"].zero_optimization_stage())


def _convolution(setup: Setup, seen: Seen, latest: Seen) -> Callable[..., Tensor]:
    def forward(plain: Callable[..., Tensor], layer: nn.Conv2d, images: Tensor) -> Tensor:
        maps = plain(layer, images)
        trains = maps.requires_grad and layer.training
        if trains:  # Only assignments of constants, which break no compiled graph.
            latest.compiled, latest.dtype = torch.compiler.is_compiling(), str(maps.dtype)
            latest.channels_last = maps.is_contiguous(memory_format=torch.channels_last)
            latest.rows = maps.shape[0]
        if setup.inspect and not torch.compiler.is_compiling():
            if trains and layer.in_channels == 3:
                seen.pixels.append(adaptive_avg_pool2d(images.detach().float(), 8))
            # A comparison waits for the GPU, which would hide a decoder's race.
            if not setup.decoder and (trains or maps.is_cuda):
                seen.convolution_error = max(seen.convolution_error, _error(layer, images, maps))
        return maps

    return forward


@torch.no_grad()
def _error(layer: nn.Conv2d, images: Tensor, maps: Tensor) -> float:
    bias = None if layer.bias is None else layer.bias.double()
    exact = conv2d(images.double(), layer.weight.double(), bias, layer.stride, layer.padding)
    return float((maps - exact).norm() / exact.norm().clamp_min(1e-30))


def _scale_update(seen: Seen) -> Callable[..., None]:
    def update(plain: Callable[..., None], scaler: Any, *arguments: Any, **options: Any) -> None:
        plain(scaler, *arguments, **options)
        seen.loss_scales.append(scaler.get_scale())

    return update


def _counting(seen: Seen, name: str) -> Callable[..., Any]:
    def call(plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        setattr(seen, name, getattr(seen, name) + 1)
        return plain(*arguments, **options)

    return call


def _decoder(setup: Setup, seen: Seen) -> Callable[..., Any]:
    victims: list[bytes] = []

    def decode(plain: Callable[..., Any], files: Any, **options: Any) -> Any:
        if not isinstance(files, list):  # the trainer's trial of the decoder
            return plain(files, **options)
        if setup.decoder == "disturb":
            # Which files nvJPEG refuses depends on its version, so one reaches it without its header.
            victims[:] = victims or [files[len(files) // 2]]
            files = [b"\xff\xd8" + bytes(64) if data in victims else data for data in files]
        try:
            images = plain(files, **options)
        except RuntimeError:
            seen.refusals += 1
            raise
        seen.decoded_on = images[0].device.type
        if setup.decoder == "disturb" and images[0].is_cuda:
            # The work that reads these images now waits in the stream, while the next are being decoded.
            backlog = torch.zeros(4096, 4096, device=images[0].device)
            for _ in range(16):
                backlog = backlog @ backlog
        return images

    return decode


if __name__ == "__main__":
    train(Path(sys.argv[1]))
