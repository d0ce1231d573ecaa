"""How many images a training pass can take on a GPU."""

import torch
from torch import Tensor, nn

from tdma_scale.distributed.devices import power_of_two
from tdma_scale.model.encoding import encode

USABLE_SHARE = 0.85  # the rest is for CUDA itself, cuDNN's workspace and fragmentation
COPIES_OF_WEIGHTS = 5  # themselves, gradients, two optimizer states, and their half-precision copy
HEADROOM = 1.3  # of the saved activations, for their gradients and the batches that are loaded ahead


def training_rows(backbone: nn.Module, image_size: int, dtype: torch.dtype, memory: int) -> int:
    weights = COPIES_OF_WEIGHTS * sum(parameter.nbytes for parameter in backbone.parameters())
    per_image = (
        _saved_bytes(backbone, 4, image_size, dtype) - _saved_bytes(backbone, 2, image_size, dtype)
    ) / 2
    return power_of_two(int((USABLE_SHARE * memory - weights) / (HEADROOM * max(per_image, 1))))


def _saved_bytes(backbone: nn.Module, rows: int, image_size: int, dtype: torch.dtype) -> int:
    """What a forward pass keeps for its backward pass. The backbone is as it was afterwards."""
    storages: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return storages.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())

    images = next(backbone.parameters()).new_zeros(rows, 3, image_size, image_size)
    buffers = [buffer.clone() for buffer in backbone.buffers()]
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        encode(backbone, images.requires_grad_(), dtype)
    for buffer, before in zip(backbone.buffers(), buffers, strict=True):
        buffer.detach().copy_(before)
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())
