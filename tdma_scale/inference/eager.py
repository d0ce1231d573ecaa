"""A frozen backbone in PyTorch: on a GPU, for a short job, and for whatever cannot be compiled."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.data.transforms import normalize
from tdma_scale.distributed.devices import device_batch, exact_fp32, power_of_two
from tdma_scale.inference.network import Floats, Item, Load, in_order
from tdma_scale.model.encoding import encode

MOST_ROWS = 256  # larger batches make inference no faster
CPU_PIXELS = 4 * 256**2  # in a batch whose activations stay in the processor's cache


def batch_rows(asked: int | None, image_size: int, device: torch.device) -> int:
    fitting = CPU_PIXELS // image_size**2 if device.type == "cpu" else MOST_ROWS
    return min(MOST_ROWS, power_of_two(fitting), device_batch(asked, image_size, device))


def scoring_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "fp32" or device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@contextmanager
def evaluating(backbone: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each layer has the mode that it had."""
    modes = [(module, module.training) for module in backbone.modules()]
    try:
        with torch.no_grad():
            backbone.eval()
            yield
    finally:
        backbone.train()  # some timm layers cache tensors in eval mode, and drop them here
        for module, training in modes:
            module.training = training


def on_device(backbone: nn.Module, device: torch.device) -> nn.Module:
    """The backbone if it is there already, or else a copy: its owner may be training it."""
    if all(parameter.device.type == device.type for parameter in backbone.parameters()):
        return backbone
    moved: nn.Module = copy.deepcopy(backbone).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return moved


class EagerNetwork:
    """Every batch is padded to the same size, because kernels round differently on different shapes."""

    def __init__(
        self,
        backbone: nn.Module,
        preprocessing: Preprocessing,
        device: torch.device,
        dtype: torch.dtype,
        *,
        rows: int,
        workers: int,
        compiled: bool = False,
    ) -> None:
        self.name = f"torch {torch.__version__} {device.type} {dtype} {rows} {compiled}"
        self.rows = rows
        self._preprocessing, self._device, self._dtype, self._workers = preprocessing, device, dtype, workers
        self._backbone = on_device(backbone, device)
        self._encode = torch.compile(encode, dynamic=False) if compiled else encode

    def encode(self, items: Iterable[Item], load: Load[Item], flip: bool) -> Iterator[tuple[Item, Floats]]:
        for batch in batched(in_order(load, items, self._workers, ahead=self.rows), self.rows):
            loaded, pixels = zip(*batch, strict=True)
            images = torch.from_numpy(np.stack(pixels)).to(self._device).permute(0, 3, 1, 2)
            yield from zip(loaded, self._run(normalize(images, self._preprocessing), flip), strict=True)

    def encode_batches(self, batches: Iterable[Tensor], flip: bool) -> Iterator[Floats]:
        for batch in batches:
            for images in batch.split(self.rows):
                yield from self._run(images, flip)

    def _run(self, images: Tensor, flip: bool) -> Floats:
        count = len(images)
        if count < self.rows:
            images = torch.cat([images, images[:1].expand(self.rows - count, -1, -1, -1)])
        images = images.contiguous(memory_format=torch.channels_last)
        with evaluating(self._backbone), exact_fp32():
            features = self._encode(self._backbone, images, self._dtype)
            if flip:
                features = (features + self._encode(self._backbone, images.flip(3), self._dtype)) / 2
        return features[:count].cpu().numpy()
