"""A name for a network that follows its content."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def weights_digest(network: nn.Module | Mapping[str, Tensor]) -> str:
    """Covers every tensor's name, type, shape and values, and the source of a plug-in's backbone."""
    digest = hashlib.sha256()
    if isinstance(network, nn.Module):
        digest.update("".join(getattr(part, "plugin_source", "") for part in network.modules()).encode())
        network = network.state_dict()
    for name, tensor in sorted(network.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
