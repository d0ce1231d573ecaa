"""A convolutional network rewritten for inference on a CPU, with fewer passes over its activations."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from tdma_scale.kernels.cpu.linear import has_one_dnn

_SMALL_MAP = 7  # pixels a side
_AGREEMENT = 1e-3  # relative, in float32


def frozen(
    network: nn.Module, image_size: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> nn.Module:
    """`network` on `device` in eval mode, or a faster copy of it, to run in `dtype` without gradients."""
    network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    if not (has_one_dnn(device, dtype) and any(type(part) is nn.BatchNorm2d for part in network.modules())):
        return network
    probe = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    # Tracing fails in many ways where a forward pass branches on its input.
    with suppress(Exception), torch.no_grad(), torch.autocast("cpu", enabled=False):
        rewritten, wanted = _rewritten(network), network(probe)
        # It can also mistake an unusual network, and a fused ReLU turns a diverged one's NaN into 0.
        if (rewritten(probe) - wanted).norm() / wanted.norm() < _AGREEMENT:
            return rewritten
    return network


def _rewritten(network: nn.Module) -> nn.Module:
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    traced = fx.symbolic_trace(copy.deepcopy(network, shared))
    for node in list(traced.graph.nodes):
        if type(_layer(traced, node)) is nn.Identity and isinstance(node.args[0], fx.Node):
            _bypass(node)
    for node in list(traced.graph.nodes):
        if faster := _fused_convolution(traced, node):
            # Under a new name, since one layer may serve several nodes.
            node.target = f"frozen_{node.name}"
            traced.add_submodule(node.target, faster)
    traced.delete_all_unused_submodules()
    traced.recompile()
    traced.graph.owning_module = None  # a cycle, which would keep the new weights long after their use
    return traced.eval()


class _Convolution(nn.Module):
    """oneDNN's convolution with its norm and ReLU, on weights that are laid out once for each input shape."""

    def __init__(self, layer: nn.Conv2d, norm: Any, relu: bool) -> None:
        super().__init__()
        self._layer = layer if norm is None else fuse_conv_bn_eval(layer, norm)
        self._activation = "relu" if relu else "none"
        self._prepared: dict[tuple[torch.Size, torch.dtype], tuple[Any, ...]] = {}

    def forward(self, maps: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            maps = maps.to(torch.get_autocast_dtype("cpu"))
        padded = self._layer.groups == 1 and self._layer.padding != (0, 0)
        if not (padded and max(maps.shape[2:]) <= _SMALL_MAP < len(maps)):
            return self._convolve(maps.contiguous(memory_format=torch.channels_last))
        # oneDNN vectorises along the last axis and skips padding on the others, so the batch goes last.
        stack = maps.permute(1, 2, 3, 0)[None].contiguous(memory_format=torch.channels_last_3d)
        return self._convolve(stack)[0].permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)

    def _convolve(self, maps: Tensor) -> Tensor:
        if (kind := (maps.shape, maps.dtype)) not in self._prepared:
            self._prepared = {kind: self._prepare(*kind)}
        arguments: Any = *self._prepared[kind], self._activation, [], ""
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(maps, *arguments)
        return result

    def _prepare(self, shape: torch.Size, dtype: torch.dtype) -> tuple[Any, ...]:
        layer, extra = self._layer, len(shape) - 4
        weight = layer.weight.to(dtype).view(*layer.weight.shape, *[1] * extra)
        geometry = (
            (*layer.padding, *[0] * extra),
            (*layer.stride, *[1] * extra),
            (*layer.dilation, *[1] * extra),
            layer.groups,
        )
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape), bias, *geometry


class _Halving(nn.Module):
    """`MaxPool2d(2)` after a ReLU, without the indices that only a backward pass needs."""

    def forward(self, maps: Tensor) -> Tensor:
        bits = maps.view(torch.int32 if maps.itemsize == 4 else torch.int16)  # in the same order, and quicker
        rows = torch.maximum(bits[:, :, :-1:2], bits[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2]).view(maps.dtype)


def _fused_convolution(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """One layer for a convolution and the layers after it that can join it, which leave the graph."""
    layer = _layer(traced, node)
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    followers: list[nn.Module | None] = []
    last = node
    while len(followers) < 3 and len(last.users) == 1:
        last = next(iter(last.users))
        followers.append(_layer(traced, last))
    fused: nn.Module
    match followers:
        # A maximum commutes with what follows it, unless a negative scale turns the order round.
        case [pool, norm, relu] if _halves(pool) and _folds(norm, rising=True) and type(relu) is nn.ReLU:
            joined, fused = 3, nn.Sequential(_Convolution(layer, norm, True), _Halving())
        case [norm, relu, *_] if _folds(norm) and type(relu) is nn.ReLU:
            joined, fused = 2, _Convolution(layer, norm, True)
        case [norm, *_] if _folds(norm):
            joined, fused = 1, _Convolution(layer, norm, False)
        case _:
            joined, fused = 0, _Convolution(layer, None, False)
    for _ in range(joined):
        _bypass(next(iter(node.users)))
    return fused


def _folds(layer: nn.Module | None, rising: bool = False) -> bool:
    if type(layer) is not nn.BatchNorm2d or not layer.track_running_stats:
        return False
    return not rising or not layer.affine or bool((layer.weight >= 0).all())


def _halves(layer: nn.Module | None) -> bool:
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == (2, 2, 0, 1)


def _layer(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
        return None
    return traced.get_submodule(str(node.target))


def _bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)
